#include "common/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

enum {
    MESSAGE_BYTES = 1024,
    ESCAPE_BYTES = 6,
};

static const char *const level_names[] = {"debug", "info", "warning", "error"};

static struct {
    const char *source;
    enum log_level least;
    enum log_format format;
} settings = {"deltad", LOG_INFO, LOG_TEXT};

void log_configure(const char *source, enum log_level least, enum log_format format) {
    settings.source = source;
    settings.least = least;
    settings.format = format;
}

// JSON lines stay ASCII, so that they parse whatever bytes a message holds.
static void escape(const char *text, char *out) {
    for (; *text != '\0'; text++) {
        unsigned char byte = *text;
        int json_special = byte == '"' || byte == '\\' || byte > 0x7f;
        if (byte < ' ' || byte == 0x7f || (settings.format == LOG_JSON && json_special)) {
            out += sprintf(out, "\\u%04x", byte);
        } else {
            *out++ = *text;
        }
    }
    *out = '\0';
}

void log_write(enum log_level level, const char *format, ...) {
    if (level < settings.least) {
        return;
    }
    char message[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    char escaped[MESSAGE_BYTES * ESCAPE_BYTES];
    escape(message, escaped);

    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    struct tm utc;
    char seconds[32];
    strftime(seconds, sizeof seconds, "%FT%T", gmtime_r(&now.tv_sec, &utc));
    fprintf(stderr,
            settings.format == LOG_JSON
                ? "{\"time\":\"%s.%03ldZ\",\"level\":\"%s\",\"source\":\"%s\",\"message\":\"%s\"}\n"
                : "%s.%03ldZ %s %s: %s\n",
            seconds, now.tv_nsec / 1000000, level_names[level], settings.source, escaped);
}
