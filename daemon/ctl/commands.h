// deltactl's commands. Each parses the arguments after its name, and then opens the client.
#pragma once

#include "daemon/ctl/client.h"

typedef enum status command_fn(struct client *client, int argc, char **argv, struct error *error);

command_fn command_generate;
command_fn command_chat;
command_fn command_workers;
command_fn command_drain;
command_fn command_bench;
