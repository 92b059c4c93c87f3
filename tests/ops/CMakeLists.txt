deltad_tests(ops rig)
