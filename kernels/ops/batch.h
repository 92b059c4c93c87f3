// The ragged batch that the sequence-mixing operations read.
#pragma once

#include <stdint.h>

enum {
    PAGE_TOKENS = 256,
    NO_SLOT = -1,
    MAX_BATCH_ROWS = 512,
};

// A run of one sequence's tokens. No slot or page that a row writes is used by another row.
struct row {
    int32_t first_token; // Its first line in the batch's activations.
    int32_t count;       // 0 is padding, which touches no slot or page.
    int32_t position;    // Tokens that the sequence consumed before this run.
    int32_t slot_in;     // NO_SLOT means a zero state.
    int32_t slot_out;    // Where it differs from slot_in, slot_in is left as it was.
    int32_t first_page;  // Its first entry in batch.pages, which covers position + count tokens.
};

// Decode rows come first: row i of them has first_token i and a count of 0 or 1. Prefill rows
// follow, packed in order, each with a count of 1 or more.
//
// A batch of decode rows alone may be recorded once and replayed with other rows and pages, so its
// launches depend on nothing but decode_rows. A padding row's activations hold anything, NaN
// included, and so may its outputs.
struct batch {
    int32_t row_count;
    int32_t decode_rows;
    int32_t token_count;
    const struct row *rows;      // Device memory.
    const struct row *host_rows; // The same on the host, for shaping prefill launches only.
    const int32_t *pages;        // Device memory.
};
