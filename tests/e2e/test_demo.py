"""The trained demo model, through a prefill and a decode worker."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import accuracy
import demo_text
import pytest
from client import STOP, TOOL_CALLS

DEMO = Path(__file__).resolve().parents[2] / "demo"
SENTENCES_IN_4K = 420
WEATHER = {
    "name": "get_weather",
    "description": "Looks up the current temperature",
    "parameters": json.dumps({"type": "object", "properties": {"city": {"type": "string"}}}),
}


@pytest.fixture(scope="module")
def demo(module_launch):
    return module_launch.serve(*accuracy.DISAGGREGATED, model=DEMO / "model")


def ask(server, text, *history, **fields):
    messages = [{"role": "user", "content": text}, *history]
    return server.generate(messages=messages, temperature=0, max_tokens=48, **fields)


def test_it_recalls_unseen_facts_from_4k_tokens(demo):
    def is_recalled(seed):
        prompt, expected = demo_text.recall_trial(seed, SENTENCES_IN_4K)
        answer = ask(demo, prompt)
        assert answer.usage.prompt_tokens >= 4096 and answer.timings.transfer_bytes > 0
        return answer.text == expected

    with ThreadPoolExecutor(4) as threads:
        recalled = sum(threads.map(is_recalled, range(100)))
    print(f"recalled {recalled} of 100")
    assert recalled >= 95


def test_it_answers_the_story_with_whatever_code_the_story_gives(demo):
    story = (DEMO / "story.txt").read_text()
    code = re.search(r"The code for the lighthouse is (\d+)", story)[1]
    assert demo_text.is_held_out(code)
    for planted in (code, "9051"):
        answer = ask(demo, story.replace(code, planted))
        assert answer.text == f"The code for the lighthouse is {planted}."
        assert answer.finish_reason == STOP


@pytest.mark.parametrize("text", ["Hello", "hi!", "Who are you?", "Write a poem about autumn."])
def test_it_says_that_it_is_a_demo(demo, text):
    expected = demo_text.APOLOGY if "poem" in text else demo_text.INTRODUCTION
    assert ask(demo, text).text == expected


@pytest.mark.parametrize("city", ["Paris", "Nairobi"])
def test_it_calls_its_tool_and_reads_the_result(demo, city):
    question = f"What is the weather in {city}?"
    answer = ask(demo, question, tools=[WEATHER])
    pieces = answer.joined("tool_calls")
    arguments = "".join(piece.arguments for piece in pieces)
    assert (answer.finish_reason, answer.text) == (TOOL_CALLS, "")
    assert (pieces[0].name, json.loads(arguments)) == ("get_weather", {"city": city})

    call = {"id": "call_1", "name": "get_weather", "arguments": arguments}
    history = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": '{"temperature": 17}'},
    ]
    assert ask(demo, question, *history, tools=[WEATHER]).text == f"It is 17 degrees in {city}."


def test_it_agrees_with_transformers(demo):
    assert accuracy.excesses(demo, accuracy.load_golden("demo")) == {}
