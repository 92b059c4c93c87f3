// cmocka glue for the operation tests.
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "tests/rig/rig.h"

extern const enum device_kind check_cpu, check_cuda;

// Lists a test once for each back end. It finds its own with check_kind(state).
#define ON_BOTH(test) ON_CPU(test), ON_CUDA(test)
#define ON_CPU(test) ((struct CMUnitTest){#test "/cpu", test, NULL, NULL, (void *)&check_cpu})
#define ON_CUDA(test) ((struct CMUnitTest){#test "/cuda", test, NULL, NULL, (void *)&check_cuda})

// Skips the test if it needs a GPU and there is none. Call it before allocating.
enum device_kind check_kind(void **state);

// Prints the relative error, and fails above `bound`, showing the worst element.
void check_close(const char *what, const float *got, const float *want, size_t count, double bound);

// Runs the tests whose names match the first argument, such as '*/cuda', or else all.
#define CHECK_RUN(tests, argc, argv)                                                               \
    (cmocka_set_test_filter((argc) > 1 ? (argv)[1] : "*"),                                         \
     cmocka_run_group_tests(tests, NULL, NULL))
