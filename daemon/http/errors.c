#include "daemon/http/errors.h"

#include "common/arith.h"
#include "daemon/text/json.h"
#include "daemon/text/utf8.h"

struct wording {
    unsigned code;
    const char *name;
};

static struct wording wording_of(enum status status) {
    static const struct wording WORDINGS[] = {
        [STATUS_INVALID_ARGUMENT] = {400, "invalid_value"},
        [STATUS_FAILED_PRECONDITION] = {400, "failed_precondition"},
        [STATUS_UNIMPLEMENTED] = {400, "unsupported_parameter"},
        [STATUS_UNAUTHENTICATED] = {401, "invalid_api_key"},
        [STATUS_PERMISSION_DENIED] = {403, "permission_denied"},
        [STATUS_NOT_FOUND] = {404, "not_found"},
        [STATUS_ALREADY_EXISTS] = {409, "already_exists"},
        [STATUS_RESOURCE_EXHAUSTED] = {429, "rate_limit_exceeded"},
        [STATUS_UNAVAILABLE] = {503, "unavailable"},
        [STATUS_DEADLINE_EXCEEDED] = {504, "deadline_exceeded"},
    };
    bool listed = (size_t)status < COUNT_OF(WORDINGS) && WORDINGS[status].name;
    return listed ? WORDINGS[status] : (struct wording){500, "internal_error"};
}

unsigned http_error_code(const struct error *error) {
    return wording_of(error->status).code;
}

void http_error_write(struct text_buffer *body, unsigned code, const struct error *error) {
    struct text_buffer message = {0};
    utf8_append_repaired(&message, text_of(error->message)); // It may quote the client, cut short.
    text_append_string(body, "{\"error\":{\"message\":");
    json_write_text(body, text_view(&message));
    text_printf(body, ",\"type\":\"%s\",\"param\":null,\"code\":\"%s\"}}",
                code < 500 ? "invalid_request_error" : "server_error",
                wording_of(error->status).name);
    text_release(&message);
}
