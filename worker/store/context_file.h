// Saved contexts on disk. Every function blocks, and may be called from any thread.
//
// A file is FOLDER/hash(owner)/hash(name).context, so no name can lead anywhere else. In it, all
// little-endian:
//
//   "deltadcx"  u32 version  u32 name bytes  u64 fingerprint  u64 state bytes
//   i32 tokens  i32 snapshot tokens  32 bytes owner  32 bytes salt
//   the name  the tokens, i32 each  u64 XXH3 of all before
//   the state: the slot, then the pages' lines  u64 XXH3 of the state, seeded with the first
//
// In version 1, the slot is each KDA layer's matrices and then its convolution history, and each
// 256 tokens that follow are one MLA layer's lines after another.
#pragma once

#include <stddef.h>

#include "common/limits.h"
#include "common/prefix.h"
#include "common/status.h"

struct context_header {
    char name[LIMIT_NAME_BYTES + 1];
    struct prefix_key owner;
    struct prefix_key salt;
    uint64_t fingerprint;
    int32_t *tokens;
    int32_t token_count;
    int32_t snapshot_tokens;
    uint64_t state_bytes;
};

// Moves the state between its own memory and `buffer`, a part at a time and in order.
struct state_stream {
    void *buffer;
    size_t buffer_bytes;
    enum status (*move)(void *context, size_t bytes, struct error *error);
    void *context;
};

// Makes the folder if need be, for its owner alone, and checks that it can be written.
enum status context_folder_prepare(const char *folder, struct error *error);

// Release it with free().
char *context_file_path(const char *folder, const struct prefix_key *owner, const char *name);

uint64_t context_file_bytes(const struct context_header *header);

// Atomic: after a failure or a crash, an earlier file of that name is as it was.
enum status context_file_write(const char *folder, const struct context_header *header,
                               const struct state_stream *stream, struct error *error);

// Checks all but the state's checksum. On success, free `header->tokens`.
enum status context_file_read_header(const char *path, struct context_header *header,
                                     struct error *error);

// Streams the state out and checks it, so it may be used only after success. The file must still
// hold the snapshot `key`, of these weights and this size.
enum status context_file_read_state(const char *path, const struct prefix_key *key,
                                    uint64_t fingerprint, uint64_t state_bytes,
                                    const struct state_stream *stream, struct error *error);

enum status context_file_erase(const char *path, struct error *error);

// The owner's readable files, with no tokens. Release the result with free().
struct context_header *context_folder_list(const char *folder, const struct prefix_key *owner,
                                           size_t *count);
