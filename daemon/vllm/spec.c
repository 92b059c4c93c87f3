#include "daemon/vllm/spec.h"

#include <stdlib.h>

#include "common/alloc.h"
#include "daemon/text/binary.h"

// The name of a field that is set and that we do not implement, or NULL.
static const char *find_unsupported(const Vllm__Grpc__Engine__GenerateRequest *request,
                                    const Vllm__Grpc__Engine__SamplingParams *params) {
    if (request->mm_inputs.len > 0 || request->n_extra_mm_inputs > 0) {
        return "mm_inputs";
    }
    if (request->media_refs.len > 0) {
        return "media_refs";
    }
    if (request->kv_transfer_params.len > 0 || request->kv_transfer_params_json[0] != '\0') {
        return "kv_transfer_params";
    }
    if (params->has_truncate_prompt_tokens_case) {
        return "truncate_prompt_tokens";
    }
    const ProtobufCFieldDescriptor *constraint =
        protobuf_c_message_descriptor_get_field(params->base.descriptor, params->constraint_case);
    bool is_off =
        params->constraint_case == VLLM__GRPC__ENGINE__SAMPLING_PARAMS__CONSTRAINT_JSON_OBJECT &&
        !params->json_object;
    return constraint && !is_off ? constraint->name : NULL;
}

static void read_sampling(const Vllm__Grpc__Engine__SamplingParams *params,
                          struct request_spec *spec) {
    spec->choice_count = params->n > 0 ? params->n : spec->choice_count;
    spec->max_tokens = params->has_max_tokens_case ? params->max_tokens : spec->max_tokens;
    spec->min_tokens = params->min_tokens;
    spec->has_seed = params->has_seed_case && params->seed != -1;
    spec->seed = spec->has_seed ? params->seed : 0;
    spec->temperature = params->has_temperature_case ? params->temperature : spec->temperature;
    spec->top_p = params->top_p != 0 ? params->top_p : spec->top_p;
    spec->top_k = params->top_k;
    spec->min_p = params->min_p;
    if (params->repetition_penalty != 0) {
        spec->repetition_penalty = params->repetition_penalty;
    }
    spec->presence_penalty = params->presence_penalty;
    spec->frequency_penalty = params->frequency_penalty;
    spec->ignore_eos = params->ignore_eos;
    spec->keep_special = !params->skip_special_tokens;
    spec->skip_text = true;
    spec->top_logprobs = params->has_logprobs_case ? params->logprobs : 0;
    spec->score_prompt = params->has_prompt_logprobs_case;
    spec->prompt_top_logprobs = spec->score_prompt ? params->prompt_logprobs : 0;
}

static void read_lists(const Vllm__Grpc__Engine__SamplingParams *params, struct vllm_spec *read) {
    read->stops = alloc_array(params->n_stop, sizeof *read->stops);
    for (size_t i = 0; i < params->n_stop; i++) {
        read->stops[i] = span_of(params->stop[i]);
    }
    read->bias_ids = alloc_array(params->n_logit_bias, sizeof *read->bias_ids);
    read->bias_values = alloc_array(params->n_logit_bias, sizeof *read->bias_values);
    for (size_t i = 0; i < params->n_logit_bias; i++) {
        read->bias_ids[i] = params->logit_bias[i]->key;
        read->bias_values[i] = params->logit_bias[i]->value;
    }
    struct request_spec *spec = &read->spec;
    spec->stops = read->stops;
    spec->stop_count = params->n_stop;
    spec->stop_ids = (const int32_t *)params->stop_token_ids;
    spec->stop_id_count = params->n_stop_token_ids;
    spec->bias_ids = read->bias_ids;
    spec->bias_values = read->bias_values;
    spec->bias_count = params->n_logit_bias;
}

enum status vllm_spec_read(const Vllm__Grpc__Engine__GenerateRequest *request,
                           struct vllm_spec *read, struct error *error) {
    static const Vllm__Grpc__Engine__SamplingParams DEFAULTS =
        VLLM__GRPC__ENGINE__SAMPLING_PARAMS__INIT;
    const Vllm__Grpc__Engine__SamplingParams *params =
        request->sampling_params ? request->sampling_params : &DEFAULTS;
    *read = (struct vllm_spec){.spec = request_defaults(), .logprobs = params->has_logprobs_case};
    const char *unsupported = find_unsupported(request, params);
    if (unsupported) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "%s is not supported; leave it out",
                         unsupported);
    }
    struct request_spec *spec = &read->spec;
    if (request->input_case == VLLM__GRPC__ENGINE__GENERATE_REQUEST__INPUT_TOKENIZED) {
        spec->prompt = (struct prompt){.kind = PROMPT_TOKENS,
                                       .ids = (const int32_t *)request->tokenized->input_ids,
                                       .id_count = request->tokenized->n_input_ids};
    } else if (request->input_case == VLLM__GRPC__ENGINE__GENERATE_REQUEST__INPUT_TEXT) {
        spec->prompt = (struct prompt){.kind = PROMPT_TEXT, .text = span_of(request->text)};
    } else {
        return error_set(error, STATUS_INVALID_ARGUMENT, "give the prompt as tokenized or text");
    }
    if (params->n > LIMIT_CHOICES) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "n is past the limit of %d",
                         LIMIT_CHOICES);
    }
    spec->id = text_of(request->request_id);
    read_sampling(params, spec);
    read_lists(params, read);
    return answer_check_stops(spec->stops, spec->stop_count, error);
}

void vllm_spec_release(struct vllm_spec *read) {
    free(read->stops);
    free(read->bias_ids);
    free(read->bias_values);
}
