#pragma once

#include <pthread.h>

// Ends the process if no thread can be had. `name` shows in debuggers, and has at most 15 bytes.
pthread_t thread_start(const char *name, void *(*run)(void *argument), void *argument);
