#include <errno.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/address.h"
#include "proto/rpc_internal.h"

static bool is_loopback(const struct addrinfo *found) {
    if (found->ai_family == AF_INET) {
        const struct sockaddr_in *v4 = (const struct sockaddr_in *)found->ai_addr;
        return ntohl(v4->sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    }
    return found->ai_family == AF_INET6 &&
           IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)found->ai_addr)->sin6_addr);
}

bool rpc_address_is_private(const char *address) {
    if (address_unix_path(address) != NULL) {
        return true;
    }
    struct addrinfo *found;
    struct error error;
    if (address_resolve(address, &found, &error) != STATUS_OK) {
        return false;
    }
    bool private = true;
    for (const struct addrinfo *each = found; each != NULL; each = each->ai_next) {
        private = private && is_loopback(each);
    }
    freeaddrinfo(found);
    return private;
}

// These return an errno, or 0.
static int try_unix(const char *path) {
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    snprintf(name.sun_path, sizeof name.sun_path, "%s", path);
    int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (probe < 0) {
        return errno;
    }
    struct stat file;
    int cause = 0;
    if (stat(path, &file) == 0 && S_ISSOCK(file.st_mode)) {
        bool stale =
            connect(probe, (struct sockaddr *)&name, sizeof name) != 0 && errno == ECONNREFUSED;
        cause = stale ? 0 : EADDRINUSE;
    } else if (bind(probe, (struct sockaddr *)&name, sizeof name) == 0) {
        unlink(path);
    } else {
        cause = errno;
    }
    close(probe);
    return cause;
}

static int try_tcp(const struct addrinfo *found) {
    int probe = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (probe < 0) {
        return errno;
    }
    setsockopt(probe, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    int cause = bind(probe, found->ai_addr, found->ai_addrlen) == 0 ? 0 : errno;
    close(probe);
    return cause;
}

// A name may stand for an address that this host lacks, as localhost does without IPv6.
static int try_each(const struct addrinfo *found) {
    int cause = EADDRNOTAVAIL;
    for (; found != NULL; found = found->ai_next) {
        int result = try_tcp(found);
        if (result == EADDRINUSE) {
            return result;
        }
        cause = cause != 0 ? result : 0;
    }
    return cause;
}

enum status rpc_address_check_free(const char *address, struct error *error) {
    if (address_check(address, error) != STATUS_OK) {
        return error->status;
    }
    const char *path = address_unix_path(address);
    int cause;
    if (path != NULL) {
        cause = try_unix(path);
    } else {
        struct addrinfo *found;
        if (address_resolve(address, &found, error) != STATUS_OK) {
            return error->status;
        }
        cause = try_each(found);
        freeaddrinfo(found);
    }
    if (cause != 0) {
        return error_set(error, STATUS_UNAVAILABLE, "cannot listen on %s: %s%s", address,
                         strerror(cause),
                         cause == EADDRINUSE ? "; stop what uses it, or choose another" : "");
    }
    return STATUS_OK;
}
