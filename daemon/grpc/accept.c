// gRPC takes sockets from its caller only without TLS, so the one place to refuse a connection is
// accept4, which this file defines in the C library's stead.
#include "daemon/grpc/accept.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/arith.h"
#include "common/limits.h"
#include "common/log.h"

static int descriptor_limit;
static atomic_bool has_warned;

// The HTTP front accepts on the loop, and has a limit of its own. gRPC uses other threads.
static _Thread_local bool is_loop;

void accept_limit_connections(void) {
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    // The rest is left for probes, and for calls to workers.
    descriptor_limit = (int)MIN(files.rlim_cur / 4 * 3, LIMIT_GRPC_DESCRIPTORS);
    is_loop = true;
}

int accept4(int listener, struct sockaddr *peer, socklen_t *peer_bytes, int flags) {
    int (*next)(int, struct sockaddr *, socklen_t *, int) = dlsym(RTLD_NEXT, "accept4");
    int accepted = next(listener, peer, peer_bytes, flags);
    if (is_loop) {
        return accepted;
    }
    // Descriptors are given out lowest first, so the number is a count of those in use.
    if (accepted >= descriptor_limit) {
        close(accepted);
        if (!atomic_exchange(&has_warned, true)) {
            log_write(LOG_WARNING, "refusing gRPC connections at the limit of %d descriptors",
                      descriptor_limit);
        }
        errno = EINTR; // gRPC goes on to the next.
        return -1;
    }
    if (accepted < 0 && (errno == EMFILE || errno == ENFILE)) {
        errno = EAGAIN; // gRPC tries again when another arrives.
    }
    return accepted;
}
