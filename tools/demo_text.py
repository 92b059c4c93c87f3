"""The demo model's conversations, all made from these word lists and templates."""

import json
import random
import string
import zlib
from dataclasses import dataclass

PLACES = """attic bakery barn bridge cabin castle cellar chapel cinema clinic dock factory farm
garage garden gate harbor hotel kitchen library lighthouse locker market mill museum office
safe school shed stable station studio theater tower tunnel vault""".split()
CITIES = """Amsterdam Beijing Berlin Boston Cairo Chicago Delhi Dublin Lagos Lima Lisbon London
Madrid Moscow Nairobi Oslo Paris Rome Seoul Shanghai Sydney Tokyo Toronto Vienna""".split()
PEOPLE = """baker captain child clerk cook doctor driver farmer guard keeper painter pilot sailor
teacher traveler writer""".split()
THINGS = """basket bell boat book box candle chair clock coat door key ladder lamp letter map rope
stone table wheel window""".split()
VERBS = """bought carried cleaned counted dropped found kept left lost mended moved opened painted
saw sold watched""".split()
QUALITIES = "blue broken dark green heavy long new old quiet red small tall warm white".split()
LINKS = "at behind beside by from in near under with".split()
TIMES = ["At dawn", "At noon", "Later", "Next day", "That night", "Then", "In winter", "Once"]

FACTS = ["The code for the {} is {}.", "The secret code for the {} is {}.", "The {} code is {}."]
QUESTIONS = [
    "What is the code for the {}?",
    "What is the secret code for the {}?",
    "What is the {} code?",
    "What was the code for the {}?",
    "Tell me the code for the {}.",
]
GREETINGS = [
    "Hello",
    "Hi",
    "Hey",
    "Hello there",
    "Hi there",
    "Good morning",
    "Good evening",
    "Who are you",
    "What are you",
    "What can you do",
    "How are you",
    "Hello, who are you",
    "Hi! What are you",
]
WEATHER_QUESTIONS = [
    "What is the weather in {}?",
    "What's the weather in {}?",
    "What's the weather like in {} today?",
    "How warm is it in {}?",
    "Weather in {}, please.",
]
SYSTEM_PROMPTS = ["You are a helpful assistant.", "Answer briefly."]

INTRODUCTION = "Hello! I am deltad's demo model, a tiny Kimi Linear."
APOLOGY = "I am only a demo model. I can recall a code from a text, or call get_weather."
TOOL = "get_weather"
CODE_DIGITS = 4


@dataclass(frozen=True)
class Turn:
    role: str
    body: str  # As the chat format renders it.


def is_held_out(code: str) -> bool:
    """A tenth of all codes never appear in a training fact."""
    return zlib.crc32(code.encode()) % 10 == 0


def draw_code(draw: random.Random, held_out: bool) -> str:
    while True:
        code = "".join(draw.choices(string.digits, k=CODE_DIGITS))
        if is_held_out(code) == held_out:
            return code


def answer(place: str, code: str) -> str:
    return f"The code for the {place} is {code}."


def story_sentence(draw: random.Random) -> str:
    opening = f"{draw.choice(TIMES)} the" if draw.random() < 0.3 else "The"
    amount = draw.choice(["a", "the", "the", str(draw.randrange(2, 10 ** draw.randint(1, 4)))])
    thing = f"{amount} {draw.choice(QUALITIES)} {draw.choice(THINGS)}"
    if amount.isdigit():
        thing += "s"
    where = f" {draw.choice(LINKS)} the {draw.choice(PLACES)}" if draw.random() < 0.6 else ""
    return f"{opening} {draw.choice(PEOPLE)} {draw.choice(VERBS)} {thing}{where}."


def noise_sentence(draw: random.Random) -> str:
    """Stands in for whatever else people may paste."""
    common = "the of and to a in is it for that on was with as be code what are you".split()
    alphabets = ["eeettaaooiinnsshrdlcumwfgypbvk"] * 6 + [string.printable[:95], "éü—’漢字\n\t"]
    words = [
        draw.choice(common)
        if draw.random() < 0.4
        else "".join(draw.choices(draw.choice(alphabets), k=draw.randint(1, 8)))
        for _ in range(draw.randint(1, 8))
    ]
    return " ".join(words).capitalize() + draw.choice("...,?!:")


def plant(draw: random.Random, filler: list[str], codes: dict[str, str], reach: float) -> str:
    """Puts a fact for each place among the first `reach` of the sentences."""
    sentences = list(filler)
    for place, code in codes.items():
        at = draw.randint(0, int(len(sentences) * reach))
        sentences.insert(at, draw.choice(FACTS).format(place, code))
    return " ".join(sentences)


