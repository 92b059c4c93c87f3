// Where a sequence's state lies in slots and pages: the one place that computes these offsets.
//
// A slot is every KDA layer's share, in layer order. A page is every MLA layer's
// PAGE_TOKENS lines, in layer order. Pools are plain arrays of them, so a run of pages
// is contiguous. Every offset and size is a multiple of 16. A stage of a pipeline has only
// its own layers in them.
#pragma once

#include "worker/model/config.h"

struct state_layout {
    uint64_t slot_bytes;  // 0 in a model with no KDA layer.
    uint64_t page_bytes;  // 0 in a model with no MLA layer.
    uint64_t line_bytes;  // One token in one MLA layer.
    uint64_t token_bytes; // One token's lines in all layers.
    int32_t mla_layers;
    uint64_t layer_offsets[MODEL_MAX_LAYERS]; // In a slot or in a page, by the layer's mixer.
    // Of the weights, the arithmetic, the types and this layout. State may move only between
    // equals.
    uint64_t fingerprint;
};

struct byte_range {
    uint64_t offset;
    uint64_t bytes;
};

void state_layout_init(struct state_layout *layout, const struct model_config *config,
                       uint64_t weights_fingerprint);

// As a worker with only these layers would have it, but for the fingerprint.
struct state_layout state_layout_of_layers(const struct model_config *config,
                                           struct layer_run layers);

// From the start of the pool.
uint64_t state_layout_slot_offset(const struct state_layout *layout, int32_t slot);
uint64_t state_layout_page_offset(const struct state_layout *layout, int32_t page);

// The parts of a page that hold its first `tokens` tokens, from the start of the page: one range
// for a full page, and otherwise one for each MLA layer. Returns their count.
int32_t state_layout_page_ranges(const struct state_layout *layout, int32_t tokens,
                                 struct byte_range ranges[MODEL_MAX_LAYERS]);
