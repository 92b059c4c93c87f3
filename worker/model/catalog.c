#include "worker/model/catalog.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/alloc.h"

enum {
    ALIGNMENT_BYTES = 256,
    PREFIX_BYTES = 48,
};

// The reference implementations use this for the latent, whatever rms_norm_eps says.
static const float LATENT_NORM_EPSILON = 1e-6F;

struct builder {
    struct catalog *catalog;
    const struct model_config *config;
    bool fp8_experts;
    char prefix[PREFIX_BYTES]; // Of the names being added.
    uint64_t next_scale;       // The offset for the next FP8 piece's scales.
};

static void add_gap(struct catalog *catalog, uint64_t bytes) {
    if (bytes > 0) {
        catalog->gaps = alloc_reserve(catalog->gaps, &catalog->gap_capacity, catalog->gap_count + 1,
                                      sizeof *catalog->gaps);
        catalog->gaps[catalog->gap_count++] = (struct byte_range){catalog->bytes, bytes};
        catalog->bytes += bytes;
    }
}

static void align(struct catalog *catalog) {
    add_gap(catalog, ROUND_UP(catalog->bytes, ALIGNMENT_BYTES) - catalog->bytes);
}

// The pieces added next are stacked into the array that `pointer` will point to.
static void begin(struct builder *builder, void *pointer) {
    struct catalog *catalog = builder->catalog;
    align(catalog);
    catalog->bindings = alloc_reserve(catalog->bindings, &catalog->binding_capacity,
                                      catalog->binding_count + 1, sizeof *catalog->bindings);
    catalog->bindings[catalog->binding_count++] = (struct binding){pointer, catalog->bytes};
}

static struct piece whole(enum piece_role role, uint64_t rows, uint64_t columns) {
    bool is_float = role == ROLE_A_LOG || role == ROLE_DT_BIAS || role == ROLE_ROUTER_BIAS;
    return (struct piece){
        .role = role,
        .type = is_float ? TENSOR_F32 : TENSOR_BF16,
        .tensor_rows = rows,
        .tensor_columns = columns,
        .rows = rows,
        .columns = columns,
    };
}

static void add(struct builder *builder, const char *name, struct piece piece) {
    struct catalog *catalog = builder->catalog;
    snprintf(piece.name, sizeof piece.name, "%s%s", builder->prefix, name);
    piece.offset = catalog->bytes;
    piece.own |= builder->config->stage.count > 0;
    if (piece.type == TENSOR_FP8 && !piece.elsewhere) {
        piece.scales_offset = builder->next_scale;
        builder->next_scale += piece.rows * sizeof(float);
    }
    if (!piece.elsewhere) {
        catalog->bytes += piece.rows * piece.columns * tensor_type_bytes(piece.type);
    }
    catalog->pieces = alloc_reserve(catalog->pieces, &catalog->piece_capacity,
                                    catalog->piece_count + 1, sizeof *catalog->pieces);
    catalog->pieces[catalog->piece_count++] = piece;
}

static void add_alone(struct builder *builder, void *pointer, const char *name,
                      struct piece piece) {
    begin(builder, pointer);
    add(builder, name, piece);
}

static void add_norm(struct builder *builder, struct rms_norm *norm, const char *name,
                     uint64_t width) {
    norm->epsilon = builder->config->norm_epsilon;
    add_alone(builder, &norm->gain, name, whole(ROLE_GAIN, 1, width));
}

static void add_kda(struct builder *builder, struct layer_weights *layer) {
    uint64_t hidden = builder->config->hidden;
    uint64_t heads = builder->config->kda_heads;
    uint64_t width = heads * KDA_HEAD_DIM;
    begin(builder, &layer->mixer_in);
    uint64_t end = builder->catalog->bytes + KDA_PROJECTED_WIDTH(heads) * hidden * sizeof(bf16);
    add(builder, "q_proj.weight", whole(ROLE_INPUT, width, hidden));
    add(builder, "k_proj.weight", whole(ROLE_INPUT, width, hidden));
    add(builder, "v_proj.weight", whole(ROLE_INPUT, width, hidden));
    add(builder, "f_a_proj.weight", whole(ROLE_INPUT, KDA_HEAD_DIM, hidden));
    add(builder, "g_a_proj.weight", whole(ROLE_INPUT, KDA_HEAD_DIM, hidden));
    add(builder, "b_proj.weight", whole(ROLE_INPUT, heads, hidden));
    add_gap(builder->catalog, end - builder->catalog->bytes);

    struct kda_weights *kda = &layer->kda;
    begin(builder, &kda->conv);
    add(builder, "q_conv1d.weight", whole(ROLE_INPUT, width, KDA_CONV_TAPS));
    add(builder, "k_conv1d.weight", whole(ROLE_INPUT, width, KDA_CONV_TAPS));
    add(builder, "v_conv1d.weight", whole(ROLE_INPUT, width, KDA_CONV_TAPS));
    add_alone(builder, &kda->decay_up, "f_b_proj.weight",
              whole(ROLE_DECAY_UP, width, KDA_HEAD_DIM));
    add_alone(builder, &kda->gate_up, "g_b_proj.weight", whole(ROLE_INPUT, width, KDA_HEAD_DIM));
    add_alone(builder, &kda->a_log, "A_log", whole(ROLE_A_LOG, 1, heads));
    add_alone(builder, &kda->dt_bias, "dt_bias", whole(ROLE_DT_BIAS, 1, width));
    add_norm(builder, &kda->o_norm, "o_norm.weight", KDA_HEAD_DIM);
    add_alone(builder, &layer->mixer_out, "o_proj.weight", whole(ROLE_OUTPUT, hidden, width));
}

