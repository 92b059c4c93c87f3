#include "worker/model/copies.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "common/alloc.h"

enum {
    BOOT_ID_BYTES = 36
};

// Device and inode numbers mean something only under one running kernel.
static bool identify_kernel(uint64_t *identity) {
    char boot_id[BOOT_ID_BYTES] = "";
    int descriptor = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) {
        return false;
    }
    bool whole = read(descriptor, boot_id, sizeof boot_id) == sizeof boot_id;
    close(descriptor);
    *identity = XXH3_64bits(boot_id, sizeof boot_id);
    return whole;
}

static bool identify_files(const struct checkpoint *checkpoint, uint64_t *identity) {
    for (size_t i = 0; i < checkpoint->shard_count; i++) {
        struct stat info;
        if (fstat(checkpoint->shards[i].descriptor, &info) != 0) {
            return false;
        }
        const uint64_t marks[] = {info.st_dev, info.st_ino, info.st_size, info.st_ctim.tv_sec,
                                  info.st_ctim.tv_nsec};
        *identity = XXH3_64bits_withSeed(marks, sizeof marks, *identity);
    }
    return true;
}

bool copies_are_shared(struct rank_poll ranks, const struct checkpoint *checkpoint) {
    uint64_t identity = 0;
    if (!identify_kernel(&identity) || !identify_files(checkpoint, &identity)) {
        arc4random_buf(&identity, sizeof identity);
    }
    return ranks.find_dissenter(ranks.context, identity) == 0;
}

enum status copies_compare(struct rank_poll ranks, const struct catalog *catalog,
                           const struct reads *reads, struct error *error) {
    // By piece, whose order no sharding changes. chain[n] comes to cover the first n.
    uint64_t *chain = alloc_array(catalog->piece_count + 1, sizeof *chain);
    for (size_t i = 0; i < reads->count; i++) {
        chain[reads->items[i].piece - catalog->pieces + 1] += reads->hashes[i];
    }
    for (size_t n = 1; n <= catalog->piece_count; n++) {
        chain[n] = XXH3_64bits_withSeed(&chain[n], sizeof *chain, chain[n - 1]);
    }
    size_t agreed = 0;
    size_t disputed = catalog->piece_count;
    int32_t rank = ranks.find_dissenter(ranks.context, chain[disputed]);
    while (rank != 0 && disputed - agreed > 1) {
        size_t middle = (agreed + disputed) / 2;
        int32_t dissenter = ranks.find_dissenter(ranks.context, chain[middle]);
        if (dissenter == 0) {
            agreed = middle;
        } else {
            disputed = middle;
            rank = dissenter;
        }
    }
    free(chain);
    if (rank == 0) {
        return STATUS_OK;
    }
    return error_set(error, STATUS_FAILED_PRECONDITION,
                     "ranks differ in the model's weights: rank %d's copy of tensor %s is not rank "
                     "0's; give all the same checkpoint",
                     rank, catalog->pieces[agreed].name);
}
