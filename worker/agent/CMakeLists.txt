deltad_library(worker_agent worker_core proto)
