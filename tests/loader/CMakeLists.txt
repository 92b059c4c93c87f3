add_executable(load_model load_model.c)
target_link_libraries(load_model PRIVATE worker_model kernels)
set_target_properties(load_model PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
deltad_strict(load_model)
