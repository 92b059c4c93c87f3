add_executable(bench_transfer main.c)
target_link_libraries(bench_transfer PRIVATE net_support)
set_target_properties(bench_transfer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
deltad_strict(bench_transfer)
