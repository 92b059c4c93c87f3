#include "daemon/http/front.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "daemon/http/routes.h"

enum {
    HTTP_CODE_OK = 200,
    HTTP_CODE_WRONG_METHOD = 405,
    HTTP_CODE_WRONG_ENCODING = 415,
};

struct http_front {
    struct service *service;
    struct http_server *server;
};

struct route {
    const char *method;
    const char *path; // May have one "*", for a name.
    void (*serve)(const struct visit *visit);
    bool is_probe; // Needs no key.
};

void route_reply_json(struct exchange *exchange, struct text_buffer *body) {
    exchange_reply(exchange, HTTP_CODE_OK, "application/json", body);
}

static void route_livez(const struct visit *visit) {
    struct text_buffer body = {0};
    text_append_string(&body, "{\"status\":\"ok\"}");
    route_reply_json(visit->exchange, &body);
}

static void route_health(const struct visit *visit) {
    struct error error;
    if (service_check_ready(visit->service, &error) != STATUS_OK) {
        exchange_fail(visit->exchange, 0, &error);
    } else {
        route_livez(visit);
    }
}

static void route_metrics(const struct visit *visit) {
    struct text_buffer body = {0};
    service_write_metrics(visit->service, &body);
    exchange_reply(visit->exchange, HTTP_CODE_OK, "text/plain; version=0.0.4; charset=utf-8",
                   &body);
}

static void write_model(struct text_buffer *out, const struct service *service) {
    struct service_info info = service_info(service);
    text_append_string(out, "{\"id\":");
    json_write_text(out, text_of(info.model_name));
    text_printf(out,
                ",\"object\":\"model\",\"created\":%" PRId64 ",\"owned_by\":\"deltad\","
                "\"max_model_len\":%d,\"synthetic_weights\":%s}",
                info.started_unix_s, info.max_model_len, info.synthetic_weights ? "true" : "false");
}

static void route_models(const struct visit *visit) {
    struct text_buffer body = {0};
    text_append_string(&body, "{\"object\":\"list\",\"data\":[");
    write_model(&body, visit->service);
    text_append_string(&body, "]}");
    route_reply_json(visit->exchange, &body);
}

static void route_model(const struct visit *visit) {
    // A model may be named by its folder, whose first slash the path has lost.
    bool is_rooted = service_info(visit->service).model_name[0] == '/';
    char *name = alloc_printf("%s%s", is_rooted ? "/" : "", visit->name);
    struct error error;
    enum status status = service_check_model(visit->service, text_of(name), &error);
    free(name);
    if (status != STATUS_OK) {
        exchange_fail(visit->exchange, 0, &error);
        return;
    }
    struct text_buffer body = {0};
    write_model(&body, visit->service);
    route_reply_json(visit->exchange, &body);
}

static const struct route ROUTES[] = {
    {"POST", "/v1/completions", route_completions, false},
    {"POST", "/v1/chat/completions", route_chat_completions, false},
    {"GET", "/v1/models", route_models, false},
    {"GET", "/v1/models/*", route_model, false},
    {"POST", "/v1/contexts", route_create_context, false},
    {"GET", "/v1/contexts", route_list_contexts, false},
    {"DELETE", "/v1/contexts/*", route_delete_context, false},
    {"POST", "/v1/contexts/*/save", route_save_context, false},
    {"POST", "/v1/contexts/*/restore", route_restore_context, false},
    {"POST", "/v1/contexts/*/unload", route_unload_context, false},
    {"POST", "/tokenize", route_tokenize, false},
    {"POST", "/detokenize", route_detokenize, false},
    {"GET", "/tokenizer_info", route_tokenizer_info, false},
    {"GET", "/health", route_health, true},
    {"GET", "/livez", route_livez, true},
    {"GET", "/metrics", route_metrics, true},
};

