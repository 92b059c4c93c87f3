// One line an event, on standard error, from any thread. Control characters are escaped, so no
// argument can forge a line. Never pass a prompt or a key.
#pragma once

#include <stddef.h>

enum log_level {
    LOG_DEBUG,
    LOG_INFO,
    LOG_WARNING,
    LOG_ERROR,
};

enum log_format {
    LOG_TEXT,
    LOG_JSON,
};

// Call before starting threads. `source` names this process in each line, and must outlive it.
void log_configure(const char *source, enum log_level least, enum log_format format);

__attribute__((format(printf, 2, 3))) void log_write(enum log_level level, const char *format, ...);

#define log_debug(...) log_write(LOG_DEBUG, __VA_ARGS__)
#define log_info(...) log_write(LOG_INFO, __VA_ARGS__)
#define log_warning(...) log_write(LOG_WARNING, __VA_ARGS__)
#define log_error(...) log_write(LOG_ERROR, __VA_ARGS__)

// Python's splitlines also ends a line at U+0085, U+2028 and U+2029. If `text` begins
// with one, this gives its code and returns its length. Otherwise it returns 0.
size_t log_unicode_break(const char *text, size_t bytes, unsigned *code);
