// Drives the coordinator's core, and writes down what it does. Worker N has the address "wN".
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "daemon/core/coordinator.h"

enum {
    TRACE_THRESHOLD_TOKENS = 10,
    TRACE_STOP_TOKEN = 99,
    TRACE_MAX_SEQUENCES = 2,
};

extern struct coordinator *core;

int trace_setup(void **state);
int trace_teardown(void **state);
#define TRACE_TEST(name) cmocka_unit_test_setup_teardown(name, trace_setup, trace_teardown)

// The actions since the last call, joined by "; ".
const char *trace_take(void);
#define EXPECT(text) assert_string_equal(trace_take(), text)

struct member_hello trace_hello(uint64_t worker, enum pool pool);
void trace_join(uint64_t worker, enum pool pool);

// Its prompt is 0, 1, 2...
struct job_spec trace_spec(int32_t prompt_tokens);
void trace_submit(uint64_t job, struct job_spec spec);

void trace_hear(uint64_t worker, struct news news);
void trace_load(uint64_t worker, struct member_load load);
void trace_say(uint64_t worker, uint64_t sequence, enum news_kind kind, int32_t tokens);
void trace_token(uint64_t worker, uint64_t sequence, int32_t id);
void trace_end(uint64_t worker, uint64_t sequence, enum status status);
void trace_cache(uint64_t worker, enum news_kind kind, int32_t tokens);
void trace_leave(uint64_t worker);
void trace_pass(int64_t duration_ns);
