#include "common/thread.h"

#include <stdlib.h>
#include <string.h>

#include "common/log.h"

pthread_t thread_start(const char *name, void *(*run)(void *argument), void *argument) {
    pthread_t thread;
    int cause = pthread_create(&thread, NULL, run, argument);
    if (cause != 0) {
        log_error("cannot start the %s thread: %s", name, strerror(cause));
        abort();
    }
    pthread_setname_np(thread, name);
    return thread;
}
