#include "tests/net/peer.h"

#include <assert.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "common/log.h"

#define SOURCE_ARGUMENT "--be-source"

enum {
    BLOCK_BYTES = 4 << 20,
    REPEATED_PULLS = 1000,
};

enum request {
    REQUEST_OFFER,
    REQUEST_PULL,
};

static void require(enum status status, const struct error *error) {
    if (status != STATUS_OK) {
        fprintf(stderr, "%s\n", error->message);
        abort();
    }
}

static void make_contents(uint8_t *out, uint64_t seed, struct net_range range) {
    uint64_t first = range.offset / sizeof(uint64_t);
    uint64_t count = range.bytes / sizeof(uint64_t) + 2;
    uint64_t *words = alloc_array(count, sizeof(*words));
    for (uint64_t i = 0; i < count; i++) {
        uint64_t word = (first + i + (seed << 56) + ((uint64_t)range.pool << 48)) *
                        UINT64_C(0x9e3779b97f4a7c15);
        words[i] = word ^ (word >> 29);
    }
    memcpy(out, (uint8_t *)words + range.offset % sizeof(uint64_t), range.bytes);
    free(words);
}

static void copy_now(const struct peer *peer, void *to, const void *from, size_t bytes) {
    struct error error;
    peer->device->copy(peer->queue, to, from, bytes);
    require(peer->device->wait(peer->queue, &error), &error);
}

static void count_renewal(void *peer) {
    ((struct peer *)peer)->renewals++;
}

void peer_open(struct peer *peer, const struct peer_config *config, uint64_t seed) {
    struct error error;
    log_configure(seed == SOURCE_SEED ? "source" : "receiver", LOG_WARNING, LOG_TEXT);
    require(device_open(config->device, 0, &peer->device, &error), &error);
    require(peer->device->queue_open(peer->device, NULL, &peer->queue, &error), &error);
    peer->config = (struct net_config){
        .device = peer->device,
        .transport = config->transport,
        .interface = config->transport == NET_TCP ? "lo" : NULL,
        .always_stage = config->always_stage,
        .stall_ns = config->stall_ns,
        .on_renewed = count_renewal,
        .context = peer,
        .pool_count = PEER_POOLS,
    };
    peer->renewals = 0;
    uint8_t *block = alloc_array(BLOCK_BYTES, 1);
    for (int32_t pool = 0; pool < PEER_POOLS; pool++) {
        uint64_t bytes = config->pool_bytes[pool];
        uint8_t *base = bytes > 0 ? peer->device->alloc(peer->device, bytes) : NULL;
        assert(base != NULL || bytes == 0);
        peer->config.pools[pool] = (struct net_pool){base, bytes};
        uint64_t filled = config->filled_bytes > 0 ? MIN(config->filled_bytes, bytes) : bytes;
        for (uint64_t at = bytes - filled; at < bytes; at += BLOCK_BYTES) {
            struct net_range range = {pool, at, MIN(bytes - at, (uint64_t)BLOCK_BYTES)};
            make_contents(block, seed, range);
            copy_now(peer, base + at, block, range.bytes);
        }
    }
    free(block);
    require(net_open(&peer->config, &peer->net, &error), &error);
}

void peer_close(struct peer *peer) {
    if (peer->net != NULL) {
        net_close(peer->net);
    }
    for (int32_t pool = 0; pool < PEER_POOLS; pool++) {
        if (peer->config.pools[pool].base != NULL) {
            peer->device->free(peer->device, peer->config.pools[pool].base);
        }
    }
    peer->device->queue_close(peer->queue);
    peer->device->close(peer->device);
}

bool peer_holds(const struct peer *peer, struct net_range range, uint64_t seed,
                struct net_range origin) {
    uint8_t *actual = alloc_array(MIN(range.bytes, (uint64_t)BLOCK_BYTES), 1);
    uint8_t *expected = alloc_array(MIN(range.bytes, (uint64_t)BLOCK_BYTES), 1);
    const uint8_t *start = (uint8_t *)peer->config.pools[range.pool].base + range.offset;
    bool equal = true;
    for (uint64_t at = 0; equal && at < range.bytes; at += BLOCK_BYTES) {
        uint64_t bytes = MIN(range.bytes - at, (uint64_t)BLOCK_BYTES);
        copy_now(peer, actual, start + at, bytes);
        make_contents(expected, seed, (struct net_range){origin.pool, origin.offset + at, bytes});
        equal = memcmp(actual, expected, bytes) == 0;
    }
    free(expected);
    free(actual);
    return equal;
}

static void send_message(int socket, const void *data, size_t bytes) {
    bool sent = send(socket, &bytes, sizeof(bytes), MSG_NOSIGNAL) == sizeof(bytes) &&
                (bytes == 0 || send(socket, data, bytes, MSG_NOSIGNAL) == (ssize_t)bytes);
    assert(sent);
}

