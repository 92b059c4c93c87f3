// Addresses as flags give them: HOST:PORT, [IPV6]:PORT or unix:PATH.
#pragma once

#include <netdb.h>

#include "common/status.h"

// The socket's path, or NULL if `address` is not unix:PATH.
const char *address_unix_path(const char *address);

// Refuses what has none of the three forms, without looking the host up.
enum status address_check(const char *address, struct error *error);

// For the two TCP forms. It may block on DNS. Release `*found` with freeaddrinfo().
enum status address_resolve(const char *address, struct addrinfo **found, struct error *error);

// The numeric HOST:PORT of one result, for free().
char *address_format(const struct addrinfo *found);
