// How functions fail: a status as the result, and the cause in the caller's `struct error`.
#pragma once

// The numbers are gRPC's, so a status crosses the wire unchanged.
enum status {
    STATUS_OK = 0,
    STATUS_CANCELLED = 1,
    STATUS_INVALID_ARGUMENT = 3,
    STATUS_DEADLINE_EXCEEDED = 4,
    STATUS_NOT_FOUND = 5,
    STATUS_ALREADY_EXISTS = 6,
    STATUS_PERMISSION_DENIED = 7,
    STATUS_RESOURCE_EXHAUSTED = 8,
    STATUS_FAILED_PRECONDITION = 9,
    STATUS_ABORTED = 10,
    STATUS_UNIMPLEMENTED = 12,
    STATUS_INTERNAL = 13,
    STATUS_UNAVAILABLE = 14,
    STATUS_DATA_LOSS = 15,
    STATUS_UNAUTHENTICATED = 16,
};

// gRPC's name for it.
const char *status_text(enum status status);

enum {
    ERROR_MESSAGE_BYTES = 512
};

struct error {
    enum status status;
    char message[ERROR_MESSAGE_BYTES]; // One line: the cause and, where there is one, the remedy.
};

__attribute__((format(printf, 2, 3))) void error_format(struct error *error, const char *format,
                                                        ...);

// Fills `error` and yields `code`. A macro, so that static analysis sees which status comes back.
#define error_set(error, code, ...) (error_format(error, __VA_ARGS__), (error)->status = (code))

// Puts "context: " before the message, and returns the error's status.
__attribute__((format(printf, 2, 3))) enum status error_prefix(struct error *error,
                                                               const char *format, ...);