static void add_mla(struct builder *builder, struct layer_weights *layer) {
    uint64_t hidden = builder->config->hidden;
    uint64_t heads = builder->config->mla_heads;
    begin(builder, &layer->mixer_in);
    add(builder, "q_proj.weight", whole(ROLE_INPUT, heads * MLA_QUERY_DIM, hidden));
    add(builder, "kv_a_proj_with_mqa.weight", whole(ROLE_INPUT, MLA_CACHE_DIM, hidden));
    add_norm(builder, &layer->mla.latent_norm, "kv_a_layernorm.weight", MLA_LATENT_DIM);
    layer->mla.latent_norm.epsilon = LATENT_NORM_EPSILON;
    add_alone(builder, &layer->mla.expand, "kv_b_proj.weight",
              whole(ROLE_INPUT, heads * (MLA_HEAD_KEY_DIM + MLA_VALUE_DIM), MLA_LATENT_DIM));
    add_alone(builder, &layer->mixer_out, "o_proj.weight",
              whole(ROLE_OUTPUT, hidden, heads * MLA_VALUE_DIM));
}

static void add_dense(struct builder *builder, struct dense_weights *dense) {
    uint64_t hidden = builder->config->hidden;
    uint64_t width = builder->config->dense_width;
    begin(builder, &dense->gate_up);
    add(builder, "gate_proj.weight", whole(ROLE_INPUT, width, hidden));
    add(builder, "up_proj.weight", whole(ROLE_INPUT, width, hidden));
    add_alone(builder, &dense->down, "down_proj.weight", whole(ROLE_OUTPUT, hidden, width));
}

static void add_expert(struct builder *builder, int32_t expert, int matrix, struct piece piece) {
    char name[PREFIX_BYTES];
    snprintf(name, sizeof name, "experts.%d.w%d.weight", expert, matrix);
    struct expert_run held = model_config_held_experts(builder->config);
    piece.own = true;
    piece.elsewhere = expert < held.first || expert >= held.first + held.count;
    add(builder, name, piece);
}

// Begins the stack of one matrix of every expert, and returns a routed expert's piece of it.
static struct piece begin_experts(struct builder *builder, const bf16 **plain,
                                  struct fp8_matrix *fp8, struct piece piece,
                                  uint64_t pieces_each) {
    struct catalog *catalog = builder->catalog;
    uint64_t rows_each = piece.rows * pieces_each;
    uint64_t rows = rows_each * (model_config_held_experts(builder->config).count +
                                 builder->config->moe.shared_experts);
    catalog->expert_parameters += rows * piece.columns;
    if (!builder->fp8_experts) {
        begin(builder, plain);
        return piece;
    }
    begin(builder, &fp8->scales);
    builder->next_scale = catalog->bytes;
    catalog->bytes += rows * sizeof(float);
    begin(builder, &fp8->values);
    piece.type = TENSOR_FP8;
    return piece;
}

