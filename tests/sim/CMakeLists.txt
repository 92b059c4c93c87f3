deltad_tests(sim worker_agent daemon_wire)
