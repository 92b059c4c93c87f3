#include "worker/model/checkpoint.h"

#include <endian.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "common/model_folder.h"

enum {
    MAX_HEADER_BYTES = 100 * 1000 * 1000, // The format's own limit.
    OPENING_BYTES = 64,                   // Enough to recognise a Git LFS pointer.
};

#define SINGLE_NAME "model.safetensors"
#define INDEX_NAME "model.safetensors.index.json"

static enum status read_exactly(const struct shard *shard, uint64_t offset, size_t bytes, void *out,
                                struct error *error) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got =
            pread(shard->descriptor, (char *)out + done, bytes - done, (off_t)(offset + done));
        if (got < 0) {
            return error_set(error, STATUS_DATA_LOSS, "reading %s: %m", shard->path);
        }
        if (got == 0) {
            return error_set(error, STATUS_DATA_LOSS, "%s is cut; download it again", shard->path);
        }
        done += got;
    }
    return STATUS_OK;
}

static enum status read_header_size(const struct shard *shard, uint64_t file_bytes,
                                    uint64_t *header_bytes, struct error *error) {
    char opening[OPENING_BYTES];
    size_t bytes = MAX(MIN(sizeof opening, file_bytes), sizeof *header_bytes);
    enum status status = read_exactly(shard, 0, bytes, opening, error);
    if (status == STATUS_OK) {
        status = model_folder_refuse_pointer(shard->path, opening, bytes, error);
    }
    if (status != STATUS_OK) {
        return status;
    }
    memcpy(header_bytes, opening, sizeof *header_bytes);
    *header_bytes = le64toh(*header_bytes);
    if (*header_bytes > MAX_HEADER_BYTES) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "%s is not a safetensors file; download it again", shard->path);
    }
    return STATUS_OK;
}

static enum status open_shard(const char *folder, const char *name, struct shard *shard,
                              struct error *error) {
    shard->path = alloc_printf("%s/%s", folder, name);
    shard->descriptor = open(shard->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat info;
    if (shard->descriptor < 0 || fstat(shard->descriptor, &info) != 0) {
        return error_set(error, STATUS_NOT_FOUND, "%s: %m", shard->path);
    }
    uint64_t header_bytes = 0;
    enum status status = read_header_size(shard, info.st_size, &header_bytes, error);
    if (status != STATUS_OK) {
        return status;
    }
    shard->data_offset = sizeof header_bytes + header_bytes;
    char *header = alloc_array(header_bytes, 1);
    status = read_exactly(shard, sizeof header_bytes, header_bytes, header, error);
    if (status == STATUS_OK &&
        safetensors_parse(header, header_bytes, info.st_size - shard->data_offset, &shard->list,
                          error) != STATUS_OK) {
        status = error_prefix(error, "%s", shard->path);
    }
    free(header);
    return status;
}

static int compare_names(const void *left, const void *right) {
    const struct stored_tensor *a = left;
    const struct stored_tensor *b = right;
    return strcmp(a->tensor->name, b->tensor->name);
}

static enum status list_tensors(struct checkpoint *checkpoint, struct error *error) {
    size_t count = 0;
    for (size_t s = 0; s < checkpoint->shard_count; s++) {
        count += checkpoint->shards[s].list.count;
    }
    struct stored_tensor *tensors = alloc_array(count, sizeof *tensors);
    checkpoint->tensors = tensors;
    for (size_t s = 0; s < checkpoint->shard_count; s++) {
        const struct shard *shard = &checkpoint->shards[s];
        for (size_t i = 0; i < shard->list.count; i++) {
            tensors[checkpoint->tensor_count++] =
                (struct stored_tensor){.tensor = &shard->list.tensors[i], .shard = shard};
        }
    }
    qsort(tensors, count, sizeof *tensors, compare_names);
    for (size_t i = 1; i < checkpoint->tensor_count; i++) {
        if (compare_names(&tensors[i - 1], &tensors[i]) == 0) {
            return error_set(error, STATUS_INVALID_ARGUMENT, "tensor %s is in both %s and %s",
                             tensors[i].tensor->name, tensors[i - 1].shard->path,
                             tensors[i].shard->path);
        }
    }
    return STATUS_OK;
}

// Fills `files` with the distinct file names, as keys.
static enum status list_files(json_t *weight_map, json_t *files, struct error *error) {
    if (json_object_size(weight_map) == 0) {
        return error_set(error, STATUS_INVALID_ARGUMENT, INDEX_NAME " has no weight_map");
    }
    const char *name = NULL;
    json_t *file = NULL;
    json_object_foreach(weight_map, name, file) {
        if (!json_is_string(file) || strchr(json_string_value(file), '/') != NULL) {
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             INDEX_NAME " must give tensor %s the name of a file in its own folder",
                             name);
        }
        json_object_set(files, json_string_value(file), json_null());
    }
    return STATUS_OK;
}

