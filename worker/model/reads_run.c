#include <pthread.h>

#include "common/clock.h"
#include "common/log.h"
#include "worker/model/reader.h"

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

static void *run_reader(void *argument) {
    struct load *load = argument;
    const struct reads *reads = load->reads;
    struct reader reader;
    struct error error;
    enum status status = reader_open(&reader, load->device, reads, &error);
    const struct read *read = NULL;
    while (status == STATUS_OK && (read = take(load)) != NULL) {
        uint64_t *hash = reads->hashes == NULL ? NULL : &reads->hashes[read - reads->items];
        status = reader_transfer(&reader, read, load->memory, hash, &error);
    }
    reader_close(&reader);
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
