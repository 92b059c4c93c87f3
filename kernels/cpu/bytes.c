#include "kernels/cpu/ops.h"
#include "kernels/cpu/queue.h"
#include "kernels/cpu/vector.h"
#include "kernels/seeded.h"

enum {
    TASK_WEIGHTS = 1 << 16
};

UNSANITIZED static uint64_t digest_piece(struct digest_piece piece) {
    const uint64_t *words = piece.data;
    uint64_t sum = 0;
    for (uint64_t at = 0; at < piece.bytes; at += 2 * sizeof *words, words += 2) {
        sum += digest_block(words[0], words[1], piece.offset + at);
    }
    return sum;
}

void cpu_digest(struct queue *queue, const struct digest_args *args) {
    (void)queue;
    for (int32_t i = 0; i < args->piece_count; i++) {
        *args->digest += digest_piece(args->pieces[i]);
    }
}

VECTORISED static void randomize_task(const void *context, size_t task) {
    const struct randomize_args args = *(const struct randomize_args *)context;
    size_t end = MIN(args.count, (task + 1) * TASK_WEIGHTS);
    for (size_t first = task * TASK_WEIGHTS; first < end; first += 4) {
        uint64_t bits = seeded_bits(args.seed, first / 4);
        for (unsigned i = 0; i < 4 && first + i < end; i++) {
            args.out[first + i] = bf16_from_float(seeded_weight(bits, i, args.mean, args.spread));
        }
    }
}

void cpu_randomize(struct queue *queue, const struct randomize_args *args) {
    cpu_parallel(queue, CEIL_DIV(args->count, TASK_WEIGHTS), randomize_task, args);
}
