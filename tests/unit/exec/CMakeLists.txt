deltad_tests(exec worker_exec ops_support)
