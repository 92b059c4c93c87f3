deltad_library(worker_shell worker_agent worker_exec worker_store net)
deltad_program(deltad-worker worker_shell)
