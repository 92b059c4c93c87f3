// deltactl's commands. Each parses the arguments after its name, and then opens the client.
#pragma once

#include "daemon/ctl/client.h"

typedef enum status command_fn(struct client *client, int argc, char **argv, struct error *error);

command_fn command_generate;
command_fn command_chat;
command_fn command_workers;
command_fn command_drain;
command_fn command_bench;
command_fn command_plan;
command_fn command_doctor;
command_fn command_context;

struct subcommand {
    const char *name;
    command_fn *run;
    const char *summary;
};

// Runs the one that the first operand names. The list ends with a zeroed entry.
enum status commands_dispatch(const char *program, const struct subcommand *subcommands,
                              struct client *client, int argc, char **argv, struct error *error);
