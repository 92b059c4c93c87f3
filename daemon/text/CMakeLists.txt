deltad_library(daemon_text common)
