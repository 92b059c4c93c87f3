"""Each bad request gets an error that names its cause, and disturbs no other."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from client import GREEDY, PATIENCE_S, Answer, prompt_of, refused

USER = [{"role": "user", "content": "hi"}]
NAN = float("nan")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "prompt is empty"),
        ({"text": "a", "token_ids": [1]}, "only one of"),
        ({"token_ids": [1, 1024]}, "token id 1024, at position 1, .* 0 to 1023"),
        ({"token_ids": [2**32 - 1]}, "out of range"),
        ({"token_ids": [1] * 32769}, "32769 tokens.* 32768"),
        ({"token_ids": [1] * 32768}, "maximum context length of 32768"),
        ({"text": "1 " * 100000}, "32768"),
        ({"text": "a", "max_tokens": 32768}, "lower max_tokens"),
        ({"text": "a", "max_tokens": 2**32 - 1}, "max_tokens must be"),
        ({"text": "a", "max_tokens": 2, "min_tokens": 3}, "min_tokens must be from 0 to 2"),
        ({"text": "a", "n": 0}, "n must be from 1 to 128"),
        ({"text": "a", "n": 129}, "n must be from 1 to 128"),
        ({"text": "a", "temperature": -1}, "temperature"),
        ({"text": "a", "temperature": NAN}, "temperature"),
        ({"text": "a", "top_p": 1.5}, "top_p"),
        ({"text": "a", "min_p": NAN}, "min_p"),
        ({"text": "a", "top_k": -2}, "top_k"),
        ({"text": "a", "repetition_penalty": 0}, "repetition_penalty"),
        ({"text": "a", "presence_penalty": 3}, "presence_penalty"),
        ({"text": "a", "frequency_penalty": float("inf")}, "frequency_penalty"),
        ({"text": "a", "logprobs": 21}, "logprobs must be from 0 to 20"),
        ({"text": "a", "prompt_logprobs": 21}, "prompt_logprobs"),
        ({"text": "a", "logit_bias": {5000: 1}}, "5000 in logit_bias"),
        ({"text": "a", "logit_bias": {1: NAN}}, "logit_bias values"),
        ({"text": "a", "stop_token_ids": [1024]}, "1024 in stop_token_ids"),
        ({"text": "a", "stop_token_ids": [1] * 257}, "stop_token_ids must be from 0 to 256"),
        ({"text": "a", "stop": ["x"] * 65}, "64"),
        ({"text": "a", "stop": [""]}, "stop"),
        ({"text": "a", "request_id": "x\nerror: forged"}, "request_id"),
        ({"text": "a", "cache_salt": "x" * 1025}, "cache_salt"),
        ({"text": "a", "tools": [{"name": "f"}]}, "need messages"),
        ({"messages": [{"role": "wizard"}]}, "role"),
        ({"messages": USER, "tools": [{"name": "f", "parameters": "{"}]}, "tools"),
        ({"messages": USER, "tools": [{"name": "f"}], "tool_choice": "g"}, "tool_choice"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_an_invalid_field_is_named(cluster, fields, cause):
    with refused("INVALID_ARGUMENT", cause):
        cluster.generate(**fields)


def test_unknown_names(cluster):
    with refused("NOT_FOUND", "served model is 'test'"):
        cluster.generate(text="a", model="other")
    with refused("UNIMPLEMENTED", "Inference/Dream"):
        cluster.channel.unary_unary("/deltad.v1.Inference/Dream")(b"", timeout=PATIENCE_S)
    with refused("NOT_FOUND", "no worker has that"):
        cluster.call("Admin/Drain", worker="nobody")
    with refused("INVALID_ARGUMENT", "1024"):
        cluster.call("Tokenizer/Detokenize", token_ids=[1024])


def send_bytes(cluster, data: bytes) -> list:
    stub = cluster.channel.unary_stream("/deltad.v1.Inference/Generate")
    return list(stub(data, timeout=PATIENCE_S))


def test_malformed_messages(cluster):
    with refused("INVALID_ARGUMENT", "malformed deltad.v1.GenerateRequest"):
        send_bytes(cluster, b"\x0a\xff\xff\xff")
    with refused("INVALID_ARGUMENT", "UTF-8"):
        send_bytes(cluster, b"\x0a\x02\xc3\x28")
    with refused("INVALID_ARGUMENT", "missing"):
        stub = cluster.channel.stream_stream("/deltad.v1.Inference/Generate")
        list(stub(iter([]), timeout=PATIENCE_S))
    with refused("RESOURCE_EXHAUSTED", str(64 << 20)):
        send_bytes(cluster, bytes(65 << 20))


def test_damaged_requests_disturb_no_other(cluster, judge):
    request = {"token_ids": prompt_of(30), "logprobs": 0, **GREEDY}
    bystander = cluster.begin(**request)
    valid = cluster.message("deltad.v1.GenerateRequest")(
        messages=USER, tools=[{"name": "f"}], stop=["x"], logit_bias={3: 1}, n=2, top_p=0.5
    ).SerializeToString()
    one_token = b"\x30\x01"
    rng = random.Random(0)
    for _ in range(200):
        data = bytearray(valid)
        data[rng.randrange(len(data))] = rng.randrange(256)
        with contextlib.suppress(grpc.RpcError):
            send_bytes(cluster, one_token + bytes(data))
    bystander.wait_for_more(5)
    judge.assert_same(request, Answer(bystander.cancel().replies[:200]))
    cluster.wait_until_idle()


def test_health_answers_while_long_prompts_are_tokenized(cluster):
    words = ["".join(random.Random(i).choices("abcdefgh", k=6)) for i in range(1000)]
    text = " ".join(random.Random(0).choices(words, k=300_000))
    with ThreadPoolExecutor(4) as pool:
        work = [pool.submit(cluster.call, "Tokenizer/Tokenize", text=text) for _ in range(4)]
        answers_meanwhile = 0
        while not all(each.done() for each in work):
            answers_meanwhile += cluster.is_serving()
    assert all(len(each.result().token_ids) > 300_000 for each in work)
    # On a loop that tokenized by itself, one check would fit between two prompts.
    assert answers_meanwhile > 20
