// Rank 0 of a pipeline passes its scheduler's actions on, and the other stages carry them out.
#include <stdlib.h>

#include "common/alloc.h"
#include "worker/shell/errand.h"
#include "worker/shell/shell.h"

#define KIND(NAME) DELTAD__PIPELINE__ERRAND__KIND_##NAME

typedef Deltad__Pipeline__Errand errand_message;

static errand_message errand_of(Deltad__Pipeline__Errand__KindCase kind, uint64_t job) {
    errand_message errand = DELTAD__PIPELINE__ERRAND__INIT;
    errand.kind_case = kind;
    errand.job = job;
    return errand;
}

static void send_errand(const struct shell *shell, int32_t to, const errand_message *errand) {
    if (shell->stopping || shell->engine.stage_count == 1) {
        return;
    }
    uint8_t *data = alloc_resize(NULL, protobuf_c_message_get_packed_size(&errand->base), 1);
    group_send(shell->group, to, data, protobuf_c_message_pack(&errand->base, data));
    free(data);
}

void pipeline_launch(struct shell *shell, struct plan *plan) {
    errand_message errand = errand_of(KIND(STEP), 0);
    errand.step = errand_write_step(plan);
    send_errand(shell, GROUP_OTHERS, &errand);
    errand_free_step(errand.step);
    steps_run_stage(shell, plan);
}

int32_t pipeline_share(struct shell *shell, const struct action *action,
                       const Deltad__Worker__Manifest *manifest) {
    if (shell->engine.follows) {
        return 0;
    }
    Deltad__Pipeline__Place place = errand_write_place(&action->place);
    Deltad__Pipeline__Place from = errand_write_place(&action->from);
    Deltad__Pipeline__Copy copy = DELTAD__PIPELINE__COPY__INIT;
    Deltad__Pipeline__Get get = DELTAD__PIPELINE__GET__INIT;
    errand_message errand = errand_of(KIND(DIGEST), action->job);
    errand.digest = &place;
    if (action->kind == ACTION_COPY) {
        copy.from = &from;
        copy.to = &place;
        errand.kind_case = KIND(COPY);
        errand.copy = &copy;
    } else if (action->kind == ACTION_GET) {
        get.manifest = (Deltad__Worker__Manifest *)manifest;
        get.to = &place;
        errand.kind_case = KIND(GET);
        errand.get = &get;
    }
    send_errand(shell, GROUP_OTHERS, &errand);
    return shell->engine.stage_count - 1;
}

void pipeline_cancel(struct shell *shell, uint64_t job) {
    errand_message errand = errand_of(KIND(CANCEL), job);
    send_errand(shell, GROUP_OTHERS, &errand);
}

void pipeline_meet(struct shell *shell, const Deltad__Worker__Manifest *manifest) {
    errand_message errand = errand_of(KIND(MEET), 0);
    errand.meet = (Deltad__Worker__Manifest *)manifest;
    if (!shell->engine.follows) {
        send_errand(shell, GROUP_OTHERS, &errand);
    }
}

void pipeline_answer(struct shell *shell, uint64_t job, const struct outcome *outcome) {
    Deltad__Pipeline__Outcome answer = DELTAD__PIPELINE__OUTCOME__INIT;
    answer.status = outcome->error.status;
    answer.message = outcome->error.status == STATUS_OK ? "" : (char *)outcome->error.message;
    answer.digest = outcome->digest;
    answer.bytes = outcome->bytes;
    answer.transport = (char *)outcome->transport;
    errand_message errand = errand_of(KIND(OUTCOME), job);
    errand.outcome = &answer;
    send_errand(shell, 0, &errand);
}

void pipeline_offer(struct shell *shell, ProtobufCBinaryData blank) {
    errand_message errand = errand_of(KIND(OFFER), 0);
    errand.offer = blank;
    send_errand(shell, 0, &errand);
}

void pipeline_tell(void *context, const struct note *note) {
    errand_message errand = errand_of(KIND(DRAIN), 0);
    errand.drain = note->kind;
    send_errand(context, GROUP_OTHERS, &errand);
}

static bool hear_outcome(struct shell *shell, int32_t from, const errand_message *errand) {
    const Deltad__Pipeline__Outcome *answer = errand->outcome;
    struct outcome outcome = {.digest = answer->digest,
                              .bytes = answer->bytes,
                              .transport = net_transport_name(answer->transport)};
    if (answer->status != STATUS_OK) {
        error_set(&outcome.error, MIN(answer->status, STATUS_UNAUTHENTICATED), "rank %d: %s", from,
                  answer->message);
    }
    return tasks_finish_part(shell, errand->job, &outcome);
}

static bool start_task(struct shell *shell, const errand_message *errand) {
    const struct engine *engine = &shell->engine;
    struct action action = {.job = errand->job};
    const Deltad__Worker__Manifest *manifest = NULL;
    bool valid = false;
    if (errand->kind_case == KIND(DIGEST)) {
        action.kind = ACTION_DIGEST;
        valid = errand_read_place(engine, errand->digest, &action.place) &&
                action.place.tier == TIER_DEVICE;
    } else if (errand->kind_case == KIND(COPY)) {
        action.kind = ACTION_COPY;
        valid = errand_read_place(engine, errand->copy->to, &action.place) &&
                errand_read_place(engine, errand->copy->from, &action.from) &&
                action.place.tokens == action.from.tokens &&
                action.place.first_page == action.from.first_page &&
                (action.place.slot == NO_SLOT) == (action.from.slot == NO_SLOT);
    } else if (errand->kind_case == KIND(GET)) {
        action.kind = ACTION_GET;
        manifest = errand->get->manifest;
        valid = errand_read_place(engine, errand->get->to, &action.place) &&
                action.place.tier == TIER_DEVICE && holdings_are_whole(shell, manifest);
    }
    if (!valid || id_map_get(&shell->tasks, action.job) != NULL) {
        return false;
    }
    tasks_start(shell, &action, manifest);
    return true;
}

static bool obey(struct shell *shell, const errand_message *errand) {
    if (errand->kind_case == KIND(STEP)) {
        struct plan *plan = errand_read_step(&shell->engine, errand->step);
        if (plan != NULL) {
            steps_run_stage(shell, plan);
        }
        return plan != NULL;
    }
    if (errand->kind_case == KIND(CANCEL)) {
        net_cancel(shell->net, errand->job);
        return true;
    }
    if (errand->kind_case == KIND(MEET) && holdings_are_whole(shell, errand->meet)) {
        holdings_prepare(shell, errand->meet);
        return true;
    }
    return start_task(shell, errand);
}

bool pipeline_hear(struct shell *shell, int32_t from, const void *data, size_t bytes) {
    errand_message *errand = deltad__pipeline__errand__unpack(NULL, bytes, data);
    if (errand == NULL) {
        return false;
    }
    bool valid = false;
    if (errand->kind_case == KIND(DRAIN)) {
        valid = errand->drain != NOTE_STEP &&
                lockstep_hear(shell->lockstep, from, &(struct note){.kind = errand->drain});
    } else if (shell->engine.follows) {
        valid = from == 0 && obey(shell, errand);
    } else if (errand->kind_case == KIND(OFFER)) {
        holdings_replace(shell, from, errand->offer);
        valid = true;
    } else {
        valid = errand->kind_case == KIND(OUTCOME) && hear_outcome(shell, from, errand);
    }
    deltad__pipeline__errand__free_unpacked(errand, NULL);
    return valid;
}
