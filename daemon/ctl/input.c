#include "daemon/ctl/input.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/limits.h"
#include "daemon/text/utf8.h"

static enum status read_all(FILE *file, struct text_buffer *raw, struct error *error) {
    char block[1 << 16];
    size_t bytes;
    while ((bytes = fread(block, 1, sizeof(block), file)) > 0) {
        text_append(raw, (struct text_span){block, bytes});
        if (raw->bytes > LIMIT_MESSAGE_BYTES) {
            return error_set(error, STATUS_INVALID_ARGUMENT, "longer than the limit of %d MiB",
                             LIMIT_MESSAGE_BYTES >> 20);
        }
    }
    if (ferror(file)) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "%s", strerror(errno));
    }
    if (raw->bytes >= 2 &&
        (memcmp(raw->data, "\xff\xfe", 2) == 0 || memcmp(raw->data, "\xfe\xff", 2) == 0)) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "this is UTF-16; save it as UTF-8");
    }
    return utf8_check(text_view(raw), error);
}

static void append_lines(struct text_buffer *text, struct text_span rest) {
    const char *line_end;
    while (rest.bytes > 0 && (line_end = memmem(rest.data, rest.bytes, "\r\n", 2)) != NULL) {
        size_t bytes = (size_t)(line_end - rest.data);
        text_append(text, (struct text_span){rest.data, bytes});
        rest = (struct text_span){line_end + 1, rest.bytes - bytes - 1};
    }
    text_append(text, rest);
}

enum status input_read_file(const char *path, struct text_buffer *text, struct error *error) {
    bool is_standard = strcmp(path, "-") == 0;
    FILE *file = is_standard ? stdin : fopen(path, "re");
    if (file == NULL) {
        return error_set(error, STATUS_NOT_FOUND, "%s: %s", path, strerror(errno));
    }
    struct text_buffer raw = {0};
    enum status status = read_all(file, &raw, error);
    if (status == STATUS_OK) {
        append_lines(text, text_without_bom(text_view(&raw)));
    } else {
        error_prefix(error, "%s", is_standard ? "standard input" : path);
    }
    text_release(&raw);
    if (!is_standard) {
        fclose(file);
    }
    return status;
}

enum status input_numbers(const char *flag, const char *text, struct token_list *numbers,
                          struct error *error) {
    static const char separators[] = "[], \t\r\n";
    size_t count_before = numbers->count;
    for (text += strspn(text, separators); *text != '\0'; text += strspn(text, separators)) {
        size_t length = strcspn(text, separators);
        char *end;
        double number = strtod(text, &end);
        if (end != text + length || !(number >= 0 && number <= INT32_MAX) ||
            number != floor(number)) {
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "--%s: '%.*s' is not a whole number from 0 to %d", flag, (int)length,
                             text, INT32_MAX);
        }
        token_list_push(numbers, (int32_t)number);
        text = end;
    }
    return numbers->count > count_before
               ? STATUS_OK
               : error_set(error, STATUS_INVALID_ARGUMENT, "--%s has no numbers", flag);
}
