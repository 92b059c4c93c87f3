deltad_tests(text daemon_text)
