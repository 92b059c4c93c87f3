deltad_tests(worker worker_shell)
