// Manifests: which process holds which layers of some state, and the gets that follow from that.
// The source's layers and the receiver's may be cut in any two ways.
#include <stdlib.h>

#include "common/alloc.h"
#include "worker/shell/shell.h"

struct arrival {
    struct shell *shell;
    uint64_t job;
    struct outcome outcome;
};

void holdings_replace(struct shell *shell, int32_t rank, ProtobufCBinaryData blank) {
    ProtobufCBinaryData *kept = &shell->blank_offers[relay_stage(rank, shell->engine.stage_count)];
    free(kept->data);
    *kept = (ProtobufCBinaryData){blank.len, alloc_copy(blank.data, blank.len, 1)};
}

static void gather_offers(struct shell *shell, ProtobufCBinaryData own) {
    int32_t stages = shell->engine.stage_count;
    size_t sizes[LIMIT_GROUP_RANKS];
    group_gather(shell->group, &own.len, sizeof own.len, sizes);
    size_t most = 0;
    for (int32_t rank = 0; rank < stages; rank++) {
        most = MAX(most, MIN(sizes[rank], (size_t)LIMIT_MESSAGE_BYTES));
    }
    uint8_t *padded = memcpy(alloc_array(most, 1), own.data, own.len);
    uint8_t *all = alloc_array(stages, most);
    group_gather(shell->group, padded, most, all);
    for (int32_t rank = 0; rank < stages; rank++) {
        holdings_replace(shell, rank,
                         (ProtobufCBinaryData){MIN(sizes[rank], most), all + rank * most});
    }
    free(all);
    free(padded);
}

void holdings_open(struct shell *shell) {
    ProtobufCBinaryData own = {0};
    own.data = net_offer(shell->net, NULL, 0, &own.len);
    if (shell->engine.stage_count == 1) {
        holdings_replace(shell, 0, own);
    } else {
        gather_offers(shell, own);
    }
    free(own.data);
}

static void publish_offer(void *argument) {
    struct shell *shell = argument;
    if (shell->stopping) {
        return;
    }
    ProtobufCBinaryData own = {0};
    own.data = net_offer(shell->net, NULL, 0, &own.len);
    if (shell->engine.follows) {
        pipeline_offer(shell, own);
    } else {
        holdings_replace(shell, 0, own);
    }
    free(own.data);
}

void holdings_renew(void *shell) {
    mailbox_post(((struct shell *)shell)->mailbox, publish_offer, shell);
}

void holdings_close(struct shell *shell) {
    for (int32_t stage = 0; stage < shell->engine.stage_count; stage++) {
        free(shell->blank_offers[stage].data);
    }
}

static Deltad__Worker__Holding describe(const struct shell *shell, size_t stage,
                                        const struct place *place) {
    struct layer_run layers = shell->engine.stages[stage];
    size_t count = 0;
    struct portion *portions = engine_portions(&shell->engine, place, layers, layers, &count);
    struct net_range *ranges = alloc_array(count, sizeof *ranges);
    for (size_t i = 0; i < count; i++) {
        ranges[i] = (struct net_range){0, portions[i].range.offset, portions[i].range.bytes};
    }
    ProtobufCBinaryData blank = shell->blank_offers[stage];
    Deltad__Worker__Holding holding = DELTAD__WORKER__HOLDING__INIT;
    holding.layers = layers.count;
    holding.offer.data = net_offer_for(blank.data, blank.len, ranges, count, &holding.offer.len);
    free(ranges);
    free(portions);
    return holding;
}

void holdings_offer(const struct shell *shell, struct rpc_call *call, const struct place *place) {
    Deltad__Worker__Holding holdings[LIMIT_GROUP_RANKS] = {0};
    Deltad__Worker__Holding *list[LIMIT_GROUP_RANKS];
    Deltad__Worker__Manifest manifest = DELTAD__WORKER__MANIFEST__INIT;
    manifest.holdings = list;
    manifest.n_holdings = shell->engine.stage_count;
    for (size_t stage = 0; stage < manifest.n_holdings; stage++) {
        holdings[stage] = describe(shell, stage, place);
        list[stage] = &holdings[stage];
    }
    Deltad__Worker__LendReply reply = DELTAD__WORKER__LEND_REPLY__INIT;
    reply.kind_case = DELTAD__WORKER__LEND_REPLY__KIND_MANIFEST;
    reply.manifest = &manifest;
    rpc_call_send(call, &reply.base);
    for (size_t i = 0; i < manifest.n_holdings; i++) {
        free(holdings[i].offer.data);
    }
}

bool holdings_are_whole(const struct shell *shell, const Deltad__Worker__Manifest *manifest) {
    if (manifest == NULL || manifest->n_holdings > LIMIT_GROUP_RANKS) {
        return false;
    }
    int64_t layers = 0;
    for (size_t i = 0; i < manifest->n_holdings; i++) {
        if (manifest->holdings[i]->layers < 1) {
            return false;
        }
        layers += manifest->holdings[i]->layers;
    }
    return layers == shell->engine.config.layer_count;
}

void holdings_prepare(struct shell *shell, const Deltad__Worker__Manifest *manifest) {
    struct layer_run own = model_config_held_layers(&shell->engine.config);
    struct layer_run theirs = {0};
    for (size_t i = 0; i < manifest->n_holdings; i++) {
        const Deltad__Worker__Holding *holding = manifest->holdings[i];
        theirs = (struct layer_run){theirs.first + theirs.count, holding->layers};
        if (layer_run_overlap(own, theirs).count > 0) {
            net_prepare(shell->net, holding->offer.data, holding->offer.len);
        }
    }
}

static void deliver(void *argument) {
    struct arrival *arrival = argument;
    tasks_finish_part(arrival->shell, arrival->job, &arrival->outcome);
    free(arrival);
}

static void on_got(void *context, uint64_t job, const struct net_result *result) {
    struct shell *shell = context;
    struct arrival arrival = {
        shell,
        job,
        {.error = result->error, .bytes = result->bytes, .transport = result->transport}};
    mailbox_post(shell->mailbox, deliver, alloc_copy(&arrival, 1, sizeof arrival));
}

int32_t holdings_get(struct shell *shell, const struct action *action,
                     const Deltad__Worker__Manifest *manifest) {
    struct layer_run own = model_config_held_layers(&shell->engine.config);
    struct layer_run theirs = {0};
    int32_t pulls = 0;
    for (size_t i = 0; i < manifest->n_holdings; i++) {
        const Deltad__Worker__Holding *holding = manifest->holdings[i];
        theirs = (struct layer_run){theirs.first + theirs.count, holding->layers};
        if (layer_run_overlap(own, theirs).count == 0) {
            continue;
        }
        size_t count = 0;
        struct portion *portions =
            engine_portions(&shell->engine, &action->place, own, theirs, &count);
        struct net_piece *pieces = alloc_array(count, sizeof *pieces);
        for (size_t j = 0; j < count; j++) {
            struct byte_range to = portions[j].range;
            pieces[j] = (struct net_piece){portions[j].message_offset, {0, to.offset, to.bytes}};
        }
        net_pull(shell->net, action->job, holding->offer.data, holding->offer.len, pieces, count,
                 on_got, shell);
        free(pieces);
        free(portions);
        pulls++;
    }
    return pulls;
}
