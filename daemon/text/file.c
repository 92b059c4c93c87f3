#include "daemon/text/file.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

enum {
    MAX_FILE_BYTES = 256 << 20,
    READ_BYTES = 16 << 10,
};

enum status file_read(const char *path, struct text_buffer *content, struct error *error) {
    FILE *file = fopen(path, "rb");
    if (!file) {
        enum status status = errno == ENOENT ? STATUS_NOT_FOUND : STATUS_FAILED_PRECONDITION;
        return error_set(error, status, "cannot open %s: %s", path, strerror(errno));
    }
    char block[READ_BYTES];
    while (!feof(file) && !ferror(file) && content->bytes <= MAX_FILE_BYTES) {
        text_append(content, (struct text_span){block, fread(block, 1, sizeof block, file)});
    }
    int failure = ferror(file) ? errno : content->bytes > MAX_FILE_BYTES ? EFBIG : 0;
    fclose(file);
    if (failure != 0) {
        return error_set(error, STATUS_FAILED_PRECONDITION, "cannot read %s: %s", path,
                         strerror(failure));
    }
    return STATUS_OK;
}
