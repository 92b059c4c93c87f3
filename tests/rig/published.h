// The published model's config, cut to its first layers if fewer than 27 are asked for.
#pragma once

#include "worker/model/config.h"

static inline struct model_config published_config(int32_t layer_count) {
    static const char mixers[] = "KKKMKKKMKKKMKKKMKKKMKKKMKKM";
    struct model_config config = {
        .hidden = 2304,
        .vocab = 163840,
        .context_tokens = 1 << 20,
        .kda_heads = 32,
        .mla_heads = 32,
        .dense_width = 9216,
        .moe = {256, 1, 8, 1024, true, 2.446F},
        .norm_epsilon = 1e-5F,
        .layer_count = layer_count,
    };
    for (int32_t i = 0; i < layer_count; i++) {
        config.layers[i] = (struct layer_config){mixers[i] == 'M' ? MIXER_MLA : MIXER_KDA,
                                                 i == 0 ? FFN_DENSE : FFN_MOE};
    }
    return config;
}
