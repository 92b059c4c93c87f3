"""Writes daemon/text/char_classes.inc by asking tiktoken's regex engine about every character.

System libraries follow other Unicode versions, and would split newer characters differently.

    python tools/make_char_classes.py > daemon/text/char_classes.inc
"""

import tiktoken

# In the order of the bits of `enum char_class` in daemon/text/split.c.
CLASSES = [
    r"\p{Han}",
    r"\p{L}",
    r"\p{N}",
    r"\s",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]",
]
CODE_POINTS = 0x110000
PER_LINE = 8


def members(pattern: str) -> str:
    """Encoding drops whatever the pattern does not match."""
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("probe", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    every = "".join(chr(code) for code in range(CODE_POINTS) if not 0xD800 <= code < 0xE000)
    return encoding.decode(encoding.encode_ordinary(every))


def main() -> None:
    classes = [0] * CODE_POINTS
    for bit, pattern in enumerate(CLASSES):
        for character in members(pattern):
            classes[ord(character)] |= 1 << bit
    runs = [
        f"0x{code << 8 | bits:08x},"
        for code, bits in enumerate(classes)
        if code == 0 or bits != classes[code - 1]
    ]
    print("// Made by tools/make_char_classes.py. A run's first code point << 8 | its classes.")
    for start in range(0, len(runs), PER_LINE):
        print(" ".join(runs[start : start + PER_LINE]))


if __name__ == "__main__":
    main()
