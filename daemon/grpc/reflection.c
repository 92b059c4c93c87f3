// Server reflection, v1 and v1alpha, from the descriptors that the build embeds.
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "daemon/grpc/services.h"
#include "proto/grpc/reflection/v1/reflection.pb-c.h"
#include "proto/outline.pb-c.h"

__asm__(".pushsection .rodata\n"
        "descriptors_begin: .incbin \"" DESCRIPTORS_PATH "\"\n"
        "descriptors_end:\n"
        ".popsection");
extern const uint8_t descriptors_begin[] __attribute__((visibility("hidden")));
extern const uint8_t descriptors_end[] __attribute__((visibility("hidden")));

#define ASKS(kind) GRPC__REFLECTION__V1__SERVER_REFLECTION_REQUEST__MESSAGE_REQUEST_##kind
#define GIVES(kind) GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__MESSAGE_RESPONSE_##kind

typedef Grpc__Reflection__V1__ServerReflectionRequest reflection_request;
typedef Grpc__Reflection__V1__ServerReflectionResponse reflection_reply;

struct reflection {
    struct rpc_server *server;
    Deltad__Outline__FileSet *set;
    Deltad__Outline__File **files; // In the order of `set`, where each follows its imports.
};

struct session {
    struct reflection *reflection;
    struct rpc_call *call;
};

// What follows `name` and a dot in `symbol`, or NULL.
static const char *within(const char *symbol, const char *name) {
    size_t bytes = strlen(name);
    return strncmp(symbol, name, bytes) == 0 && symbol[bytes] == '.' ? symbol + bytes + 1 : NULL;
}

static bool has_name(Deltad__Outline__Named *const *items, size_t count, const char *symbol) {
    for (size_t i = 0; i < count; i++) {
        if (strcmp(symbol, items[i]->name) == 0 || within(symbol, items[i]->name) != NULL) {
            return true;
        }
    }
    return false;
}

static bool defines(const Deltad__Outline__File *file, const char *symbol) {
    symbol = within(symbol, file->package);
    return symbol != NULL && (has_name(file->messages, file->n_messages, symbol) ||
                              has_name(file->enums, file->n_enums, symbol) ||
                              has_name(file->services, file->n_services, symbol));
}

static bool imports(const Deltad__Outline__File *file, const Deltad__Outline__File *other) {
    for (size_t i = 0; i < file->n_dependencies; i++) {
        if (strcmp(file->dependencies[i], other->name) == 0) {
            return true;
        }
    }
    return false;
}

static void send_not_found(struct session *session, reflection_reply reply) {
    Grpc__Reflection__V1__ErrorResponse error = GRPC__REFLECTION__V1__ERROR_RESPONSE__INIT;
    error.error_code = STATUS_NOT_FOUND;
    error.error_message = "not found";
    reply.message_response_case = GIVES(ERROR_RESPONSE);
    reply.error_response = &error;
    rpc_call_send(session->call, &reply.base);
}

// The file that was asked for, and then all that it needs.
static void send_files(struct session *session, const reflection_request *request,
                       reflection_reply reply) {
    const struct reflection *reflection = session->reflection;
    size_t count = reflection->set->n_files;
    const Deltad__Outline__File **chosen = alloc_array(count, sizeof(Deltad__Outline__File *));
    Grpc__Reflection__V1__FileDescriptorResponse files =
        GRPC__REFLECTION__V1__FILE_DESCRIPTOR_RESPONSE__INIT;
    files.file_descriptor_proto = alloc_array(count, sizeof *files.file_descriptor_proto);
    size_t found = 0;
    for (size_t i = count; i-- > 0;) {
        const Deltad__Outline__File *file = reflection->files[i];
        bool wanted = found == 0 && (request->message_request_case == ASKS(FILE_BY_FILENAME)
                                         ? strcmp(file->name, request->file_by_filename) == 0
                                         : defines(file, request->file_containing_symbol));
        for (size_t j = 0; j < found; j++) {
            wanted = wanted || imports(chosen[j], file);
        }
        if (wanted) {
            chosen[found] = file;
            files.file_descriptor_proto[found++] = reflection->set->files[i];
        }
    }
    if (found > 0) {
        files.n_file_descriptor_proto = found;
        reply.message_response_case = GIVES(FILE_DESCRIPTOR_RESPONSE);
        reply.file_descriptor_response = &files;
        rpc_call_send(session->call, &reply.base);
    } else {
        send_not_found(session, reply);
    }
    free(files.file_descriptor_proto);
    free(chosen);
}

