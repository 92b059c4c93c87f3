deltad_library(daemon_grpc daemon_api)
set_source_files_properties(reflection.c PROPERTIES
  COMPILE_DEFINITIONS DESCRIPTORS_PATH="${DELTAD_DESCRIPTORS}"
  OBJECT_DEPENDS ${DELTAD_DESCRIPTORS})
