"""Seeded damage to GGUF files, for `python -m frontends.onnx.fuzzer --gguf`."""

import random
import re
import struct
import tempfile
from pathlib import Path

import numpy as np

from tallow import llm

INTEGERS = [0, 1, 2, 3, 5, 8, 9, 12, 31, 32, 33, 64, 255, 4097, 2**16, 2**24, 2**30, 2**31, 2**32 - 1]
INTEGERS += [2**32, 2**40, 2**63, 2**64 - 8, 2**64 - 1]
FLOATS = [0.0, -1.0, 0.5, 1.0, 1e-45, 1e9, 3e38, np.inf, np.nan]
TEXTS = [
    b"",
    b"llama",
    b"qwen2",
    b"qwen3",
    b"gemma3",
    b"yarn",
    b"linear",
    b"gpt2",
    b"\xff\0",
    b"{{ 1 // 0 }}",
]
KEYS = [
    *(f"rope.scaling.{key}" for key in ("type", "factor", "original_context_length", "yarn_beta_fast")),
    *(f"attention.{key}" for key in ("sliding_window", "sliding_window_pattern", "causal")),
    *("rope.dimension_count", "rope.freq_base_swa", "final_logit_softcapping", "expert_count"),
]
_NAME = re.compile(rb"\0{7}[a-z_0-9]+(?:\.[a-z_0-9]+)+")


def make_seeds():
    from llm.tiny_models import config_of, write_gguf

    sizes, seeds = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}, []
    with tempfile.TemporaryDirectory() as folder:
        for model_type in ("llama", "qwen2", "qwen3", "gemma3_text"):
            write_gguf(path := Path(folder, "m.gguf"), config_of(model_type, **sizes), "Q8_0")
            seeds.append(path.read_bytes())
    return seeds


def _string(text):
    return struct.pack("<Q", len(text)) + text


def _value(rng):
    """With its type."""
    return rng.choice(
        [
            struct.pack("<II", 4, rng.choice(INTEGERS) % 2**32),
            struct.pack("<IQ", rng.choice([10, 11]), rng.choice(INTEGERS)),
            struct.pack("<If", 6, rng.choice(FLOATS)),
            struct.pack("<I?", 7, rng.random() < 0.5),
            struct.pack("<I", 8) + _string(rng.choice(TEXTS)),
            struct.pack("<IIQ2B", 9, rng.choice([0, 7]), 2, 1, 0),
            struct.pack("<IIQ", 9, 8, 2) + _string(rng.choice(TEXTS)) * 2,
            struct.pack("<IIQIQ", 9, 9, 1, 4, 0),
        ]
    )


def _names(data):
    """Where each key and each tensor's name starts and ends."""
    found = _NAME.finditer(data, 1)
    return [(each.start() + 7, each.start() + 7 + data[each.start() - 1]) for each in found] or [(0, 1)]


def set_key(rng, data):
    """A new one goes first, and an old one of that name is renamed."""
    architecture = (re.search(rb"llama|qwen.|gemma3", data) or [b""])[0]
    keys = [bytes(data[start:end]) for start, end in _names(data) if b".weight" not in data[start:end]]
    key = rng.choice(keys + [architecture + b"." + each.encode() for each in KEYS] + [b"general.alignment"])
    data[:] = data.replace(_string(key), _string(key[:-1] + b"~"))
    added = _string(key) + _value(rng) + _string(b"padding") + struct.pack("<I", 8)
    data[24:24] = added + _string(bytes(-(len(added) + 8) % 32))
    data[16:24] = struct.pack("<Q", (int.from_bytes(data[16:24], "little") + 2) % 2**64)


def set_field(rng, data):
    """A type, a count, a size or an offset, which follow a name."""
    at = rng.choice(_names(data))[1] + rng.choice([0, 4, 4, 4, 8, 12, 16, 20, 24])
    size = rng.choice([4, 4, 8])
    data[at : at + size] = struct.pack("<Q", rng.choice(INTEGERS))[:size]


def set_header(rng, data):
    at = rng.choice([4, 8, 16])
    data[at : at + 4] = struct.pack("<I", rng.choice(INTEGERS) % 2**32)


def rename(rng, data):
    if (at := rng.randint(*rng.choice(_names(data)))) < len(data):
        data[at] = rng.choice(b"01kqv.\0\xff")


def damage_bytes(rng, data):
    end = min(rng.choice([len(data), _names(data)[-1][1]]), len(data))
    for _ in range(rng.choice([1, 1, 4, 200]) if end else 0):
        data[rng.randrange(end)] = rng.choice([0, 0x7C, 0xFF, rng.randrange(256)])


def truncate(rng, data):
    del data[rng.randrange(min(rng.choice([len(data), 12_000, 40]), len(data)) + 1) :]


def mutated(number, seeds):
    """The file, its prompts, and what was done."""
    rng = random.Random(number)
    data = bytearray(rng.choice(seeds))
    kinds = [set_key, set_field, set_header, rename, damage_bytes, truncate]
    chosen = rng.choices(kinds, [8, 6, 1, 2, 3, 1], k=rng.choice([1, 1, 1, 2, 3]))
    for mutation in chosen:
        mutation(rng, data)
    prompts = [[1, 2, 3] * 15, "Größe 12", [{"role": "user", "content": "hello"}]]
    return bytes(data), prompts, ", ".join(mutation.__name__ for mutation in chosen)


def load(encoded):
    """The function that answers a prompt."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "m.gguf")).write_bytes(encoded)
        lm = llm.load(path, "cpu", threads=1)
    return lambda prompt: list(lm.generate(prompt, 3, seed=0))
