"""vLLM's engine protocol, with the unmodified stubs that gateways use."""

import grpc
import pytest
from client import PATIENCE_S, load_descriptors
from scripted import LENGTH, ScriptedWorker
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto import vllm_engine_pb2_grpc

PROMPT = [9, 8, 7, 6, 5]


def engine(server):
    return vllm_engine_pb2_grpc.VllmEngineStub(server.channel)


def generate(server, *, stream=False, metadata=(), request=None, **sampling):
    fields = {"tokenized": {"input_ids": PROMPT}} if request is None else request
    message = pb.GenerateRequest(**fields, sampling_params=sampling, stream=stream)
    return engine(server).Generate(message, timeout=PATIENCE_S, metadata=metadata)


def test_every_field_of_ours_has_their_number_and_type(build):
    ours = load_descriptors(build).FindFileByName("vllm/engine.proto")
    for name, message in ours.message_types_by_name.items():
        for field in message.fields:
            theirs = pb.DESCRIPTOR.message_types_by_name[name].fields_by_name[field.name]
            opaque = (field.type, theirs.type) == (field.TYPE_BYTES, field.TYPE_MESSAGE)
            assert (field.number, field.is_repeated) == (theirs.number, theirs.is_repeated)
            assert field.type == theirs.type or opaque


def test_answers_equal_our_own_protocols(cluster):
    options = {"max_tokens": 6, "seed": 4, "n": 2, "top_k": 50, "ignore_eos": True}
    options |= {"logprobs": 2, "prompt_logprobs": 1, "logit_bias": {3: 2.5}}
    expected = cluster.generate(token_ids=PROMPT, **options)
    whole = [reply.complete for reply in generate(cluster, **options)]
    streamed = list(generate(cluster, stream=True, **options))
    assert [complete.index for complete in whole] == [0, 1]
    for index, complete in enumerate(whole):
        tokens = expected.choice(index).tokens
        assert list(complete.output_ids) == list(complete.output_logprobs.token_ids) == tokens
        assert (complete.prompt_tokens, complete.completion_tokens) == (5, 6)
        assert complete.finish_reason == "length"
        assert [len(top.values) for top in complete.output_logprobs.top_logprobs] == [2] * 6
        first, *scores = complete.input_logprobs.token_logprobs
        assert not first.HasField("value") and list(complete.input_logprobs.token_ids) == PROMPT
        assert [score.value for score in scores] == pytest.approx(expected.prompt_logprobs)

        chunks = [r.chunk for r in streamed if r.HasField("chunk") and r.chunk.index == index]
        assert [token for chunk in chunks for token in chunk.token_ids] == tokens
        assert [chunk.HasField("input_logprobs") for chunk in chunks] == [True] + [False] * 5
        logprobs = [chunk.output_logprobs.token_logprobs[0] for chunk in chunks]
        assert logprobs == pytest.approx(expected.choice(index).logprobs)
        assert list(streamed[index - 2].complete.output_ids) == tokens


def test_a_finish_names_the_stop_that_matched(scripted):
    scripted.worker.say("aENDb")
    [reply] = generate(scripted, request={"text": "a"}, stop=["x", "END"])
    assert (reply.complete.matched_stop_str, len(reply.complete.output_ids)) == ("END", 4)
    [reply] = generate(scripted)
    assert reply.complete.finish_reason == "stop"
    assert reply.complete.matched_token_id == reply.complete.output_ids[-1] == 770


def test_a_hang_up_cancels_the_work(scripted):
    replies = generate(scripted)
    run = scripted.worker.next_run()
    replies.cancel()
    scripted.worker.wait_for_cancel(run)


def test_a_slow_reader_is_cut_off_and_delays_nobody(scripted):
    worker = scripted.worker
    slow = generate(scripted, stream=True, logprobs=20)
    sequence = worker.next_run().sequences[0].id
    worker.say("fine")
    token = {"token": 5, "top_tokens": range(200, 220), "top_logprobs": [-3] * 20}
    batches = 0
    while sequence not in worker.cancelled:
        assert (batches := batches + 1) < 200
        worker.outbox.put([{"id": sequence, "token": token}] * 2000)
        assert scripted.generate(text="a").text == "fine"
    with pytest.raises(grpc.RpcError, match="4194304 bytes unread") as refusal:
        list(slow)
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_abort_ends_only_the_callers_own_request(build, model, launch):
    worker = ScriptedWorker(build, model)
    server = launch.serve("--api-key=ann", "--api-key=bob", workers=[worker])
    ann, bob = ([("authorization", f"Bearer {key}")] for key in ("ann", "bob"))
    request = {"request_id": "same", "text": "a"}
    anns = generate(server, request=request, metadata=ann, stream=True)
    anns_run = worker.next_run()
    bobs = generate(server, request=request, metadata=bob, max_tokens=1)
    bobs_run = worker.next_run()
    worker.emit(anns_run.sequences[0].id, [5])
    assert list(next(anns).chunk.token_ids) == [5]

    engine(server).Abort(pb.AbortRequest(request_ids=["unknown", "same"]), metadata=ann)
    assert [reply.complete.finish_reason for reply in anns] == ["abort"]
    worker.wait_for_cancel(anns_run)
    worker.emit(bobs_run.sequences[0].id, [5], LENGTH)
    assert [reply.complete.finish_reason for reply in bobs] == ["length"]
    with pytest.raises(grpc.RpcError) as refusal:
        list(generate(server))
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": "{}"}, "json_schema"),
        ({"json_object": True}, "json_object"),
        ({"choice": {"choices": ["a"]}}, "choice"),
        ({"truncate_prompt_tokens": 1}, "truncate_prompt_tokens"),
        ({"logprobs": -1}, "logprobs"),
        ({"n": 1 << 31}, "limit of 128"),
        ({"request": {}}, "prompt"),
        ({"request": {"tokenized": {"input_ids": [1 << 31]}}}, "out of range"),
        ({"request": {"text": "a", "mm_inputs": {"mm_hashes": ["x"]}}}, "mm_inputs"),
        ({"request": {"text": "a", "kv_transfer_params_json": "{}"}}, "kv_transfer_params"),
    ],
)
def test_a_refusal_names_its_cause(scripted, options, cause):
    with pytest.raises(grpc.RpcError) as refusal:
        list(generate(scripted, **options))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in refusal.value.details()


def test_the_engine_describes_itself(cluster, model):
    stub = engine(cluster)
    assert stub.HealthCheck(pb.HealthCheckRequest()).healthy
    info = stub.GetModelInfo(pb.GetModelInfoRequest())
    assert (info.served_model_name, info.tokenizer_path) == ("test", str(model))
    assert (info.vocab_size, info.max_context_length) == (1024, 32768)
    assert sorted(info.eos_token_ids) == [769, 770]
    assert stub.GetServerInfo(pb.GetServerInfoRequest()).server_type == "vllm-grpc"
    cluster.wait_until_idle()
    [load] = stub.GetLoads(pb.GetLoadsRequest()).loads
    assert load.num_running_reqs == 0 and load.max_total_num_tokens >= 32768
    with pytest.raises(grpc.RpcError) as refusal:
        stub.Embed(pb.EmbedRequest())
    assert refusal.value.code() == grpc.StatusCode.UNIMPLEMENTED
