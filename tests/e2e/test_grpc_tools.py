"""Tool calls on the gRPC front."""

import pytest
from client import TOOL_CALLS, refused

TOOLS = [{"name": "get", "description": "Gets.", "parameters": '{"type": "object", "a": 0.1}'}]
USER = {"role": "user", "content": "hi"}
CALLS_BEGIN = "<|tool_calls_section_begin|>"


def call(number: int, arguments: str) -> list[str]:
    name = f"functions.get:{number}"
    return [
        "<|tool_call_begin|>",
        name,
        "<|tool_call_argument_begin|>",
        arguments,
        "<|tool_call_end|>",
    ]


def test_parallel_calls_are_streamed(scripted):
    calls = [*call(0, '{"q": "삼"}'), *call(1, "{}")]
    scripted.worker.say("Wait.", CALLS_BEGIN, *calls, "<|tool_calls_section_end|>")
    answer = scripted.generate(messages=[USER], tools=TOOLS)
    assert (answer.text, answer.finish_reason) == ("Wait.", TOOL_CALLS)
    assert answer.tokens == scripted.worker.script
    for index, arguments in enumerate(['{"q": "삼"}', "{}"]):
        pieces = [piece for piece in answer.joined("tool_calls") if piece.index == index]
        assert (pieces[0].id, pieces[0].name) == (f"functions.get:{index}", "get")
        assert "".join(piece.arguments for piece in pieces) == arguments


def test_declarations_and_history_reach_the_prompt(scripted):
    asked = {"role": "assistant", "tool_calls": [{"id": "x", "name": "get", "arguments": "{}"}]}
    result = {"role": "tool", "tool_call_id": "x", "content": "42"}
    scripted.worker.say("ok")
    scripted.generate(messages=[USER, asked, result], tools=TOOLS, tool_choice="none")
    run = scripted.worker.next_run()
    prompt = scripted.call("Tokenizer/Detokenize", token_ids=run.prompt).text
    assert '{"description":"Gets.","name":"get","parameters":{"a":0.1,"type":"object"}}' in prompt
    assert "".join(call(0, "{}")) in prompt and "## Return of functions.get:0\n42" in prompt
    assert run.sampling.bias_tokens == scripted.worker.vocabulary.spell(CALLS_BEGIN)
    assert run.sampling.bias_values == [float("-inf")]


def test_a_named_tool_is_called_once(scripted):
    scripted.worker.say("{}", "<|tool_call_end|>", *call(1, "{}"))
    answer = scripted.generate(messages=[USER], tools=TOOLS, tool_choice="get")
    pieces = answer.joined("tool_calls")
    assert {piece.index for piece in pieces} == {0} and pieces[0].name == "get"
    assert "".join(piece.arguments for piece in pieces) == "{}"
    assert answer.finish_reason == TOOL_CALLS


def declared(server, parameters: str) -> str:
    tools = [TOOLS[0], {"name": "f", "parameters": parameters}]
    tokens = server.call("Tokenizer/Tokenize", messages=[USER], tools=tools).token_ids
    return server.call("Tokenizer/Detokenize", token_ids=tokens).text


@pytest.mark.parametrize(
    "parameters",
    ['{}, "name": "other"', '{}}}, {"function": {"name": "other"', '{"a": "}', "{", "[]", "1"],
)
def test_parameters_cannot_reach_outside_their_tool(scripted, parameters):
    with refused("INVALID_ARGUMENT", r"tools\[1\].parameters must be one JSON object"):
        declared(scripted, parameters)


def test_parameters_are_parsed_as_a_file_would_hold_them(scripted):
    saved = '\ufeff{\r\n  "a": ["\\"}", 123456789012345678901]\r\n}\r\n'
    assert '"parameters":{"a":["\\"}",123456789012345678901]}' in declared(scripted, saved)
    with refused("INVALID_ARGUMENT", "tools: not valid JSON"):
        declared(scripted, "{a: 1}")
