#include <stdlib.h>

#include "common/alloc.h"
#include "common/arith.h"
#include "daemon/wire/wire.h"

// The parts of one command, which point to each other.
struct parts {
    Deltad__Worker__Command command;
    Deltad__Worker__Source source;
    Deltad__Worker__Run run;
    Deltad__Worker__Sampling sampling;
    Deltad__Worker__Sequence sequences[LIMIT_CHOICES];
    Deltad__Worker__Sequence *sequence_list[LIMIT_CHOICES];
    Deltad__Worker__ContextName name;
    Deltad__Worker__Resume resume;
    Deltad__Worker__Prefetch prefetch;
    Deltad__Worker__ContextCommand context;
    Deltad__Worker__Drain drain;
    Deltad__Worker__Tombstones tombstones;
};

Deltad__Worker__ContextName wire_context_name(const struct context_name *name) {
    Deltad__Worker__ContextName message = DELTAD__WORKER__CONTEXT_NAME__INIT;
    message.owner = (ProtobufCBinaryData){OWNER_BYTES, (uint8_t *)name->owner};
    message.name = (char *)name->text;
    return message;
}

static Deltad__Worker__Source *write_source(struct parts *parts, struct order_source source) {
    if (source.tokens == 0) {
        return NULL;
    }
    deltad__worker__source__init(&parts->source);
    parts->source.address = (char *)source.address;
    parts->source.tokens = source.tokens;
    return &parts->source;
}

static void write_sampling(Deltad__Worker__Sampling *message, const struct job_sampling *sampling) {
    deltad__worker__sampling__init(message);
    message->temperature = sampling->temperature;
    message->top_p = sampling->top_p;
    message->min_p = sampling->min_p;
    message->top_k = sampling->top_k;
    message->repetition_penalty = sampling->repetition_penalty;
    message->presence_penalty = sampling->presence_penalty;
    message->frequency_penalty = sampling->frequency_penalty;
    message->n_bias_tokens = sampling->bias_count;
    message->bias_tokens = (int32_t *)sampling->bias_ids;
    message->n_bias_values = sampling->bias_count;
    message->bias_values = (float *)sampling->bias_values;
    message->max_tokens = sampling->max_tokens;
    message->min_tokens = sampling->min_tokens;
    message->n_stop_tokens = sampling->stop_count;
    message->stop_tokens = (int32_t *)sampling->stop_ids;
    message->top_logprobs = sampling->top_logprobs;
    message->prompt_top_logprobs = sampling->prompt_top_logprobs;
}

static Deltad__Worker__Run *write_run(struct parts *parts, const struct order *order) {
    const struct job_spec *spec = order->spec;
    write_sampling(&parts->sampling, &spec->sampling);
    if (order->draws_nothing) {
        parts->sampling.max_tokens = 0;
        parts->sampling.min_tokens = 0;
    }
    for (int32_t i = 0; i < order->sequence_count; i++) {
        Deltad__Worker__Sequence *sequence = &parts->sequences[i];
        deltad__worker__sequence__init(sequence);
        sequence->id = order->sequences[i].id;
        sequence->seed = order->sequences[i].seed;
        sequence->n_output = order->sequences[i].output_tokens;
        sequence->output = (int32_t *)order->sequences[i].output;
        parts->sequence_list[i] = sequence;
    }
    Deltad__Worker__Run *run = &parts->run;
    deltad__worker__run__init(run);
    run->request_id = (char *)spec->request_id;
    run->n_prompt = spec->prompt_tokens;
    run->prompt = (int32_t *)spec->prompt;
    run->n_sequences = order->sequence_count;
    run->sequences = parts->sequence_list;
    run->sampling = &parts->sampling;
    run->salt = (ProtobufCBinaryData){PREFIX_KEY_BYTES, (uint8_t *)spec->salt.bytes};
    run->source = write_source(parts, order->source);
    run->await_resume = order->await_resume;
    run->hold = order->hold;
    run->score_prompt = order->score_prompt;
    run->begun = order->begun;
    if (order->keeps) {
        parts->name = wire_context_name(&spec->keep);
        run->keep = &parts->name;
        run->keep_ms = CEIL_DIV(spec->keep_ns, NS_PER_MS);
        run->keep_stamp = spec->keep_stamp;
    }
    return run;
}

