#include "daemon/ctl/commands.h"

#include <stdlib.h>
#include <string.h>

#include "common/alloc.h"
#include "daemon/text/buffer.h"

enum status commands_dispatch(const char *program, const struct subcommand *subcommands,
                              struct client *client, int argc, char **argv, struct error *error) {
    char *usage = alloc_printf("%s [options] COMMAND [options]", program);
    struct text_buffer summary = {0};
    text_append_string(&summary, "Commands, each with its own --help:");
    for (const struct subcommand *each = subcommands; each->name != NULL; each++) {
        text_printf(&summary, "\n  %-9s %s", each->name, each->summary);
    }
    struct command command = {
        .usage = usage,
        .summary = summary.data,
        .most_operands = argc,
        .stop_at_operand = true,
    };
    enum status status = client_parse(client, command, &argc, argv, error);
    text_release(&summary);
    free(usage);
    if (status != STATUS_OK) {
        return status;
    }
    if (argc < 2) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "name a command; see %s --help", program);
    }
    for (const struct subcommand *each = subcommands; each->name != NULL; each++) {
        if (strcmp(argv[1], each->name) == 0) {
            return each->run(client, argc - 1, argv + 1, error);
        }
    }
    return error_set(error, STATUS_INVALID_ARGUMENT, "there is no command '%s'; see %s --help",
                     argv[1], program);
}
