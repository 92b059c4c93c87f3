#include "common/alloc.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void *required(void *memory) {
    if (memory == NULL) {
        fputs("out of host memory\n", stderr);
        abort();
    }
    return memory;
}

void *alloc_array(size_t count, size_t item_bytes) {
    return required(calloc(count > 0 ? count : 1, item_bytes));
}

void *alloc_resize(void *items, size_t count, size_t item_bytes) {
    return required(reallocarray(items, count > 0 ? count : 1, item_bytes));
}

void *alloc_copy(const void *items, size_t count, size_t item_bytes) {
    void *copy = alloc_resize(NULL, count, item_bytes);
    if (count > 0) {
        memcpy(copy, items, count * item_bytes);
    }
    return copy;
}

char *alloc_string(const char *text) {
    return required(strdup(text));
}

char *alloc_printf(const char *format, ...) {
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return required(length < 0 ? NULL : text);
}

void *alloc_reserve(void *items, size_t *capacity, size_t needed, size_t item_bytes) {
    if (items != NULL && needed <= *capacity) {
        return items;
    }
    *capacity = needed > 2 * *capacity ? needed : 2 * *capacity;
    return alloc_resize(items, *capacity, item_bytes);
}