static Deltad__Worker__Resume *write_resume(struct parts *parts, const struct order *order) {
    deltad__worker__resume__init(&parts->resume);
    parts->resume.id = order->sequences->id;
    parts->resume.n_output = order->sequences->output_tokens;
    parts->resume.output = (int32_t *)order->sequences->output;
    parts->resume.source = write_source(parts, order->source);
    return &parts->resume;
}

static Deltad__Worker__Prefetch *write_prefetch(struct parts *parts, const struct order *order) {
    deltad__worker__prefetch__init(&parts->prefetch);
    parts->prefetch.id = order->sequences->id;
    parts->prefetch.source = write_source(parts, order->source);
    return &parts->prefetch;
}

static Deltad__Worker__ContextCommand *write_drop(struct parts *parts, const struct order *order) {
    parts->name = wire_context_name(order->context);
    deltad__worker__context_command__init(&parts->context);
    parts->context.verb = DELTAD__WORKER__CONTEXT_COMMAND__VERB__DROP;
    parts->context.context = &parts->name;
    return &parts->context;
}

static Deltad__Worker__Tombstones *write_bury(struct parts *parts, const struct order *order) {
    deltad__worker__tombstones__init(&parts->tombstones);
    parts->tombstones.n_keys = order->tombstones.count;
    parts->tombstones.keys = order->tombstones.keys;
    parts->tombstones.n_stamps = order->tombstones.count;
    parts->tombstones.stamps = order->tombstones.stamps;
    return &parts->tombstones;
}

void wire_order(const struct order *order,
                void (*send)(void *context, Deltad__Worker__Command *command), void *context) {
    struct parts parts;
    Deltad__Worker__Command *command = &parts.command;
    deltad__worker__command__init(command);
    switch (order->kind) {
    case ORDER_RUN:
        command->kind_case = DELTAD__WORKER__COMMAND__KIND_RUN;
        command->run = write_run(&parts, order);
        break;
    case ORDER_RESUME:
        command->kind_case = DELTAD__WORKER__COMMAND__KIND_RESUME;
        command->resume = write_resume(&parts, order);
        break;
    case ORDER_PREFETCH:
        command->kind_case = DELTAD__WORKER__COMMAND__KIND_PREFETCH;
        command->prefetch = write_prefetch(&parts, order);
        break;
    case ORDER_CANCEL:
        command->kind_case = DELTAD__WORKER__COMMAND__KIND_CANCEL;
        command->cancel = order->sequences->id;
        break;
    case ORDER_SUSPEND:
        command->kind_case = DELTAD__WORKER__COMMAND__KIND_SUSPEND;
        command->suspend = order->sequences->id;
        break;
    case ORDER_MEET:
        command->kind_case = DELTAD__WORKER__COMMAND__KIND_MEET;
        command->meet = (char *)order->source.address;
        break;
    case ORDER_DROP_CONTEXT:
        command->kind_case = DELTAD__WORKER__COMMAND__KIND_CONTEXT;
        command->context = write_drop(&parts, order);
        break;
    case ORDER_DRAIN_ALONE:
        deltad__worker__drain__init(&parts.drain);
        parts.drain.abandon_contexts = true;
        command->kind_case = DELTAD__WORKER__COMMAND__KIND_DRAIN;
        command->drain = &parts.drain;
        break;
    case ORDER_BURY:
        command->kind_case = DELTAD__WORKER__COMMAND__KIND_BURY;
        command->bury = write_bury(&parts, order);
        break;
    }
    send(context, command);
}
