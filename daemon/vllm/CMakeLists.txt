deltad_library(daemon_vllm daemon_api proto)
