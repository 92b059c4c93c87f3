// Host allocation that ends the process when memory runs out. Callers bound sizes that come from
// outside before they allocate.
#pragma once

#include <stddef.h>

#define ALLOC_RESULT __attribute__((returns_nonnull, warn_unused_result))

// Zeroed. Release all of these with free().
ALLOC_RESULT void *alloc_array(size_t count, size_t item_bytes);
ALLOC_RESULT void *alloc_resize(void *items, size_t count, size_t item_bytes);
ALLOC_RESULT void *alloc_copy(const void *items, size_t count, size_t item_bytes);
ALLOC_RESULT char *alloc_string(const char *text);
ALLOC_RESULT __attribute__((format(printf, 1, 2))) char *alloc_printf(const char *format, ...);

// Grows `items` geometrically until `*capacity` is at least `needed`.
ALLOC_RESULT void *alloc_reserve(void *items, size_t *capacity, size_t needed, size_t item_bytes);
