add_executable(dying_sender main.c)
target_link_libraries(dying_sender PRIVATE net kernels)
set_target_properties(dying_sender PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
