# Rules of the architecture, checked on what was built. Each also runs where it has to fail.

set(pure ${CMAKE_CURRENT_SOURCE_DIR}/pure.sh)
add_test(NAME structure_cores_are_pure COMMAND ${pure}
  $<TARGET_FILE:daemon_core> $<TARGET_FILE:daemon_wire> $<TARGET_FILE:worker_core>)
add_test(NAME structure_agent_only_logs COMMAND ${pure} --logs
  $<TARGET_FILE:worker_agent> $<TARGET_FILE:worker_core>)
add_test(NAME structure_impurity_is_noticed COMMAND ${pure} $<TARGET_FILE:common>)
set_tests_properties(structure_impurity_is_noticed PROPERTIES
  PASS_REGULAR_EXPRESSION "not pure.* clock_gettime.* fprintf.* pthread_create")

set(host_only ${CMAKE_CURRENT_SOURCE_DIR}/host_only.sh)
add_test(NAME structure_daemon_is_host_only COMMAND ${host_only}
  $<TARGET_FILE:deltad> $<TARGET_FILE:deltactl>)
add_test(NAME structure_ucx_is_noticed COMMAND ${host_only} $<TARGET_FILE:deltad-worker>)
set_tests_properties(structure_ucx_is_noticed PROPERTIES PASS_REGULAR_EXPRESSION "links.* libucp")
if(DELTAD_HAS_CUDA)
  add_test(NAME structure_cuda_is_noticed COMMAND ${host_only} $<TARGET_FILE:deltad-worker>)
  set_tests_properties(structure_cuda_is_noticed PROPERTIES
    PASS_REGULAR_EXPRESSION "links.* cudaMalloc")
endif()
