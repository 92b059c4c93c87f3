// Prompts whose tokens and replies are known for the published Kimi-Linear-48B-A3B-Instruct.
#pragma once

#include "daemon/ctl/client.h"

// Prints a line for each comparison. Fails if any differs.
enum status known_prompts_check(struct client *client, struct error *error);
