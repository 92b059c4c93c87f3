deltad_library(daemon_wire daemon_core proto)
