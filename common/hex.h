#pragma once

#include <stddef.h>
#include <stdint.h>

// Two lower-case digits for each byte, and a NUL: `text` holds 2 * count + 1.
static inline void hex_write(const uint8_t *bytes, size_t count, char *text) {
    static const char digits[] = "0123456789abcdef";
    for (size_t i = 0; i < count; i++) {
        *text++ = digits[bytes[i] >> 4];
        *text++ = digits[bytes[i] & 0xf];
    }
    *text = '\0';
}
