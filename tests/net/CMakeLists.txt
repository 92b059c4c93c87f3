deltad_tests(net net kernels)
