"""Writes fixture/: a small vocabulary, and what tiktoken and Jinja make of test inputs with it.

    python tests/unit/text/make_fixture.py

With a checkpoint's folder, it adds many more vectors for that vocabulary and template instead:

    python tests/unit/text/make_fixture.py --into COPY_OF_CHECKPOINT --count 200000
    build/tests/bin/text_vectors COPY_OF_CHECKPOINT
"""

import argparse
import base64
import collections
import json
import random
import struct
from pathlib import Path

import jinja2
import regex
import tiktoken
from tiktoken.load import load_tiktoken_bpe

HERE = Path(__file__).parent
OUR_TEMPLATE = HERE.parents[2] / "tools" / "chat_template.jinja"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
PREFIX = r"[^\r\n\p{L}\p{N}]?"
SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{PREFIX}{UPPER}*{LOWER}+{SUFFIX}",
        f"{PREFIX}{UPPER}+{LOWER}*{SUFFIX}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
SPECIAL = ["[BOS]", "[EOS]"]
SPECIAL += [f"<|im_{name}|>" for name in ("system", "user", "assistant", "middle", "end")]
MARKERS = [f"<|tool_calls_section_{name}|>" for name in ("begin", "end")]
MARKERS += [f"<|tool_call_{name}|>" for name in ("begin", "argument_begin", "end")]
RESERVED = 4
# One of each kind of character that the rules tell apart, and some from recent Unicode versions.
ATOMS = [
    *"aaeEstSTND  \n\n\r\t\x00\x1c\x85\xa0\u2028\u3000''.,!<|[-1207",
    *"世界々〇⺀。あアー삼ªʰǅſ\u212a\u0301\u20ddéÉ½²🙂\ufeff",
    *"\U00016ff0\U00031350\U0002ebf0\U0001e4d0\ua7cb\U00010d70\U0001ccf0\U0010ffff",
    *["'s", "'LL", "'re", "'Ve", "'d", "'m", "'t", "'ſ", " the", "Hello", "HTTP", "\r\n"],
]


def mixture(rng, atoms, most):
    return "".join(rng.choices(atoms, k=rng.randint(0, most)))


def train(rng, merges):
    """Half of the corpus is not split, so tokens span pieces and a wrong split changes the ids."""
    words = [mixture(rng, ATOMS, 6) for _ in range(1500)]
    words += regex.findall("(?V1)" + PATTERN, mixture(rng, ATOMS, 6000))
    words += [unit * rng.randint(2, 40) for unit in ("a", " ", "ab", "=", "世") for _ in range(30)]
    parts = [[bytes([byte]) for byte in word.encode()] for word in words]
    tokens = [bytes([byte]) for byte in rng.sample(range(256), 256)]
    while len(tokens) < 256 + merges:
        pairs = collections.Counter(a + b for p in parts for a, b in zip(p, p[1:], strict=False))
        best = max(pairs, key=pairs.get)
        if best not in tokens:
            tokens.append(best)
        for word in parts:
            for i in range(len(word) - 2, -1, -1):
                if i + 1 < len(word) and word[i] + word[i + 1] == best:
                    word[i : i + 2] = [best]
    return tokens


def write_checkpoint(folder, tokens):
    folder.mkdir(exist_ok=True)
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {
        len(tokens) + i: {"content": text, "special": text in SPECIAL}
        for i, text in enumerate(SPECIAL + MARKERS)
    }
    settings = {"added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1) + "\n")
    config = {"vocab_size": len(tokens) + len(added) + RESERVED, "eos_token_id": len(tokens) + 6}
    (folder / "config.json").write_text(json.dumps(config) + "\n")
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    (folder / "chat_template.jinja").symlink_to("../../../../tools/chat_template.jinja")


def load_encoding(folder):
    ranks = load_tiktoken_bpe(str(folder / "tiktoken.model"))
    named = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    added = {
        named.get(str(i), {"content": f"<|reserved_token_{i}|>"})["content"]: i
        for i in range(len(ranks), size)
    }
    return tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=added)