// A service's methods are added together.
static void note_service(void *context, const char *path) {
    Grpc__Reflection__V1__ListServiceResponse *list = context;
    char *name = alloc_printf("%.*s", (int)strcspn(path + 1, "/"), path + 1);
    if (list->n_service > 0 && strcmp(list->service[list->n_service - 1]->name, name) == 0) {
        free(name);
        return;
    }
    Grpc__Reflection__V1__ServiceResponse *service = alloc_array(1, sizeof *service);
    grpc__reflection__v1__service_response__init(service);
    service->name = name;
    list->service = alloc_resize(list->service, list->n_service + 1,
                                 sizeof(Grpc__Reflection__V1__ServiceResponse *));
    list->service[list->n_service++] = service;
}

static void send_services(struct session *session, reflection_reply reply) {
    Grpc__Reflection__V1__ListServiceResponse *list = alloc_array(1, sizeof *list);
    grpc__reflection__v1__list_service_response__init(list);
    rpc_server_list(session->reflection->server, note_service, list);
    reply.message_response_case = GIVES(LIST_SERVICES_RESPONSE);
    reply.list_services_response = list;
    rpc_call_send(session->call, &reply.base);
    protobuf_c_message_free_unpacked(&list->base, NULL);
}

// Our files declare no extensions.
static void send_no_extensions(struct session *session, char *type, reflection_reply reply) {
    Grpc__Reflection__V1__ExtensionNumberResponse numbers =
        GRPC__REFLECTION__V1__EXTENSION_NUMBER_RESPONSE__INIT;
    numbers.base_type_name = type;
    reply.message_response_case = GIVES(ALL_EXTENSION_NUMBERS_RESPONSE);
    reply.all_extension_numbers_response = &numbers;
    rpc_call_send(session->call, &reply.base);
}

static void on_message(void *context, const ProtobufCMessage *message) {
    struct session *session = context;
    reflection_request *request = (reflection_request *)message;
    reflection_reply reply = GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__INIT;
    reply.valid_host = request->host;
    reply.original_request = request;
    switch (request->message_request_case) {
    case ASKS(FILE_BY_FILENAME):
    case ASKS(FILE_CONTAINING_SYMBOL):
        send_files(session, request, reply);
        break;
    case ASKS(LIST_SERVICES):
        send_services(session, reply);
        break;
    case ASKS(ALL_EXTENSION_NUMBERS_OF_TYPE):
        send_no_extensions(session, request->all_extension_numbers_of_type, reply);
        break;
    default:
        send_not_found(session, reply);
    }
    rpc_call_pause(session->call, true);
}

static void on_drained(void *session) {
    rpc_call_pause(((struct session *)session)->call, false);
}

static void on_end_of_requests(void *session) {
    rpc_call_finish(((struct session *)session)->call, NULL);
    free(session);
}

static void on_close(void *session, const struct error *result) {
    (void)result;
    free(session);
}

static void start(void *reflection, struct rpc_call *call, const ProtobufCMessage *request) {
    static const struct rpc_handlers handlers = {on_message, on_end_of_requests, on_drained,
                                                 on_close};
    (void)request;
    struct session *session = alloc_array(1, sizeof *session);
    *session = (struct session){reflection, call};
    rpc_call_attach(call, &handlers, session);
}

struct reflection *reflection_add(struct rpc_server *server) {
    static const struct rpc_method methods[] = {
        {"/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
         &grpc__reflection__v1__server_reflection_request__descriptor, start, true},
        {"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
         &grpc__reflection__v1__server_reflection_request__descriptor, start, true},
    };
    struct reflection *reflection = alloc_array(1, sizeof *reflection);
    reflection->server = server;
    size_t bytes = (uintptr_t)descriptors_end - (uintptr_t)descriptors_begin;
    Deltad__Outline__FileSet *set =
        deltad__outline__file_set__unpack(NULL, bytes, descriptors_begin);
    assert(set != NULL);
    reflection->set = set;
    reflection->files = alloc_array(set->n_files, sizeof(Deltad__Outline__File *));
    for (size_t i = 0; i < set->n_files; i++) {
        reflection->files[i] =
            deltad__outline__file__unpack(NULL, set->files[i].len, set->files[i].data);
    }
    rpc_server_add(server, methods, COUNT_OF(methods), reflection);
    return reflection;
}

void reflection_destroy(struct reflection *reflection) {
    for (size_t i = 0; i < reflection->set->n_files; i++) {
        deltad__outline__file__free_unpacked(reflection->files[i], NULL);
    }
    deltad__outline__file_set__free_unpacked(reflection->set, NULL);
    free(reflection->files);
    free(reflection);
}
