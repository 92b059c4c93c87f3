// MLA in its absorbed form, for prefill and decode alike: queries move into the latent space, so
// every head reads the cache as it lies. A task is a block of one row's (token, head) queries, and
// takes a page at a time with a running softmax. All but the cache and the result is float.
#include <stdlib.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "kernels/cpu/fp8.h"
#include "kernels/cpu/matrix.h"
#include "kernels/cpu/ops.h"
#include "kernels/cpu/vector.h"

enum {
    BLOCK_QUERIES = 12
};

struct block {
    const struct row *row;
    size_t first; // Queries are numbered token * heads + head within the row.
    size_t count;
};

struct attention {
    const struct mla_args *args;
    const struct block *blocks;
};

struct softmax {
    float largest;
    float total;
};

static uint8_t *cache_line(const struct mla_args *args, const struct row *row, size_t position) {
    size_t page = args->batch.pages[row->first_page + position / PAGE_TOKENS];
    return (uint8_t *)args->cache + page * args->page_bytes +
           position % PAGE_TOKENS * MLA_LINE_BYTES(args->fp8_cache);
}

static const bf16 *projected_line(const struct mla_args *args, const struct row *row, size_t t) {
    return args->projected + (row->first_token + t) * MLA_PROJECTED_WIDTH(args->heads);
}

static void write_fp8_line(const struct mla_args *args, const float *raw, uint8_t *line) {
    float squares = sum_of_squares(raw, MLA_LATENT_DIM);
    float scale =
        MLA_FP8_SCALE / sqrtf(squares / MLA_LATENT_DIM + args->weights.latent_norm.epsilon);
    for (size_t i = 0; i < MLA_LATENT_DIM; i++) {
        line[i] = fp8_from_float(raw[i] * scale);
    }
    bf16 *key = (bf16 *)(line + MLA_LATENT_DIM);
    narrow(raw + MLA_LATENT_DIM, MLA_SHARED_KEY_DIM, key);
    if (!isfinite(squares)) {
        key[0] = bf16_from_float(NAN);
    }
}

static void widen_fp8_line(const uint8_t *line, const bf16 *restrict gain, bf16 *restrict wide) {
    fp8_widen(line, MLA_LATENT_DIM, wide);
    for (size_t i = 0; i < MLA_LATENT_DIM; i++) {
        wide[i] = bf16_from_float(bf16_to_float(wide[i]) * bf16_to_float(gain[i]) / MLA_FP8_SCALE);
    }
    memcpy(wide + MLA_LATENT_DIM, line + MLA_LATENT_DIM, MLA_SHARED_KEY_DIM * sizeof *wide);
}

// `keys` lines of one page in bf16: as they lie, or widened into `spare`.
static struct matrix read_page(const struct mla_args *args, const uint8_t *lines, size_t keys,
                               bf16 *spare) {
    if (!args->fp8_cache) {
        return matrix_packed((const bf16 *)lines, keys, MLA_CACHE_DIM);
    }
    for (size_t i = 0; i < keys; i++) {
        widen_fp8_line(lines + i * MLA_FP8_LINE_BYTES, args->weights.latent_norm.gain,
                       spare + i * MLA_CACHE_DIM);
    }
    return matrix_packed(spare, keys, MLA_CACHE_DIM);
}

static void append_latents(const struct mla_args *args, const struct row *row) {
    for (int32_t t = 0; t < row->count; t++) {
        const bf16 *raw = projected_line(args, row, t) + (size_t)args->heads * MLA_QUERY_DIM;
        float line[MLA_CACHE_DIM];
        widen(raw, MLA_CACHE_DIM, line);
        uint8_t *cached = cache_line(args, row, row->position + t);
        if (args->fp8_cache) {
            write_fp8_line(args, line, cached);
        } else {
            normalize(args->weights.latent_norm, line, MLA_LATENT_DIM, line);
            narrow(line, MLA_CACHE_DIM, (bf16 *)cached);
        }
    }
}

static const bf16 *head_expansion(const struct mla_args *args, size_t head) {
    return args->weights.expand + head * (MLA_HEAD_KEY_DIM + MLA_VALUE_DIM) * MLA_LATENT_DIM;
}

static void absorb_query(const struct mla_args *args, const struct row *row, size_t query,
                         float *absorbed) {
    size_t head = query % args->heads;
    float own[MLA_QUERY_DIM];
    widen(projected_line(args, row, query / args->heads) + head * MLA_QUERY_DIM, MLA_QUERY_DIM,
          own);
    for (size_t i = 0; i < MLA_QUERY_DIM; i++) {
        own[i] /= sqrtf(MLA_QUERY_DIM);
    }
    memset(absorbed, 0, MLA_LATENT_DIM * sizeof *absorbed);
    matrix_mix(matrix_packed(head_expansion(args, head), MLA_HEAD_KEY_DIM, MLA_LATENT_DIM), own, 1,
               absorbed);
    memcpy(absorbed + MLA_LATENT_DIM, own + MLA_HEAD_KEY_DIM, MLA_SHARED_KEY_DIM * sizeof *own);
}

