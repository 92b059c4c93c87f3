// The published pattern, as a scanner that takes linear time on any input. The first rule that
// matches wins:
//
//   1  Han+                       4  Number{1,3}               7  Space+ not before a non-space
//   2  X? Upper* Lower+ Suffix?   5  " "? Symbol+ [\r\n]*      8  Space+
//   3  X? Upper+ Lower* Suffix?   6  Space* [\r\n]+
//
// X is anything but a letter, a number or a line break. Marks and letters without case count as
// both Upper and Lower.
#include "daemon/text/split.h"

#include <pthread.h>
#include <string.h>
#include <strings.h>

#include "common/arith.h"

enum char_class {
    CHAR_HAN = 1 << 0,
    CHAR_LETTER = 1 << 1,
    CHAR_NUMBER = 1 << 2,
    CHAR_SPACE = 1 << 3,
    CHAR_UPPER = 1 << 4,
    CHAR_LOWER = 1 << 5,
    CHAR_SYMBOL = 1 << 6, // No letter, number or space.
};

enum {
    CODE_POINTS = 0x110000,
    MAX_DIGITS = 3,
};

static const uint32_t CLASS_RUNS[] = {
#include "daemon/text/char_classes.inc"
};

static uint8_t classes[CODE_POINTS];
static pthread_once_t classes_once = PTHREAD_ONCE_INIT;

struct character {
    uint8_t classes; // None at the end of the text.
    uint8_t bytes;
};

static void expand_classes(void) {
    for (size_t run = 0; run < COUNT_OF(CLASS_RUNS); run++) {
        uint32_t first = CLASS_RUNS[run] >> 8;
        uint32_t end = run + 1 < COUNT_OF(CLASS_RUNS) ? CLASS_RUNS[run + 1] >> 8 : CODE_POINTS;
        uint8_t bits = CLASS_RUNS[run] & 0xFF;
        if (!(bits & (CHAR_LETTER | CHAR_NUMBER | CHAR_SPACE))) {
            bits |= CHAR_SYMBOL;
        }
        memset(classes + first, bits, end - first);
    }
}

static struct character character_at(struct text_span text, size_t at) {
    if (at >= text.bytes) {
        return (struct character){0};
    }
    uint8_t lead = text.data[at];
    if (lead < 0x80) {
        return (struct character){classes[lead], 1};
    }
    uint8_t bytes = 2 + (lead >= 0xE0) + (lead >= 0xF0);
    uint32_t code = lead & (0x7F >> bytes);
    for (size_t i = 1; i < bytes; i++) {
        code = code << 6 | (text.data[at + i] & 0x3F);
    }
    return (struct character){classes[code], bytes};
}

static bool is_line_break(struct text_span text, size_t at) {
    return at < text.bytes && (text.data[at] == '\r' || text.data[at] == '\n');
}

static size_t skip_class(struct text_span text, size_t at, enum char_class wanted) {
    for (struct character c; (c = character_at(text, at)).classes & wanted;) {
        at += c.bytes;
    }
    return at;
}

static size_t skip_suffix(struct text_span text, size_t at) {
    // The long s, U+017F, matches "s" when case is ignored.
    static const char *const SUFFIXES[] = {"'s", "'t",  "'re", "'ve",
                                           "'m", "'ll", "'d",  "'\xC5\xBF"};
    if (at == text.bytes || text.data[at] != '\'') {
        return at;
    }
    for (size_t i = 0; i < COUNT_OF(SUFFIXES); i++) {
        size_t bytes = strlen(SUFFIXES[i]);
        if (bytes <= text.bytes - at && strncasecmp(text.data + at, SUFFIXES[i], bytes) == 0) {
            return at + bytes;
        }
    }
    return at;
}

// Where "Upper* Lower+" from `at` ends, or 0.
static size_t match_lower_word(struct text_span text, size_t at) {
    size_t after_last_lower = 0;
    struct character c;
    while ((c = character_at(text, at)).classes & CHAR_UPPER) {
        at += c.bytes;
        if (c.classes & CHAR_LOWER) {
            after_last_lower = at;
        }
    }
    return c.classes & CHAR_LOWER ? skip_class(text, at, CHAR_LOWER) : after_last_lower;
}

// Rules 2 and 3, or 0.
static size_t match_word(struct text_span text, struct character first) {
    bool has_prefix = !(first.classes & (CHAR_LETTER | CHAR_NUMBER)) && !is_line_break(text, 0);
    size_t start = has_prefix ? first.bytes : 0;
    size_t end = match_lower_word(text, start);
    if (end == 0 && has_prefix) {
        end = match_lower_word(text, 0); // A mark can be the prefix, or the word itself.
    }
    if (end == 0 && character_at(text, start).classes & CHAR_UPPER) {
        end = skip_class(text, start, CHAR_UPPER); // No Lower follows, or rule 2 had matched.
    }
    return end == 0 ? 0 : skip_suffix(text, end);
}

static size_t match_number(struct text_span text) {
    size_t at = 0;
    for (int i = 0; i < MAX_DIGITS && character_at(text, at).classes & CHAR_NUMBER; i++) {
        at += character_at(text, at).bytes;
    }
    return at;
}

// Rule 5, or 0.
static size_t match_symbols(struct text_span text) {
    size_t start = text.data[0] == ' ';
    size_t at = skip_class(text, start, CHAR_SYMBOL);
    if (at == start) {
        return 0;
    }
    while (is_line_break(text, at)) {
        at++;
    }
    return at;
}

// Rules 6 to 8.
static size_t match_spaces(struct text_span text) {
    size_t after_last_break = 0;
    size_t last = 0;
    size_t at = 0;
    for (struct character c; (c = character_at(text, at)).classes & CHAR_SPACE; at += c.bytes) {
        last = at;
        if (is_line_break(text, at)) {
            after_last_break = at + 1;
        }
    }
    if (after_last_break > 0) {
        return after_last_break;
    }
    return at == text.bytes || last == 0 ? at : last;
}

size_t split_first_piece(struct text_span text) {
    pthread_once(&classes_once, expand_classes);
    struct character first = character_at(text, 0);
    if (first.classes & CHAR_HAN) {
        return skip_class(text, 0, CHAR_HAN);
    }
    if (first.classes & CHAR_NUMBER) {
        return match_number(text);
    }
    size_t end = match_word(text, first);
    if (end == 0) {
        end = match_symbols(text);
    }
    return end > 0 ? end : match_spaces(text);
}
