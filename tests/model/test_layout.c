#include "tests/ops/check.h"
#include "worker/model/layout.h"

static struct model_config config_of(const char *mixers) {
    struct model_config config = {.kda_heads = 32, .layer_count = (int32_t)strlen(mixers)};
    for (int32_t i = 0; i < config.layer_count; i++) {
        config.layers[i].mixer = mixers[i] == 'M' ? MIXER_MLA : MIXER_KDA;
    }
    return config;
}

static struct state_layout layout_of(const char *mixers) {
    struct model_config config = config_of(mixers);
    struct state_layout layout;
    state_layout_init(&layout, &config, 0);
    return layout;
}

static void published_sizes_and_offsets_past_4_gib(void **state) {
    (void)state;
    struct state_layout layout = layout_of("KKKMKKKMKKKMKKKMKKKMKKKMKKM");
    assert_int_equal(layout.slot_bytes, 43417600);
    assert_int_equal(layout.token_bytes, 8064);
    assert_int_equal(layout.layer_offsets[25], layout.slot_bytes / 20 * 19);
    assert_int_equal(layout.layer_offsets[26], layout.page_bytes / 7 * 6);
    assert_int_equal(state_layout_slot_offset(&layout, 100), UINT64_C(4341760000));
    assert_int_equal(state_layout_page_offset(&layout, (1 << 20) / PAGE_TOKENS), UINT64_C(8064)
                                                                                     << 20);
}

static void ranges_cover_only_the_tokens_held(void **state) {
    (void)state;
    struct state_layout layout = layout_of("MKM");
    struct byte_range ranges[MODEL_MAX_LAYERS];
    assert_int_equal(state_layout_page_ranges(&layout, 0, ranges), 0);
    assert_int_equal(state_layout_page_ranges(&layout, 5, ranges), 2);
    assert_int_equal(ranges[1].offset, layout.layer_offsets[2]);
    assert_int_equal(ranges[1].bytes * 2, layout.token_bytes * 5);
    assert_int_equal(state_layout_page_ranges(&layout, PAGE_TOKENS, ranges), 1);
    assert_int_equal(ranges[0].bytes, layout.page_bytes);

    layout = layout_of("KK");
    assert_int_equal(layout.page_bytes, 0);
    assert_int_equal(state_layout_page_ranges(&layout, PAGE_TOKENS, ranges), 0);
    assert_int_equal(layout_of("MM").slot_bytes, 0);
}

static void fingerprint_follows_all_that_shapes_state(void **state) {
    (void)state;
    uint64_t original = layout_of("KM").fingerprint;
    assert_int_not_equal(layout_of("MK").fingerprint, original);

    struct model_config config = config_of("KM");
    struct state_layout layout;
    state_layout_init(&layout, &config, 1);
    assert_int_not_equal(layout.fingerprint, original);

    config.context_tokens++;
    state_layout_init(&layout, &config, 0);
    assert_int_equal(layout.fingerprint, original);

    config.fp8_cache = true;
    state_layout_init(&layout, &config, 0);
    assert_int_not_equal(layout.fingerprint, original);
    assert_int_equal(layout.token_bytes, 640);

    config.fp8_cache = false;
    config.moe.routed_scale++;
    state_layout_init(&layout, &config, 0);
    assert_int_not_equal(layout.fingerprint, original);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(published_sizes_and_offsets_past_4_gib),
        cmocka_unit_test(ranges_cover_only_the_tokens_held),
        cmocka_unit_test(fingerprint_follows_all_that_shapes_state),
    };
    return CHECK_RUN(tests, argc, argv);
}
