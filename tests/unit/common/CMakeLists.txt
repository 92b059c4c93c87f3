deltad_tests(common common)
