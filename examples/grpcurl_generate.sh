#!/bin/sh
# Streams a chat answer over gRPC, as JSON. Usage: grpcurl_generate.sh [ADDRESS]
exec grpcurl -plaintext -d '{
  "messages": [{"role": "user", "content": "Who are you?"}],
  "max_tokens": 32,
  "temperature": 0
}' "${1:-127.0.0.1:50051}" deltad.v1.Inference/Generate
