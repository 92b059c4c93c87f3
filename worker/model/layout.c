#include "worker/model/layout.h"

#include <assert.h>
#include <xxhash.h>

enum {
    // Raise it when the meaning of any byte of a slot or a page changes. Saved contexts hold these
    // bytes, so their reader must then convert the earlier layout.
    LAYOUT_VERSION = 1,
};

// Field by field, because structs have padding. The context length does not affect state.
static uint64_t fingerprint(const struct model_config *config, uint64_t weights_fingerprint) {
    const int32_t sizes[] = {
        LAYOUT_VERSION,
        PAGE_TOKENS,
        MLA_LINE_BYTES(config->fp8_cache),
        config->hidden,
        config->vocab,
        config->kda_heads,
        config->mla_heads,
        config->dense_width,
        config->moe.experts,
        config->moe.shared_experts,
        config->moe.experts_per_token,
        config->moe.width,
        config->moe.renormalize,
    };
    const float factors[] = {config->norm_epsilon, config->moe.routed_scale};
    uint64_t hash = XXH64(sizes, sizeof sizes, weights_fingerprint);
    hash = XXH64(factors, sizeof factors, hash);
    return XXH64(config->layers, config->layer_count * sizeof config->layers[0], hash);
}

struct state_layout state_layout_of_layers(const struct model_config *config,
                                           struct layer_run layers) {
    struct state_layout layout = {.line_bytes = MLA_LINE_BYTES(config->fp8_cache)};
    for (int32_t layer = layers.first; layer < layers.first + layers.count; layer++) {
        if (config->layers[layer].mixer == MIXER_KDA) {
            layout.layer_offsets[layer] = layout.slot_bytes;
            layout.slot_bytes +=
                KDA_MATRIX_BYTES(config->kda_heads) + KDA_HISTORY_BYTES(config->kda_heads);
        } else {
            layout.layer_offsets[layer] = layout.page_bytes;
            layout.page_bytes += (uint64_t)PAGE_TOKENS * layout.line_bytes;
            layout.token_bytes += layout.line_bytes;
            layout.mla_layers++;
        }
    }
    return layout;
}

void state_layout_init(struct state_layout *layout, const struct model_config *config,
                       uint64_t weights_fingerprint) {
    *layout = state_layout_of_layers(config, model_config_held_layers(config));
    layout->fingerprint = fingerprint(config, weights_fingerprint);
}

uint64_t state_layout_slot_offset(const struct state_layout *layout, int32_t slot) {
    assert(slot >= 0);
    return layout->slot_bytes * slot;
}

uint64_t state_layout_page_offset(const struct state_layout *layout, int32_t page) {
    assert(page >= 0);
    return layout->page_bytes * page;
}

int32_t state_layout_page_ranges(const struct state_layout *layout, int32_t tokens,
                                 struct byte_range ranges[MODEL_MAX_LAYERS]) {
    assert(tokens >= 0 && tokens <= PAGE_TOKENS);
    if (tokens == 0 || layout->mla_layers == 0) {
        return 0;
    }
    if (tokens == PAGE_TOKENS) {
        ranges[0] = (struct byte_range){.offset = 0, .bytes = layout->page_bytes};
        return 1;
    }
    for (int32_t i = 0; i < layout->mla_layers; i++) {
        ranges[i] = (struct byte_range){
            .offset = (uint64_t)i * PAGE_TOKENS * layout->line_bytes,
            .bytes = (uint64_t)tokens * layout->line_bytes,
        };
    }
    return layout->mla_layers;
}