static enum status check_index(const struct checkpoint *checkpoint, json_t *weight_map,
                               struct error *error) {
    const char *name = NULL;
    json_t *file = NULL;
    json_object_foreach(weight_map, name, file) {
        const struct stored_tensor *stored = checkpoint_find(checkpoint, name);
        if (stored == NULL || strcmp(basename(stored->shard->path), json_string_value(file)) != 0) {
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             INDEX_NAME " puts tensor %s in %s, which lacks it; the files may come "
                                        "from different downloads",
                             name, json_string_value(file));
        }
    }
    return STATUS_OK;
}

static enum status open_sharded(const char *folder, json_t *weight_map,
                                struct checkpoint *checkpoint, struct error *error) {
    json_t *files = json_object();
    enum status status = list_files(weight_map, files, error);
    checkpoint->shards = alloc_array(json_object_size(files), sizeof *checkpoint->shards);
    for (void *file = json_object_iter(files); file != NULL && status == STATUS_OK;
         file = json_object_iter_next(files, file)) {
        status = open_shard(folder, json_object_iter_key(file),
                            &checkpoint->shards[checkpoint->shard_count++], error);
    }
    json_decref(files);
    if (status == STATUS_OK) {
        status = list_tensors(checkpoint, error);
    }
    return status == STATUS_OK ? check_index(checkpoint, weight_map, error) : status;
}

enum status checkpoint_open(const char *folder, struct checkpoint *checkpoint,
                            struct error *error) {
    *checkpoint = (struct checkpoint){0};
    // Where a folder has both, transformers takes the single file too.
    char *single = alloc_printf("%s/" SINGLE_NAME, folder);
    int absent = access(single, F_OK);
    free(single);
    if (!absent) {
        checkpoint->shards = alloc_array(1, sizeof *checkpoint->shards);
        checkpoint->shard_count = 1;
        enum status status = open_shard(folder, SINGLE_NAME, checkpoint->shards, error);
        return status == STATUS_OK ? list_tensors(checkpoint, error) : status;
    }
    json_t *index = NULL;
    enum status status = model_folder_read_json(folder, INDEX_NAME, &index, error);
    if (status == STATUS_NOT_FOUND) {
        return error_set(error, status,
                         "%s has neither " SINGLE_NAME " nor " INDEX_NAME
                         "; download the weights, or pass --synthetic-weights for a benchmark",
                         folder);
    }
    if (status == STATUS_OK) {
        status = open_sharded(folder, json_object_get(index, "weight_map"), checkpoint, error);
        json_decref(index);
    }
    return status;
}

void checkpoint_close(struct checkpoint *checkpoint) {
    for (size_t s = 0; s < checkpoint->shard_count; s++) {
        struct shard *shard = &checkpoint->shards[s];
        if (shard->descriptor >= 0) {
            close(shard->descriptor);
        }
        tensor_list_free(&shard->list);
        free(shard->path);
    }
    free(checkpoint->shards);
    free(checkpoint->tensors);
}

static int compare_with_name(const void *name, const void *item) {
    const struct stored_tensor *stored = item;
    return strcmp(name, stored->tensor->name);
}

const struct stored_tensor *checkpoint_find(const struct checkpoint *checkpoint, const char *name) {
    return bsearch(name, checkpoint->tensors, checkpoint->tensor_count, sizeof *checkpoint->tensors,
                   compare_with_name);
}

enum status checkpoint_read(const struct stored_tensor *stored, uint64_t offset, size_t bytes,
                            void *out, struct error *error) {
    const struct shard *shard = stored->shard;
    return read_exactly(shard, shard->data_offset + stored->tensor->offset + offset, bytes, out,
                        error);
}
