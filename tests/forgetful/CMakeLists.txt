add_executable(forgetful_worker forget.c ${PROJECT_SOURCE_DIR}/worker/shell/main.c)
target_link_libraries(forgetful_worker PRIVATE worker_shell)
target_link_options(forgetful_worker PRIVATE
  LINKER:--wrap=executor_open,--wrap=executor_start,--wrap=executor_launch)
set_target_properties(forgetful_worker PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
deltad_strict(forgetful_worker)