// The shared experts are stored as one wide FFN, which is the sum of its expert-sized slices.
static void add_moe(struct builder *builder, struct moe_weights *moe) {
    struct moe_shape shape = builder->config->moe;
    uint64_t hidden = builder->config->hidden;
    uint64_t width = shape.width;
    add_alone(builder, &moe->router, "gate.weight", whole(ROLE_INPUT, shape.experts, hidden));
    add_alone(builder, &moe->router_bias, "gate.e_score_correction_bias",
              whole(ROLE_ROUTER_BIAS, 1, shape.experts));

    struct piece in = begin_experts(builder, &moe->gate_up, &moe->gate_up_fp8,
                                    whole(ROLE_INPUT, width, hidden), 2);
    for (int32_t expert = 0; expert < shape.experts; expert++) {
        add_expert(builder, expert, 1, in);
        add_expert(builder, expert, 3, in);
    }
    in.tensor_rows = width * shape.shared_experts;
    for (; in.first_row < in.tensor_rows; in.first_row += width) {
        add(builder, "shared_experts.gate_proj.weight", in);
        add(builder, "shared_experts.up_proj.weight", in);
    }

    struct piece out =
        begin_experts(builder, &moe->down, &moe->down_fp8, whole(ROLE_OUTPUT, hidden, width), 1);
    for (int32_t expert = 0; expert < shape.experts; expert++) {
        add_expert(builder, expert, 2, out);
    }
    out.tensor_columns = width * shape.shared_experts;
    for (; out.first_column < out.tensor_columns; out.first_column += width) {
        add(builder, "shared_experts.down_proj.weight", out);
    }
}

static void enter(struct builder *builder, int32_t layer, const char *module) {
    snprintf(builder->prefix, sizeof builder->prefix, "model.layers.%d.%s", layer, module);
}

static void add_layer(struct builder *builder, int32_t index, struct layer_weights *layer) {
    const struct model_config *config = builder->config;
    bool dense = config->layers[index].ffn == FFN_DENSE;
    enter(builder, index, "");
    add_norm(builder, &layer->mixer_norm, "input_layernorm.weight", config->hidden);
    add_norm(builder, dense ? &layer->dense.norm : &layer->moe.norm,
             "post_attention_layernorm.weight", config->hidden);
    enter(builder, index, "self_attn.");
    if (config->layers[index].mixer == MIXER_KDA) {
        add_kda(builder, layer);
    } else {
        add_mla(builder, layer);
    }
    if (dense) {
        enter(builder, index, "mlp.");
        add_dense(builder, &layer->dense);
    } else {
        enter(builder, index, "block_sparse_moe.");
        add_moe(builder, &layer->moe);
    }
}

// Takes back what has been added since `before`, unless this worker holds it. Only the pieces
// stay, so that the whole checkpoint is still checked.
static void end_section(struct builder *builder, const struct catalog *before, bool held) {
    struct catalog *catalog = builder->catalog;
    align(catalog);
    if (held) {
        return;
    }
    for (size_t i = before->piece_count; i < catalog->piece_count; i++) {
        catalog->pieces[i].elsewhere = true;
    }
    catalog->gap_count = before->gap_count;
    catalog->binding_count = before->binding_count;
    catalog->expert_parameters = before->expert_parameters;
    catalog->bytes = before->bytes;
}

void catalog_build(struct catalog *catalog, const struct model_config *config,
                   struct weights *weights) {
    *catalog = (struct catalog){0};
    struct builder builder = {
        .catalog = catalog, .config = config, .fp8_experts = weights->fp8_experts};
    struct layer_run held = model_config_held_layers(config);
    struct catalog before = *catalog;
    add_alone(&builder, &weights->embedding, "model.embed_tokens.weight",
              whole(ROLE_EMBEDDING, config->vocab, config->hidden));
    end_section(&builder, &before, held.first == 0);
    before = *catalog;
    add_alone(&builder, &weights->head, "lm_head.weight",
              whole(ROLE_INPUT, config->vocab, config->hidden));
    add_norm(&builder, &weights->final_norm, "model.norm.weight", config->hidden);
    end_section(&builder, &before, held.first + held.count == config->layer_count);
    for (int32_t i = 0; i < config->layer_count; i++) {
        before = *catalog;
        add_layer(&builder, i, &weights->layers[i]);
        end_section(&builder, &before, i >= held.first && i < held.first + held.count);
    }
}

void catalog_bind(const struct catalog *catalog, char *memory) {
    for (size_t i = 0; i < catalog->binding_count; i++) {
        const void *address = memory + catalog->bindings[i].offset;
        memcpy(catalog->bindings[i].pointer, &address, sizeof address);
    }
}

void catalog_free(struct catalog *catalog) {
    free(catalog->pieces);
    free(catalog->gaps);
    free(catalog->bindings);
}

struct quantize_args piece_quantization(const struct piece *piece, uint64_t first_row,
                                        uint64_t rows, const bf16 *in, char *memory) {
    return (struct quantize_args){
        .rows = rows,
        .columns = (int32_t)piece->columns,
        .in = in,
        .values = (uint8_t *)memory + piece->offset + first_row * piece->columns,
        .scales = (float *)(memory + piece->scales_offset) + first_row,
    };
}
