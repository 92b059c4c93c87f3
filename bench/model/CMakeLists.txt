add_executable(bench_model main.c)
target_link_libraries(bench_model PRIVATE worker_exec rig)
set_target_properties(bench_model PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench/bin)
