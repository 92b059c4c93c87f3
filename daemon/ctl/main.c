#include <stdlib.h>
#include <string.h>

#include "common/arith.h"
#include "daemon/ctl/commands.h"
#include "daemon/ctl/output.h"

static const struct {
    const char *name;
    command_fn *run;
} commands[] = {
    {"generate", command_generate}, {"chat", command_chat},   {"workers", command_workers},
    {"drain", command_drain},       {"bench", command_bench},
};

static enum status run(struct client *client, int argc, char **argv, struct error *error) {
    struct command command = {
        .usage = "deltactl [options] COMMAND [options]",
        .summary = "Talks to a deltad coordinator. Each command has its own --help.\n"
                   "\n"
                   "  generate  Stream the answer to one prompt\n"
                   "  chat      Hold a conversation\n"
                   "  workers   List the workers and their load\n"
                   "  drain     Take a worker out of service\n"
                   "  bench     Measure latency and throughput under load",
        .most_operands = argc,
        .stop_at_operand = true,
    };
    if (client_parse(client, command, &argc, argv, error) != STATUS_OK) {
        return error->status;
    }
    if (argc < 2) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "name a command; see deltactl --help");
    }
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (strcmp(argv[1], commands[i].name) == 0) {
            return commands[i].run(client, argc - 1, argv + 1, error);
        }
    }
    return error_set(error, STATUS_INVALID_ARGUMENT,
                     "there is no command '%s'; see deltactl --help", argv[1]);
}

int main(int argc, char **argv) {
    struct client client = {.server = CLIENT_DEFAULT_SERVER};
    struct error error;
    enum status status = run(&client, argc, argv, &error);
    if (status == STATUS_OK && (fflush(stdout) != 0 || ferror(stdout))) {
        status = error_set(&error, STATUS_DATA_LOSS, "cannot write to standard output");
    }
    client_close(&client);
    if (status != STATUS_OK) {
        output_line(stderr, "deltactl: %s", error.message);
        return EXIT_FAILURE;
    }
    return EXIT_SUCCESS;
}
