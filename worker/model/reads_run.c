#include <pthread.h>
#include <stdlib.h>

#include "common/alloc.h"
#include "common/clock.h"
#include "common/log.h"
#include "worker/model/reads.h"

enum {
    MAX_READERS = 16, // Disks and network file systems need many requests in flight.
    BYTES_PER_READER = 64 << 20,
};

static const int64_t PROGRESS_NS = 2 * NS_PER_S;

struct load {
    const struct reads *reads;
    struct device *device;
    char *memory;
    int64_t start_ns;

    pthread_mutex_t lock; // Guards the rest.
    size_t next;
    uint64_t taken_bytes;
    int64_t logged_ns;
    struct error error; // The first one.
};

struct reader {
    struct load *load;
    struct queue *queue;
    char *staging; // Pinned.
    char *raw;     // For a read that must be cut or converted on its way there.
};

// NULL when there are no more, or a reader has failed.
static const struct read *take(struct load *load) {
    const struct read *read = NULL;
    pthread_mutex_lock(&load->lock);
    if (load->next < load->reads->count && load->error.status == STATUS_OK) {
        int64_t now = clock_now_ns();
        if (now - load->logged_ns >= PROGRESS_NS) {
            load->logged_ns = now;
            log_info("loading weights: %.1f of %.1f GB, at %.2f GB/s",
                     (double)load->taken_bytes / 1e9, (double)load->reads->file_bytes / 1e9,
                     (double)load->taken_bytes / (double)(now - load->start_ns));
        }
        read = &load->reads->items[load->next++];
        load->taken_bytes += read_file_bytes(read);
    }
    pthread_mutex_unlock(&load->lock);
    return read;
}

static void convert(const struct read *read, const void *raw, void *out) {
    const struct piece *piece = read->piece;
    bool from_float = read->source->tensor->type == TENSOR_F32;
    for (uint64_t row = 0; row < read->rows; row++) {
        for (uint64_t column = 0; column < piece->columns; column++) {
            uint64_t from = row * piece->tensor_columns + piece->first_column + column;
            uint64_t to = row * piece->columns + column;
            float value =
                from_float ? ((const float *)raw)[from] : bf16_to_float(((const bf16 *)raw)[from]);
            if (piece->type == TENSOR_F32) {
                ((float *)out)[to] = value;
            } else {
                ((bf16 *)out)[to] = bf16_from_float(value);
            }
        }
    }
}

static enum status transfer(struct reader *reader, const struct read *read, struct error *error) {
    const struct piece *piece = read->piece;
    enum tensor_type stored = read->source->tensor->type;
    bool direct = stored == piece->type && piece->columns == piece->tensor_columns;
    uint64_t offset =
        (piece->first_row + read->first_row) * piece->tensor_columns * tensor_type_bytes(stored);
    enum status status = checkpoint_read(read->source, offset, read_file_bytes(read),
                                         direct ? reader->staging : reader->raw, error);
    if (status != STATUS_OK) {
        return status;
    }
    if (!direct) {
        convert(read, reader->raw, reader->staging);
    }
    struct device *device = reader->load->device;
    size_t row_bytes = piece->columns * tensor_type_bytes(piece->type);
    device->copy(reader->queue, reader->load->memory + piece->offset + read->first_row * row_bytes,
                 reader->staging, read->rows * row_bytes);
    return device->wait(reader->queue, error);
}

static enum status transfer_all(struct reader *reader, struct error *error) {
    struct device *device = reader->load->device;
    size_t bytes = reader->load->reads->largest_bytes;
    reader->staging = device->alloc_pinned(device, bytes);
    if (reader->staging == NULL) {
        return error_set(error, STATUS_RESOURCE_EXHAUSTED, "no pinned memory to load weights with");
    }
    reader->raw = alloc_array(bytes, 1);
    enum status status = STATUS_OK;
    const struct read *read = NULL;
    while (status == STATUS_OK && (read = take(reader->load)) != NULL) {
        status = transfer(reader, read, error);
    }
    free(reader->raw);
    device->free_pinned(device, reader->staging);
    return status;
}

static void *run_reader(void *argument) {
    struct load *load = argument;
    struct reader reader = {.load = load};
    struct error error;
    enum status status = load->device->queue_open(load->device, NULL, &reader.queue, &error);
    if (status == STATUS_OK) {
        status = transfer_all(&reader, &error);
        load->device->queue_close(reader.queue);
    }
    pthread_mutex_lock(&load->lock);
    if (status != STATUS_OK && load->error.status == STATUS_OK) {
        load->error = error;
    }
    pthread_mutex_unlock(&load->lock);
    return NULL;
}

enum status reads_run(const struct reads *reads, struct device *device, char *memory,
                      struct error *error) {
    struct load load = {
        .reads = reads,
        .device = device,
        .memory = memory,
        .start_ns = clock_now_ns(),
        .logged_ns = clock_now_ns(),
        .lock = PTHREAD_MUTEX_INITIALIZER,
    };
    // This thread reads too, so the load goes on if no other can be started.
    pthread_t threads[MAX_READERS - 1];
    size_t wanted = MIN(COUNT_OF(threads), reads->file_bytes / BYTES_PER_READER);
    size_t started = 0;
    while (started < wanted && pthread_create(&threads[started], NULL, run_reader, &load) == 0) {
        started++;
    }
    run_reader(&load);
    for (size_t i = 0; i < started; i++) {
        pthread_join(threads[i], NULL);
    }
    pthread_mutex_destroy(&load.lock);
    if (load.error.status != STATUS_OK) {
        *error = load.error;
    }
    return load.error.status;
}
