#include "tests/ops/check.h"
#include "tests/rig/published.h"
#include "worker/model/stages.h"

enum {
    LAYERS = 27,
    ATTENDING_LAYERS = 6, // The last layer only caches its latents.
    MILLION = 1 << 20,
};

static void runs_tile_the_layers_and_spread_a_long_prompt_s_attention(void **state) {
    (void)state;
    struct model_config config = published_config(LAYERS);
    for (int32_t stages = 1; stages <= LAYERS; stages++) {
        struct layer_run runs[LAYERS];
        struct error error;
        assert_int_equal(stages_balance(&config, stages, MILLION, runs, &error), STATUS_OK);
        int32_t next = 0;
        for (int32_t stage = 0; stage < stages; stage++) {
            assert_int_equal(runs[stage].first, next);
            assert_true(runs[stage].count > 0);
            int32_t attending = 0;
            for (; next < runs[stage].first + runs[stage].count; next++) {
                attending += config.layers[next].mixer == MIXER_MLA && next < LAYERS - 1;
            }
            assert_true(attending <= CEIL_DIV(ATTENDING_LAYERS, stages));
        }
        assert_int_equal(next, LAYERS);
    }
}

static void the_cut_follows_the_prompt_s_length(void **state) {
    (void)state;
    struct model_config config = published_config(LAYERS);
    struct layer_run runs[4];
    struct error error;
    stages_balance(&config, 4, MILLION, runs, &error);
    assert_int_equal(runs[0].count, 7); // The most that leaves the second MLA layer out.
    stages_balance(&config, 4, 256, runs, &error);
    assert_int_equal(runs[0].count, 6);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(runs_tile_the_layers_and_spread_a_long_prompt_s_attention),
        cmocka_unit_test(the_cut_follows_the_prompt_s_length),
    };
    return CHECK_RUN(tests, argc, argv);
}
