// Moves bytes between the memory pools of two workers, with one-sided gets. It knows nothing of
// what the bytes mean: the caller keeps the source's ranges unchanged during a pull, and checks
// afterwards that it did. Every function but net_close may be called from any thread.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/status.h"
#include "kernels/device.h"

enum {
    NET_MAX_POOLS = 8,
    NET_MAX_RANGES = 1 << 20, // In one offer, or in one pull.
    NET_MAX_FINDINGS = 72,
};

// In the order of --transport auto|rdma|tcp.
enum net_transport {
    NET_AUTO, // Shared memory and CUDA IPC within a host, RDMA between hosts. No TCP port.
    NET_RDMA, // RDMA alone, even within a host.
    NET_TCP,  // TCP alone. Whoever reaches the port can read and write this process's memory.
};

// Device memory within one allocation. It must outlive the net.
struct net_pool {
    void *base;
    uint64_t bytes;
};

struct net_config {
    struct device *device;
    enum net_transport transport;
    // For NET_TCP, the one network interface to bind, which is required. Otherwise an RDMA port
    // such as "mlx5_0:1", or NULL for the one nearest the device.
    const char *interface;
    bool always_stage; // Go through pinned host memory even where a direct get would work.
    bool tagged;       // UCX also carries tagged messages, for the exchanges of a group.
    int64_t stall_ns;  // A pull fails when its peer delivers nothing for this long. 0 means 10 s.
    // Optional. Runs on the net's thread when it has had to take a new address, after which pulls
    // from its earlier offers may fail.
    void (*on_renewed)(void *context);
    void *context;
    int32_t pool_count;
    struct net_pool pools[NET_MAX_POOLS];
};

struct net_range {
    int32_t pool;    // An index into net_config.pools.
    uint64_t offset; // In bytes, from the pool's base.
    uint64_t bytes;
};

// An offer's ranges, end to end, form one message. A piece says where a part of it is to land.
// Pieces need not cover the message, come in order, or be cut where the source's ranges are.
struct net_piece {
    uint64_t message_offset;
    struct net_range to;
};

struct net_result {
    struct error error;    // Its status is STATUS_OK when every byte has landed.
    const char *transport; // Static: "cuda_ipc", "shm", "rdma" or "tcp"; "none" with no link.
    bool staged;           // The bytes went through pinned host memory.
    uint64_t bytes;        // That landed.
    int64_t elapsed_ns;
};

// Runs on the net's own thread, and must not block. Nothing writes to the pieces after it starts.
typedef void net_done_fn(void *context, uint64_t pull_id, const struct net_result *result);

// Something that an operator should know about how this worker moves state.
struct net_finding {
    bool is_problem; // It costs speed or safety, and the text ends with the remedy.
    char text[ERROR_MESSAGE_BYTES];
};

struct net_report {
    int32_t count;
    struct net_finding findings[NET_MAX_FINDINGS];
};

struct net;

// Fails for want of the port or interface that `config` asks for, or of locked memory. It reads no
// pools, so it can come before the slow work that makes them.
enum status net_check(const struct net_config *config, struct error *error);

// Registers the pools and starts the progress thread, which sleeps when there is nothing to move.
enum status net_open(const struct net_config *config, struct net **net, struct error *error);

// Cancels the pulls that remain, and returns after their completions have run.
void net_close(struct net *net);

// What net_open found: UCX, the RDMA ports, the locked-memory limit, the paths to GPU memory.
const struct net_report *net_report(const struct net *net);

// Describes `ranges` of this worker's pools for a receiver, in a few KiB plus 24 bytes for each run
// of adjacent ranges. Release it with free(). It holds nothing, so there is nothing to withdraw.
// It carries the keys to the pools: give it only to a trusted peer.
uint8_t *net_offer(struct net *net, const struct net_range *ranges, size_t range_count,
                   size_t *offer_bytes);

// The same for another worker's pools, given any offer that it made. NULL if that is malformed.
uint8_t *net_offer_for(const uint8_t *offer, size_t bytes, const struct net_range *ranges,
                       size_t range_count, size_t *offer_bytes);

// Connects to the maker of an offer (one with no ranges will do) and maps its pools, in the
// background, so that the first pull is as quick as the rest. Optional, and cheap to repeat.
void net_prepare(struct net *net, const uint8_t *offer, size_t offer_bytes);

// Starts a pull, and copies its arguments. `done` runs exactly once, never inside this call,
// whatever happens: a malformed offer is INVALID_ARGUMENT, a dead or unreachable peer UNAVAILABLE,
// a frozen one DEADLINE_EXCEEDED. Device work on either side's ranges must have finished before the
// call; after a success the bytes are visible to every queue. `pull_id` is the caller's to choose.
void net_pull(struct net *net, uint64_t pull_id, const uint8_t *offer, size_t offer_bytes,
              const struct net_piece *pieces, size_t piece_count, net_done_fn *done, void *context);

// The static string that equals a result's transport, or NULL.
const char *net_transport_name(const char *text);

// Starts no further get for the pull, which ends as CANCELLED once those in flight have ended,
// unless it succeeds first. An unknown id is ignored.
void net_cancel(struct net *net, uint64_t pull_id);