// NULL when the other end has closed.
static void *receive_message(int socket, size_t *bytes) {
    if (recv(socket, bytes, sizeof(*bytes), MSG_WAITALL) != sizeof(*bytes)) {
        return NULL;
    }
    void *data = alloc_array(*bytes, 1);
    bool received = *bytes == 0 || recv(socket, data, *bytes, MSG_WAITALL) == (ssize_t)*bytes;
    assert(received);
    return data;
}

static void serve_offer(const struct peer *peer) {
    size_t bytes;
    struct net_range *ranges = receive_message(STDIN_FILENO, &bytes);
    uint8_t *offer = net_offer(peer->net, ranges, bytes / sizeof(*ranges), &bytes);
    send_message(STDIN_FILENO, offer, bytes);
    free(offer);
    free(ranges);
}

// Answers once the first pull has ended. If it landed, the link is up and the rest are in flight.
static void serve_pull(const struct peer *peer) {
    static struct outcome outcomes[REPEATED_PULLS];
    size_t bytes;
    struct net_piece *piece = receive_message(STDIN_FILENO, &bytes);
    uint8_t *offer = receive_message(STDIN_FILENO, &bytes);
    outcome_start(&outcomes[0], peer, 0, offer, bytes, piece, 1);
    enum status status = outcome_wait(&outcomes[0]);
    for (uint64_t i = 1; i < REPEATED_PULLS && status == STATUS_OK; i++) {
        outcome_start(&outcomes[i], peer, i, offer, bytes, piece, 1);
    }
    send_message(STDIN_FILENO, &status, sizeof(status));
    free(offer);
    free(piece);
}

void source_main(int argc, char **argv) {
    if (argc != 2 || strcmp(argv[1], SOURCE_ARGUMENT) != 0) {
        return;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    size_t bytes = 0;
    struct peer_config *config = receive_message(STDIN_FILENO, &bytes);
    assert(config != NULL);
    struct peer peer;
    peer_open(&peer, config, SOURCE_SEED);
    free(config);

    enum request *request;
    while ((request = receive_message(STDIN_FILENO, &bytes)) != NULL) {
        (*request == REQUEST_OFFER ? serve_offer : serve_pull)(&peer);
        free(request);
    }
    peer_close(&peer);
    exit(EXIT_SUCCESS);
}

struct source source_start(const struct peer_config *config) {
    int sockets[2];
    int failure = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets);
    assert(failure == 0);
    struct source source = {.socket = sockets[0]};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, sockets[1], STDIN_FILENO);
    char *arguments[] = {"source", SOURCE_ARGUMENT, NULL};
    failure = posix_spawn(&source.pid, "/proc/self/exe", &actions, NULL, arguments, environ);
    assert(failure == 0);
    posix_spawn_file_actions_destroy(&actions);
    close(sockets[1]);
    send_message(source.socket, config, sizeof(*config));
    return source;
}

uint8_t *source_offer(const struct source *source, const struct net_range *ranges,
                      size_t range_count, size_t *offer_bytes) {
    send_message(source->socket, &(enum request){REQUEST_OFFER}, sizeof(enum request));
    send_message(source->socket, ranges, range_count * sizeof(*ranges));
    uint8_t *offer = receive_message(source->socket, offer_bytes);
    assert(offer != NULL);
    return offer;
}

enum status source_start_pulling(const struct source *source, const uint8_t *offer,
                                 size_t offer_bytes, struct net_range range) {
    send_message(source->socket, &(enum request){REQUEST_PULL}, sizeof(enum request));
    send_message(source->socket, &(struct net_piece){0, range}, sizeof(struct net_piece));
    send_message(source->socket, offer, offer_bytes);
    size_t bytes;
    enum status *answer = receive_message(source->socket, &bytes);
    assert(answer != NULL);
    enum status status = *answer;
    free(answer);
    return status;
}

void source_freeze(const struct source *source) {
    kill(source->pid, SIGSTOP);
    waitpid(source->pid, NULL, WUNTRACED);
}

void source_kill(struct source *source) {
    kill(source->pid, SIGKILL);
    source_stop(source);
}

bool source_stop(struct source *source) {
    int status = 0;
    if (source->pid != 0) {
        close(source->socket);
        waitpid(source->pid, &status, 0);
        source->pid = 0;
    }
    return status == 0;
}

static void on_done(void *context, uint64_t pull_id, const struct net_result *result) {
    (void)pull_id;
    struct outcome *outcome = context;
    outcome->result = *result;
    outcome->completions++;
    sem_post(&outcome->ended);
}

void outcome_start(struct outcome *outcome, const struct peer *peer, uint64_t pull_id,
                   const uint8_t *offer, size_t offer_bytes, const struct net_piece *pieces,
                   size_t piece_count) {
    sem_init(&outcome->ended, 0, 0);
    outcome->completions = 0;
    net_pull(peer->net, pull_id, offer, offer_bytes, pieces, piece_count, on_done, outcome);
}

enum status outcome_wait(struct outcome *outcome) {
    while (sem_wait(&outcome->ended) != 0) {
    }
    return outcome->result.error.status;
}
