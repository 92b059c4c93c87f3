#!/usr/bin/env python3
"""Streams a chat answer over gRPC. Needs: pip install grpcio grpcio-reflection

Usage: grpc_generate.py [ADDRESS]

It gets the message types from the server. Stubs made from proto/deltad/v1 work as well.
"""

import sys

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

with grpc.insecure_channel(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051") as channel:
    pool = DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
    method = pool.FindServiceByName("deltad.v1.Inference").FindMethodByName("Generate")
    Request = GetMessageClass(method.input_type)
    generate = channel.unary_stream(
        "/deltad.v1.Inference/Generate",
        request_serializer=Request.SerializeToString,
        response_deserializer=GetMessageClass(method.output_type).FromString,
    )

    messages = [{"role": "user", "content": "Who are you?"}]
    for reply in generate(Request(messages=messages, max_tokens=32, temperature=0)):
        print(reply.text, end="", flush=True)
    print()
    print(reply.timings, file=sys.stderr)
