#include "daemon/api/keys.h"

#include <ctype.h>
#include <errno.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/alloc.h"

#define SCHEME "Bearer "

static struct tenant hash_key(struct text_span key) {
    struct tenant tenant;
    SHA256((const uint8_t *)key.data, key.bytes, tenant.id);
    return tenant;
}

enum status key_set_add(struct key_set *set, struct text_span key, const char *source,
                        struct error *error) {
    key = text_trimmed(key);
    if (key.bytes == 0) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "%s gives an empty key", source);
    }
    for (size_t i = 0; i < key.bytes; i++) {
        if (!isprint((unsigned char)key.data[i])) {
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "%s gives a key that no header can carry: use printable ASCII",
                             source);
        }
    }
    set->hashes = alloc_resize(set->hashes, set->count + 1, sizeof *set->hashes);
    set->hashes[set->count++] = hash_key(key);
    return STATUS_OK;
}

enum status key_set_add_file(struct key_set *set, const char *path, struct error *error) {
    FILE *file = fopen(path, "re");
    if (file == NULL) {
        return error_set(error, STATUS_NOT_FOUND, "cannot read %s: %s", path, strerror(errno));
    }
    size_t count_before = set->count;
    enum status status = STATUS_OK;
    char *line = NULL;
    size_t capacity = 0;
    ssize_t bytes;
    while (status == STATUS_OK && (bytes = getline(&line, &capacity, file)) >= 0) {
        struct text_span key =
            text_trimmed(text_without_bom((struct text_span){line, (size_t)bytes}));
        status = key.bytes > 0 ? key_set_add(set, key, path, error) : STATUS_OK;
    }
    free(line);
    fclose(file);
    if (status == STATUS_OK && set->count == count_before) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "%s holds no key", path);
    }
    return status;
}

bool key_set_match(const struct key_set *set, const char *authorization, struct tenant *tenant) {
    if (authorization == NULL || strncasecmp(authorization, SCHEME, strlen(SCHEME)) != 0) {
        return false;
    }
    struct tenant offered = hash_key(text_trimmed(text_of(authorization + strlen(SCHEME))));
    for (size_t i = 0; i < set->count; i++) {
        if (CRYPTO_memcmp(offered.id, set->hashes[i].id, TENANT_BYTES) == 0) {
            *tenant = offered;
            return true;
        }
    }
    return false;
}

void key_set_release(struct key_set *set) {
    free(set->hashes);
    *set = (struct key_set){0};
}
