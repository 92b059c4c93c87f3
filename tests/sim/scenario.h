// What every file of scenarios starts with.
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "common/arith.h"
#include "tests/sim/script.h"

#define SCENARIO(test) cmocka_unit_test_setup_teardown(test, script_open, script_close)
#define RUN(...) script_run(script, (struct cue){__VA_ARGS__})
#define COUNTS(worker) node_counts(script->nodes[worker])
