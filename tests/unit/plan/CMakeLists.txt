deltad_tests(plan daemon_plan)
