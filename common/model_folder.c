#include "common/model_folder.h"

#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/alloc.h"
#include "common/arith.h"

enum {
    MAX_JSON_BYTES = 256 << 20,
    MAX_REVISION_BYTES = 128,
};

static const char LFS_POINTER[] = "version https://git-lfs.";
static const char BYTE_ORDER_MARK[] = "\xef\xbb\xbf";

// Where huggingface_hub looks, in its order.
static const struct {
    const char *variable;
    const char *suffix;
} CACHES[] = {
    {"HF_HUB_CACHE", ""},
    {"HUGGINGFACE_HUB_CACHE", ""},
    {"HF_HOME", "/hub"},
    {"XDG_CACHE_HOME", "/huggingface/hub"},
    {"HOME", "/.cache/huggingface/hub"},
};

static char *hub_cache(void) {
    for (size_t i = 0; i < COUNT_OF(CACHES); i++) {
        const char *root = getenv(CACHES[i].variable);
        if (root != NULL && root[0] != '\0') {
            return alloc_printf("%s%s", root, CACHES[i].suffix);
        }
    }
    return alloc_string(".cache/huggingface/hub");
}

static bool is_repo_id(const char *model) {
    const char *slash = strchr(model, '/');
    return slash != NULL && slash != model && model[0] != '.' && slash[1] != '\0' &&
           strchr(slash + 1, '/') == NULL;
}

// The snapshot that the repository's main branch pointed to when it was downloaded, or NULL.
static char *find_snapshot(const char *cache, const char *repo_id) {
    const char *slash = strchr(repo_id, '/');
    char *repo =
        alloc_printf("%s/models--%.*s--%s", cache, (int)(slash - repo_id), repo_id, slash + 1);
    char *reference = alloc_printf("%s/refs/main", repo);
    char *snapshot = NULL;
    FILE *file = fopen(reference, "re");
    if (file != NULL) {
        char revision[MAX_REVISION_BYTES];
        if (fgets(revision, sizeof revision, file) != NULL) {
            revision[strcspn(revision, "\r\n")] = '\0';
            snapshot = alloc_printf("%s/snapshots/%s", repo, revision);
        }
        fclose(file);
    }
    free(reference);
    free(repo);
    return snapshot;
}

static enum status resolve_repo_id(const char *model, char **folder, struct error *error) {
    char *cache = hub_cache();
    enum status status = STATUS_OK;
    *folder = find_snapshot(cache, model);
    if (*folder == NULL) {
        status = error_set(error, STATUS_NOT_FOUND,
                           "model %s is neither a folder nor in the Hugging Face cache at %s; "
                           "to fetch it, run: hf download %s",
                           model, cache, model);
    }
    free(cache);
    return status;
}

enum status model_folder_resolve(const char *model, char **folder, struct error *error) {
    size_t length = strlen(model);
    while (length > 1 && model[length - 1] == '/') {
        length--;
    }
    char *name = alloc_printf("%.*s", (int)length, model);
    enum status status = STATUS_OK;
    struct stat info;
    if (stat(name, &info) != 0) {
        status = errno == ENOENT && is_repo_id(name)
                     ? resolve_repo_id(name, folder, error)
                     : error_set(error, STATUS_NOT_FOUND, "model folder %s: %m", name);
    } else if (S_ISDIR(info.st_mode)) {
        *folder = alloc_string(name);
    } else {
        status = error_set(error, STATUS_INVALID_ARGUMENT,
                           "model %s is a file; give the folder that holds config.json", name);
    }
    free(name);
    return status;
}

static bool starts_with(const void *data, size_t bytes, const char *prefix) {
    return bytes >= strlen(prefix) && memcmp(data, prefix, strlen(prefix)) == 0;
}

enum status model_folder_refuse_pointer(const char *path, const void *start, size_t bytes,
                                        struct error *error) {
    if (starts_with(start, bytes, LFS_POINTER)) {
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "%s is a Git LFS pointer, not the file itself; run: git lfs pull", path);
    }
    return STATUS_OK;
}

static enum status parse_object(const char *path, const char *text, size_t bytes, json_t **object,
                                struct error *error) {
    enum status status = model_folder_refuse_pointer(path, text, bytes, error);
    if (status != STATUS_OK) {
        return status;
    }
    size_t skipped = starts_with(text, bytes, BYTE_ORDER_MARK) ? strlen(BYTE_ORDER_MARK) : 0;
    json_error_t problem;
    *object = json_loadb(text + skipped, bytes - skipped, JSON_DECODE_INT_AS_REAL, &problem);
    if (*object == NULL) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "%s is cut or not JSON: line %d: %s", path,
                         problem.line, problem.text);
    }
    if (!json_is_object(*object)) {
        json_decref(*object);
        *object = NULL;
        return error_set(error, STATUS_INVALID_ARGUMENT, "%s does not hold a JSON object", path);
    }
    return STATUS_OK;
}

static enum status read_object(const char *path, json_t **object, struct error *error) {
    struct stat info;
    if (stat(path, &info) != 0) {
        enum status status = errno == ENOENT ? STATUS_NOT_FOUND : STATUS_FAILED_PRECONDITION;
        return error_set(error, status, "%s: %m", path);
    }
    if (!S_ISREG(info.st_mode) || info.st_size > MAX_JSON_BYTES) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "%s is not a plain file of at most %d MiB",
                         path, MAX_JSON_BYTES >> 20);
    }
    FILE *file = fopen(path, "re");
    if (file == NULL) {
        return error_set(error, STATUS_FAILED_PRECONDITION, "%s: %m", path);
    }
    char *text = alloc_array(info.st_size, 1);
    size_t bytes = fread(text, 1, info.st_size, file);
    enum status status = ferror(file) ? error_set(error, STATUS_DATA_LOSS, "%s: %m", path)
                                      : parse_object(path, text, bytes, object, error);
    fclose(file);
    free(text);
    return status;
}

enum status model_folder_read_json(const char *folder, const char *name, json_t **object,
                                   struct error *error) {
    char *path = alloc_printf("%s/%s", folder, name);
    enum status status = read_object(path, object, error);
    free(path);
    return status;
}