def texts(rng, encoding, count):
    controls = [*SPECIAL, *MARKERS, encoding.decode([encoding.n_vocab - 3]), "<|im_end|", "[EOS"]
    for _ in range(count):
        yield mixture(rng, ATOMS, 20)
    for _ in range(count // 10):
        yield mixture(rng, ATOMS + controls, 12)
        codes = [rng.randrange(rng.choice([0x3000, 0x20000, 0x110000])) for _ in range(8)]
        yield mixture(rng, [chr(c) for c in codes if not 0xD800 <= c < 0xE000] + [*"aA '1"], 12)
    for _ in range(1 + count // 1000):
        for atoms in ("a", " ", "\n", "=", "世", ["ab"], "aab", "  \t", "==-", "世界"):
            yield "".join(rng.choices(atoms, k=rng.randint(2100, 2600)))


def chats(rng, count):
    reals = [0.1, 1.0, -0.0, 1e15, 1e16, 1e-4, 1e-5, 5e-324, 1 / 3, 123456.789, 2**64 - 1, -(2**63)]
    for _ in range(count):
        bits = struct.unpack("d", struct.pack("Q", rng.getrandbits(62)))[0]
        schema = {"z": [*reals, bits, None, True], "é": {"b": '"\\\x1f\x7f/', "B": []}, "a": {}}
        tool = {"type": "function", "function": {"name": "get", "parameters": schema}}
        messages, calls = [], 0
        for role in rng.choices(["system", "developer", "user", "assistant"], k=rng.randint(1, 4)):
            text = mixture(rng, ATOMS, 6)
            parts = [{"type": "text", "text": text}, {"type": "text", "text": "s"}]
            messages.append({"role": role, "content": rng.choice([text, "", None, parts])})
            if rng.random() < 0.3:
                messages[-1]["name"] = rng.choice(["", "ann"])
            if role == "assistant":
                ids = [f"functions.get:{calls + i}" for i in range(rng.randint(0, 2))]
                calls += len(ids)
                function = {"name": "get", "arguments": rng.choice([' {"a":1}', schema])}
                messages[-1]["tool_calls"] = [{"id": i, "function": function} for i in ids]
                messages += [{"role": "tool", "tool_call_id": i, "content": text} for i in ids]
        yield messages, rng.choice([None, [], [tool]])


def render(source, messages, tools):
    """As transformers does, after Kimi's tokenizer class has sorted the tools' keys."""
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda value, **how: json.dumps(
        value, ensure_ascii=False, **how
    )
    tools = json.loads(json.dumps(tools, sort_keys=True))
    template = environment.from_string(source)
    return template.render(messages=messages, tools=tools, add_generation_prompt=True)


def write_vectors(folder, rng, count):
    encoding = load_encoding(folder)
    compact = {"separators": (",", ":")}
    with (folder / "tokenizer_vectors.jsonl").open("w") as out:
        for text in texts(rng, encoding, count):
            vector = {"text": text, "ordinary": encoding.encode_ordinary(text)}
            if (special := encoding.encode(text, allowed_special="all")) != vector["ordinary"]:
                vector["special"] = special
            print(json.dumps(vector, **compact), file=out)
    vectors = []
    for messages, tools in chats(rng, min(count // 25, 1000)):
        prompt = render((folder / "chat_template.jinja").read_text(), messages, tools)
        assert prompt == render(OUR_TEMPLATE.read_text(), messages, tools)
        ids = encoding.encode(prompt, allowed_special="all")
        vectors.append(json.dumps({"messages": messages, "tools": tools, "ids": ids}, **compact))
    (folder / "chat_vectors.json").write_text("[\n" + ",\n".join(vectors) + "\n]\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--into", type=Path)
    parser.add_argument("--count", type=int, default=600)
    options = parser.parse_args()
    rng = random.Random(1)
    if not options.into:
        write_checkpoint(HERE / "fixture", train(rng, 700))
    write_vectors(options.into or HERE / "fixture", rng, options.count)


if __name__ == "__main__":
    main()
