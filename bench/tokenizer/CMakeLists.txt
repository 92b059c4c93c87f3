add_executable(bench_tokenizer main.c)
target_link_libraries(bench_tokenizer PRIVATE daemon_text)
set_target_properties(bench_tokenizer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench/bin)
