#pragma once

#include "daemon/ctl/client.h"
#include "proto/deltad/v1/admin.pb-c.h"

// Release the list with client_release.
enum status workers_list(struct client *client, Deltad__V1__ListWorkersResponse **list,
                         struct error *error);
