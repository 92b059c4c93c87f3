deltad_library(worker_core common)
