// Lays out the absorbed form's scratch and launches its kernels. mla_absorbed.cuh has the overview.
#include "kernels/cuda/mla_absorbed.cuh"

static absorbed_work carve(carver &scratch, int rows, int heads) {
    absorbed_work work = {};
    work.padded_heads = ROUND_UP(heads, HEAD_GROUP);
    size_t results = size_t(MAX_DECODE_BLOCKS + rows) * work.padded_heads;
    work.queries = scratch.take<bf16>(size_t(rows) * work.padded_heads * MLA_CACHE_DIM);
    work.partials = scratch.take<bf16>(results * MLA_LATENT_DIM);
    work.softmax = scratch.take<float2>(results);
    return work;
}

void mla_absorbed(struct queue *queue, const mla_args &args, bool appended, carver scratch) {
    absorbed_work work = carve(scratch, args.batch.row_count, args.heads);
    work.appended = appended;
    work.blocks = MIN(queue->sm_count, MAX_DECODE_BLOCKS);
    mla_absorb(queue, args, work);
    mla_decode(queue, args, work);
    mla_combine(queue, args, work);
}

size_t mla_absorbed_scratch_bytes(int rows, int heads) {
    carver scratch = {nullptr};
    carve(scratch, rows, heads);
    return scratch.used;
}
