#include <stdlib.h>

#include "common/clock.h"
#include "daemon/ctl/commands.h"
#include "daemon/ctl/output.h"

static const struct subcommand subcommands[] = {
    {"generate", command_generate, "Stream the answer to one prompt"},
    {"chat", command_chat, "Hold a conversation"},
    {"context", command_context, "Keep, fork, save and restore a prompt's state"},
    {"workers", command_workers, "List the workers and their load"},
    {"drain", command_drain, "Take a worker out of service"},
    {"bench", command_bench, "Measure latency and throughput under load"},
    {"plan", command_plan, "Predict what fits some GPUs, and choose a layout"},
    {"doctor", command_doctor, "Check how state moves between the workers, or the model's answers"},
    {0},
};

int main(int argc, char **argv) {
    struct client client = {.server = "127.0.0.1:50051", .timeout_ns = 30 * NS_PER_S};
    struct error error;
    enum status status = commands_dispatch("deltactl", subcommands, &client, argc, argv, &error);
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
