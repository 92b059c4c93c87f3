#include "daemon/text/template.h"

#include <ctype.h>
#include <openssl/sha.h>

#include "common/arith.h"
#include "common/hex.h"

// SHA-256, without white space at the end.
static const char *const KNOWN_TEMPLATES[] = {
    // moonshotai/Kimi-Linear-48B-A3B-Instruct
    "75e3cd76bd26b77c02507eb35073b66c8ffd0c88eab185ebc6f8c6e425161809",
    // tools/chat_template.jinja
    "257ef79b606961d3bf5ae877323cf1050336a7d7653c63d4c8c0ead59626fe90",
};

bool template_is_known(struct text_span source) {
    // Undoes what an editor or a checkout on Windows may have done.
    source = text_without_bom(source);
    while (source.bytes > 0 && isspace((uint8_t)source.data[source.bytes - 1])) {
        source.bytes--;
    }
    struct text_buffer plain = {0};
    for (size_t at = 0; at < source.bytes; at++) {
        if (source.data[at] != '\r' || source.data[at + 1] != '\n') {
            text_append(&plain, (struct text_span){source.data + at, 1});
        }
    }
    uint8_t digest[SHA256_DIGEST_LENGTH];
    SHA256((const uint8_t *)text_view(&plain).data, plain.bytes, digest);
    text_release(&plain);

    char hex[2 * sizeof digest + 1];
    hex_write(digest, sizeof digest, hex);
    bool known = false;
    for (size_t i = 0; i < COUNT_OF(KNOWN_TEMPLATES); i++) {
        known |= text_is(text_of(hex), KNOWN_TEMPLATES[i]);
    }
    return known;
}
