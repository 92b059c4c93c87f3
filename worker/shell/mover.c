// Digests, and copies between the device and the host. Each has its own thread and queue, so that
// neither waits for a step, and a hand-off never waits for a long copy.
#include <stdlib.h>

#include "common/alloc.h"
#include "common/log.h"
#include "worker/shell/shell.h"

enum {
    DIGEST_PIECES = 4096 // In one operation.
};

struct digest_block {
    uint64_t digest;
    _Alignas(16) struct digest_piece pieces[DIGEST_PIECES];
};

struct mover {
    struct courier *digester;
    struct queue *digest_queue;
    struct digest_block *host_block;
    struct digest_block *device_block;
    struct courier *copier;
    struct queue *copy_queue;
    struct fence *copied;
};

struct move {
    struct shell *shell;
    uint64_t job;
    struct portion *portions; // Of a digest.
    struct byte_range *ranges;
    struct byte_range *from_ranges;
    size_t range_count;
    char *memory;
    const char *from_memory;
    struct outcome outcome;
};

enum status mover_open(struct shell *shell, struct error *error) {
    struct device *device = shell->engine.device;
    struct mover *mover = alloc_array(1, sizeof *mover);
    shell->mover = mover;
    mover->digester = courier_start("digest", shell->mailbox);
    mover->copier = courier_start("copy", shell->mailbox);
    mover->host_block = device->alloc_pinned(device, sizeof *mover->host_block);
    mover->device_block = device->alloc(device, sizeof *mover->device_block);
    if (mover->host_block == NULL || mover->device_block == NULL) {
        return error_set(error, STATUS_RESOURCE_EXHAUSTED,
                         "%s is out of memory; lower --gpu-memory-utilization or --cache-bytes",
                         device->name);
    }
    if (device->queue_open(device, NULL, &mover->digest_queue, error) != STATUS_OK ||
        device->queue_open(device, NULL, &mover->copy_queue, error) != STATUS_OK) {
        return error->status;
    }
    mover->copied = device->fence_open(mover->copy_queue);
    // Loads the kernel now, which the first hand-off would otherwise wait for.
    struct digest_args nothing = {0, mover->device_block->pieces, &mover->device_block->digest};
    device->ops->digest(mover->digest_queue, &nothing);
    return device->wait(mover->digest_queue, error);
}

void mover_close(struct shell *shell) {
    struct device *device = shell->engine.device;
    struct mover *mover = shell->mover;
    courier_stop(mover->digester);
    courier_stop(mover->copier);
    if (mover->digest_queue != NULL) {
        device->queue_close(mover->digest_queue);
    }
    if (mover->copy_queue != NULL) {
        device->fence_close(mover->copied);
        device->queue_close(mover->copy_queue);
    }
    device->free_pinned(device, mover->host_block);
    device->free(device, mover->device_block);
    free(mover);
}

static void digest(void *job) {
    struct move *move = job;
    struct device *device = move->shell->engine.device;
    const struct mover *mover = move->shell->mover;
    struct digest_block *block = mover->host_block;
    block->digest = 0;
    for (size_t first = 0; first < move->range_count; first += DIGEST_PIECES) {
        int32_t count = (int32_t)MIN(move->range_count - first, DIGEST_PIECES);
        for (int32_t i = 0; i < count; i++) {
            struct portion portion = move->portions[first + i];
            block->pieces[i] = (struct digest_piece){move->memory + portion.range.offset,
                                                     portion.range.bytes, portion.message_offset};
        }
        struct digest_args args = {count, mover->device_block->pieces,
                                   &mover->device_block->digest};
        device->copy(mover->digest_queue, mover->device_block, block,
                     offsetof(struct digest_block, pieces) + count * sizeof block->pieces[0]);
        device->ops->digest(mover->digest_queue, &args);
        device->copy(mover->digest_queue, &block->digest, args.digest, sizeof block->digest);
        struct error error;
        if (device->wait(mover->digest_queue, &error) != STATUS_OK) {
            shell_die(&error);
        }
    }
    move->outcome.digest = block->digest;
}

static void copy(void *job) {
    struct move *move = job;
    struct device *device = move->shell->engine.device;
    const struct mover *mover = move->shell->mover;
    for (size_t i = 0; i < move->range_count; i++) {
        device->copy(mover->copy_queue, move->memory + move->ranges[i].offset,
                     move->from_memory + move->from_ranges[i].offset, move->ranges[i].bytes);
    }
    struct error *error = &move->outcome.error;
    device->fence_set(mover->copy_queue, mover->copied);
    if (device->fence_wait(mover->copy_queue, mover->copied, error) != STATUS_OK) {
        log_warning("copying a snapshot between host and device: %s", error->message);
    }
}

static void deliver(void *job) {
    struct move *move = job;
    tasks_finish_part(move->shell, move->job, &move->outcome);
    free(move->portions);
    free(move->ranges);
    free(move->from_ranges);
    free(move);
}

static struct move *move_create(struct shell *shell, const struct action *action) {
    struct move *move = alloc_array(1, sizeof *move);
    move->shell = shell;
    move->job = action->job;
    move->memory = shell->engine.arenas[action->place.tier].memory;
    return move;
}

// Offsets are those in the whole model's state, so that stages' digests add up to its digest.
void mover_digest(struct shell *shell, const struct action *action) {
    const struct engine *engine = &shell->engine;
    struct move *move = move_create(shell, action);
    move->portions =
        engine_portions(engine, &action->place, model_config_held_layers(&engine->config),
                        (struct layer_run){0, engine->config.layer_count}, &move->range_count);
    courier_send(shell->mover->digester, digest, deliver, move);
}

void mover_copy(struct shell *shell, const struct action *action) {
    struct move *move = move_create(shell, action);
    move->ranges = engine_ranges(&shell->engine, &action->place, false, &move->range_count);
    move->from_memory = shell->engine.arenas[action->from.tier].memory;
    move->from_ranges = engine_ranges(&shell->engine, &action->from, false, &move->range_count);
    courier_send(shell->mover->copier, copy, deliver, move);
}
