// Cuts a batch into slabs, and gathers and expands each. mla_expanded.cuh has the overview.
#include "kernels/cuda/mla_expanded.cuh"

#include "kernels/cuda/broad.cuh"
#include "kernels/cuda/mla_cache.cuh"

constexpr int SLAB_LINES = 65536; // 1.1 GB at 32 heads.
constexpr int GATHER_WARPS = 8;

// A warp copies one line of the slab from the cache, widening it if that is FP8.
static __global__ void mla_gather_kernel(mla_args args, bf16 *latents,
                                         const __grid_constant__ slab slab) {
    let_next_kernel_start();
    int line = blockIdx.x * GATHER_WARPS + threadIdx.x / WARP;
    const segment &own = slab.segments[last_at_most(
        slab.segment_count, line, [&](int i) { return slab.segments[i].first_line; })];
    int lane = threadIdx.x % WARP;
    uint4 latent[LANE_PIECES] = {};
    uint4 key = {};
    wait_for_prior_kernels();
    if (line - own.first_line < own.keys) {
        char *from = mla_cache_line(args, own.first_page, own.first_key + line - own.first_line);
        key = load_piece(from + MLA_LINE_BYTES(args.fp8_cache) -
                         (KEY_PIECES - lane % KEY_PIECES) * sizeof key);
#pragma unroll
        for (int i = 0; i < LANE_PIECES; i++) {
            int piece = i * WARP + lane;
            if (args.fp8_cache) {
                uint4 factors = mla_widening_factors(lane_gains(args.weights.latent_norm.gain, i));
                latent[i] = mla_widen(__ldcg(reinterpret_cast<uint2 *>(from) + piece), factors);
            } else {
                latent[i] = __ldcg(reinterpret_cast<uint4 *>(from) + piece);
            }
        }
    }
    uint4 *to = reinterpret_cast<uint4 *>(latents + size_t(line) * MLA_CACHE_DIM) + lane;
#pragma unroll
    for (uint4 piece : latent) {
        *to = piece;
        to += WARP;
    }
    if (lane < KEY_PIECES) {
        *to = key;
    }
}

// An empty slab has room for any row's new tokens, with the tile that they start in.
static int slab_capacity(int tokens) {
    return MAX(SLAB_LINES, ROUND_UP(tokens, FLASH_TILE) + FLASH_TILE);
}

static partial_results carve_results(carver &scratch, size_t count) {
    return {scratch.take<float>(count * MLA_VALUE_DIM), scratch.take<float2>(count)};
}

static expanded_work carve(carver &scratch, int tokens, int heads) {
    size_t lines = slab_capacity(tokens);
    expanded_work work = {};
    work.latents = scratch.take<bf16>(lines * MLA_CACHE_DIM);
    work.expanded = scratch.take<bf16>(lines * heads * MLA_EXPANDED_DIM);
    work.carried = carve_results(scratch, size_t(tokens) * heads);
    work.parts = carve_results(scratch, MOST_PARTS * CLUSTER_QUERIES);
    return work;
}

static void add_segment(slab &slab, const row &row, int first_key, int keys) {
    slab.segments[slab.segment_count++] = {row.first_token, row.count, row.position, row.first_page,
                                           first_key,       keys,      slab.lines,   slab.clusters};
    slab.lines += ROUND_UP(keys, FLASH_TILE);
    slab.clusters += CEIL_DIV(row.count, CLUSTER_QUERIES);
}

// Leaves the slab empty.
static void attend_slab(struct queue *queue, const mla_args &args, const expanded_work &work,
                        slab &slab) {
    if (slab.segment_count == 0) {
        return;
    }
    launch(queue, mla_gather_kernel, {unsigned(slab.lines / GATHER_WARPS), GATHER_WARPS * WARP},
           args, work.latents, slab);
    dense_product product = {slab.lines,   args.heads * MLA_EXPANDED_DIM, MLA_LATENT_DIM,
                             work.latents, args.weights.expand,           work.expanded};
    product.in_stride = MLA_CACHE_DIM;
    broad_product(queue, product);
    mla_flash(queue, args, work, slab);
    slab = {};
}

void mla_expanded(struct queue *queue, const mla_args &args, carver scratch) {
    expanded_work work = carve(scratch, args.batch.token_count, args.heads);
    int capacity = slab_capacity(args.batch.token_count);
    slab slab = {};
    for (int i = args.batch.decode_rows; i < args.batch.row_count; i++) {
        const row &row = args.batch.host_rows[i];
        if (mla_is_short_suffix(row)) {
            continue;
        }
        int length = row.position + row.count;
        int first_key = 0;
        while (length - first_key > capacity - slab.lines) {
            int whole_tiles = (row.position - first_key) / FLASH_TILE * FLASH_TILE;
            int keys = MIN(whole_tiles, capacity - slab.lines);
            if (keys > 0) {
                add_segment(slab, row, first_key, keys);
            }
            first_key += keys;
            attend_slab(queue, args, work, slab);
        }
        add_segment(slab, row, first_key, length - first_key);
        if (slab.segment_count == MAX_SEGMENTS) {
            attend_slab(queue, args, work, slab);
        }
    }
    attend_slab(queue, args, work, slab);
}

size_t mla_expanded_scratch_bytes(int tokens, int heads) {
    carver scratch = {nullptr};
    carve(scratch, tokens, heads);
    return scratch.used;
}
