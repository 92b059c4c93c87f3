deltad_library(daemon_core common)