// Turns the first `visible` scores into weights and the rest into 0, and rescales the sum so far.
static void weigh(struct softmax *softmax, float *scores, size_t visible, size_t count,
                  float *sum) {
    float largest = softmax->largest;
    for (size_t i = 0; i < visible; i++) {
        largest = MAX(scores[i], largest);
    }
    float rescale = expf(softmax->largest - largest);
    for (size_t i = 0; i < MLA_LATENT_DIM; i++) {
        sum[i] *= rescale;
    }
    float total = 0;
    for (size_t i = 0; i < visible; i++) {
        scores[i] = expf(scores[i] - largest);
        total += scores[i];
    }
    memset(scores + visible, 0, (count - visible) * sizeof *scores);
    *softmax = (struct softmax){.largest = largest, .total = softmax->total * rescale + total};
}

static void expand_value(const struct mla_args *args, const struct row *row, size_t query,
                         const float *sum, float total) {
    const bf16 *up =
        head_expansion(args, query % args->heads) + (size_t)MLA_HEAD_KEY_DIM * MLA_LATENT_DIM;
    float value[MLA_VALUE_DIM];
    matrix_dot(matrix_packed(up, MLA_VALUE_DIM, MLA_LATENT_DIM), sum, 1, value);
    for (size_t i = 0; i < MLA_VALUE_DIM; i++) {
        value[i] /= total;
    }
    size_t line = (size_t)row->first_token * args->heads + query;
    narrow(value, MLA_VALUE_DIM, args->out + line * MLA_VALUE_DIM);
}

static void attend(const void *context, size_t index) {
    const struct attention *attention = context;
    const struct mla_args *args = attention->args;
    struct block block = attention->blocks[index];
    const struct row *row = block.row;

    _Alignas(sizeof(floats)) float queries[BLOCK_QUERIES * MLA_CACHE_DIM];
    _Alignas(sizeof(floats)) float sums[BLOCK_QUERIES * MLA_LATENT_DIM] = {0};
    float scores[BLOCK_QUERIES * PAGE_TOKENS];
    struct softmax softmaxes[BLOCK_QUERIES] = {0};
    for (size_t q = 0; q < block.count; q++) {
        absorb_query(args, row, block.first + q, queries + q * MLA_CACHE_DIM);
        softmaxes[q] = (struct softmax){.largest = -INFINITY};
    }

    bf16 *spare = args->fp8_cache ? alloc_array(PAGE_TOKENS, MLA_BF16_LINE_BYTES) : NULL;
    size_t block_end = row->position + (block.first + block.count - 1) / args->heads + 1;
    for (size_t start = 0; start < block_end; start += PAGE_TOKENS) {
        size_t keys = MIN(PAGE_TOKENS, block_end - start);
        struct matrix page = read_page(args, cache_line(args, row, start), keys, spare);
        matrix_dot(page, queries, block.count, scores);
        for (size_t q = 0; q < block.count; q++) {
            size_t end = row->position + (block.first + q) / args->heads + 1;
            size_t visible = end > start ? MIN(keys, end - start) : 0;
            weigh(&softmaxes[q], scores + q * keys, visible, keys, sums + q * MLA_LATENT_DIM);
        }
        page.columns = MLA_LATENT_DIM;
        matrix_mix(page, scores, block.count, sums);
    }
    free(spare);

    for (size_t q = 0; q < block.count; q++) {
        expand_value(args, row, block.first + q, sums + q * MLA_LATENT_DIM, softmaxes[q].total);
    }
}

void cpu_mla(struct queue *queue, const struct mla_args *args) {
    const struct batch *batch = &args->batch;
    size_t most_blocks =
        (size_t)batch->token_count * args->heads / BLOCK_QUERIES + batch->row_count;
    struct block *blocks = alloc_array(most_blocks, sizeof *blocks);
    size_t block_count = 0;
    for (int32_t r = 0; r < batch->row_count; r++) {
        const struct row *row = &batch->rows[r];
        append_latents(args, row);
        size_t queries = (size_t)row->count * args->heads;
        for (size_t first = 0; first < queries; first += BLOCK_QUERIES) {
            blocks[block_count++] = (struct block){row, first, MIN(BLOCK_QUERIES, queries - first)};
        }
    }
    cpu_parallel(queue, block_count, attend, &(struct attention){args, blocks});
    free(blocks);
}