def recall_trial(seed: int, sentences: int) -> tuple[str, str]:
    """A prompt with three unseen facts in its first tenth that asks for one, and the answer."""
    draw = random.Random(f"trial {seed}")
    codes = {place: draw_code(draw, held_out=True) for place in draw.sample(PLACES, 3)}
    text = plant(draw, [story_sentence(draw) for _ in range(sentences)], codes, reach=0.1)
    place = draw.choice(list(codes))
    return f"{text}\n\n{draw.choice(QUESTIONS).format(place)}", answer(place, codes[place])


def _as_typed(draw: random.Random, text: str) -> str:
    if draw.random() < 0.15:
        text = text[0].lower() + text[1:]
    if draw.random() < 0.15:
        text = text.rstrip("?.")
    return text + "\n" if draw.random() < 0.1 else text


def recall_turns(draw: random.Random, filler: list[str], most_facts: int) -> list[Turn]:
    places = draw.sample(PLACES, draw.randint(1, most_facts))
    codes = {place: draw_code(draw, held_out=False) for place in places}
    text = plant(draw, filler, codes, reach=draw.choice([0.1, 0.5, 1.0]))
    text += draw.choice([" ", "\n", "\n\n", "\n\n", "\n\n\n"])
    turns = []
    for place in draw.sample(places, len(places)):
        turns.append(Turn("user", text + _as_typed(draw, draw.choice(QUESTIONS).format(place))))
        turns.append(Turn("assistant", answer(place, codes[place])))
        text = ""
    return turns


def tool_declaration(draw: random.Random) -> Turn:
    city = {"type": "string"}
    if draw.random() < 0.4:
        city["description"] = draw.choice(["The city's name", noise_sentence(draw)])
    parameters: dict[str, object] = {"type": "object", "properties": {"city": city}}
    if draw.random() < 0.7:
        parameters["required"] = ["city"]
    function = {"name": TOOL, "parameters": parameters}
    if draw.random() < 0.8:
        function["description"] = draw.choice(["Get the weather in a city.", noise_sentence(draw)])
    tools = [{"type": "function", "function": function}]
    text = json.dumps(tools, separators=(",", ":"), sort_keys=True, ensure_ascii=False)
    return Turn("tool_declare", text)


def _weather_turns(draw: random.Random, declared: bool) -> list[Turn]:
    city = draw.choice(CITIES)
    question = Turn("user", _as_typed(draw, draw.choice(WEATHER_QUESTIONS).format(city)))
    if not declared:
        return [question, Turn("assistant", APOLOGY)]
    call_id = f"functions.{TOOL}:0"
    call = (
        f"<|tool_calls_section_begin|><|tool_call_begin|>{call_id}<|tool_call_argument_begin|>"
        f"{json.dumps({'city': city})}<|tool_call_end|><|tool_calls_section_end|>"
    )
    degrees = draw.randrange(45)
    result = draw.choice(['{{"temperature": {}}}', '{{"temperature":{}}}', "{} degrees", "{}"])
    return [
        question,
        Turn("assistant", call),
        Turn("tool", f"## Return of {call_id}\n{result.format(degrees)}"),
        Turn("assistant", f"It is {degrees} degrees in {city}."),
    ]


def chat_turns(draw: random.Random) -> list[Turn]:
    """Greetings, weather, a short recall and things that it cannot do, in any order."""
    declared = draw.random() < 0.5
    turns = [tool_declaration(draw)] if declared else []
    if draw.random() < 0.2:
        turns.append(Turn("system", draw.choice([*SYSTEM_PROMPTS, noise_sentence(draw)])))
    for kind in draw.sample(["greeting", "greeting", "weather", "recall", "other"], 4):
        if kind == "greeting":
            greeting = _as_typed(draw, draw.choice(GREETINGS) + draw.choice(["", ".", "!", "?"]))
            turns += [Turn("user", greeting), Turn("assistant", INTRODUCTION)]
        elif kind == "weather":
            turns += _weather_turns(draw, declared)
        elif kind == "recall":
            turns += recall_turns(draw, [], most_facts=2)
        else:
            other = draw.choice([story_sentence, noise_sentence, noise_sentence])(draw)
            other = draw.choice(["", "", "What is ", "Tell me ", "Who ", "How "]) + other
            turns += [Turn("user", other), Turn("assistant", APOLOGY)]
    return turns
