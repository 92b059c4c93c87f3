// What a simulated coordinator's files share.
#pragma once

#include "daemon/wire/wire.h"
#include "tests/sim/front.h"

struct front {
    struct world *world;
    struct actor actor;
    struct front_config config;
    struct front_counts counts;
    struct coordinator *core; // NULL once dead.
    struct contact *contacts; // By worker number.
    struct id_map clients;    // Those that are open, by job.
    uint64_t last_job;
    int64_t entered_ns;
};

// Around each use of the core. The second carries out its actions.
void front_enter(struct front *front);
void front_leave(struct front *front);

void client_hear(struct client *client, const struct action *action);