static bool match_path(const char *pattern, const char *path, struct text_span *name) {
    const char *star = strchr(pattern, '*');
    if (!star) {
        return strcmp(pattern, path) == 0;
    }
    size_t before = star - pattern;
    size_t after = strlen(star + 1);
    size_t bytes = strlen(path);
    if (bytes <= before + after || strncmp(pattern, path, before) != 0 ||
        strcmp(star + 1, path + bytes - after) != 0) {
        return false;
    }
    *name = (struct text_span){path + before, bytes - before - after};
    return true;
}

// Refuses the exchange and returns NULL if there is none.
static const struct route *find_route(struct exchange *exchange, struct text_span *name) {
    const char *method = exchange_method(exchange);
    const char *path = exchange_path(exchange);
    const char *allowed = NULL;
    for (size_t i = 0; i < COUNT_OF(ROUTES); i++) {
        if (match_path(ROUTES[i].path, path, name)) {
            allowed = ROUTES[i].method;
            if (strcmp(allowed, strcmp(method, "HEAD") == 0 ? "GET" : method) == 0) {
                return &ROUTES[i];
            }
        }
    }
    struct error error;
    if (allowed) {
        error_set(&error, STATUS_INVALID_ARGUMENT, "%.100s takes %s, not %.20s", path, allowed,
                  method);
    } else {
        error_set(&error, STATUS_NOT_FOUND,
                  "there is no endpoint \"%.100s\"; OpenAI's are /v1/completions, "
                  "/v1/chat/completions and /v1/models",
                  path);
    }
    exchange_fail(exchange, allowed ? HTTP_CODE_WRONG_METHOD : 0, &error);
    return NULL;
}

// The route, or NULL if the exchange has been refused.
static const struct route *admit(struct visit *visit, struct text_span *name) {
    struct exchange *exchange = visit->exchange;
    const struct route *route = find_route(exchange, name);
    if (!route || route->is_probe) {
        return route;
    }
    struct error error;
    if (service_authenticate(visit->service, exchange_header(exchange, "Authorization"),
                             ACCESS_INFERENCE, &visit->tenant, &error) != STATUS_OK) {
        exchange_fail(exchange, 0, &error);
        return NULL;
    }
    return route;
}

static void on_headers(void *context, struct exchange *exchange) {
    struct visit visit = {.service = ((struct http_front *)context)->service, .exchange = exchange};
    struct text_span name = {0};
    const struct route *route = admit(&visit, &name);
    if (!route || route->is_probe) {
        return;
    }
    const char *encoding = exchange_header(exchange, "Content-Encoding");
    struct error error;
    if (exchange_check_room(exchange, &error) != STATUS_OK) {
        exchange_fail(exchange, 0, &error);
    } else if (encoding && strcasecmp(encoding, "identity") != 0) {
        error_set(&error, STATUS_UNIMPLEMENTED,
                  "Content-Encoding is not supported; send the body uncompressed");
        exchange_fail(exchange, HTTP_CODE_WRONG_ENCODING, &error);
    }
}

static void on_request(void *context, struct exchange *exchange) {
    struct visit visit = {.service = ((struct http_front *)context)->service, .exchange = exchange};
    struct text_span name = text_of("");
    const struct route *route = admit(&visit, &name);
    if (route) {
        char *terminated = alloc_printf("%.*s", (int)name.bytes, name.data);
        visit.name = terminated;
        route->serve(&visit);
        free(terminated);
    }
}

enum status http_front_create(struct service *service, const struct http_options *options,
                              struct http_front **front, struct error *error) {
    struct http_front *created = alloc_array(1, sizeof *created);
    created->service = service;
    struct http_handlers handlers = {on_headers, on_request, created};
    if (http_server_create(service_base(service), options, handlers, &created->server, error)) {
        free(created);
        return error->status;
    }
    *front = created;
    return STATUS_OK;
}

void http_front_destroy(struct http_front *front) {
    http_server_destroy(front->server);
    free(front);
}

const char *http_front_address(const struct http_front *front) {
    return http_server_address(front->server);
}

bool http_front_is_idle(const struct http_front *front) {
    return http_server_is_idle(front->server);
}
