// The HTTP front: OpenAI's API, the tokenizer, health and metrics.
#pragma once

#include "daemon/api/service.h"

struct http_front;

struct http_options {
    const char *address;
    const char *tls_certificate; // Paths of PEM files; both NULL for plain text.
    const char *tls_key;
};

enum status http_front_create(struct service *service, const struct http_options *options,
                              struct http_front **front, struct error *error);

// Outside the loop's callbacks. Cancels what is still open.
void http_front_destroy(struct http_front *front);

// With the port that was chosen if it was 0.
const char *http_front_address(const struct http_front *front);

// Whether every reply has been written out in full.
bool http_front_is_idle(const struct http_front *front);
