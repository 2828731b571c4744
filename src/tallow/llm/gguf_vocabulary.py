"""Builds a tokenizer from GGUF's metadata: byte-level BPE, or SentencePiece's BPE."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tallow.errors import ModelError
from tallow.formats.gguf import Strings
from tallow.llm.encoders import ByteLevelEncoder, SentencePieceEncoder, Splitting
from tallow.llm.vocabulary import TURN_MARKS, Encoder, Special, Vocabulary, damaged, ends_among, looks_special

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
MAX_ADDED_TOKENS = 100_000
MAX_ADDED_LENGTH = 1024


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(number: str) -> str:
    return rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


_CASED_WORDS = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_LLAMA3 = Splitting((_words(r"\p{N}{1,3}"),), takes_whole_words=True, has_bos=True)
_QWEN = Splitting((_words(r"\p{N}"),), composes=True)
_DIGITS_APART = Splitting((r"\p{N}", _GPT2_WORDS))

# By tokenizer.ggml.pre.
_SPLITTINGS = {
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _DIGITS_APART),
    "smaug-bpe": Splitting(_LLAMA3.patterns),
    "tekken": Splitting((_CASED_WORDS,), takes_whole_words=True, has_bos=True),
    "gpt-2": Splitting((_GPT2_WORDS,)),
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2_WORDS, r"\p{N}+", "[0-9]{3}")),
}


def read(metadata: Mapping[str, Any]) -> Vocabulary:
    def field(name: str, kind: Any, default: Any = None) -> Any:
        value = metadata.get(f"tokenizer.{name}", default)
        if value is not default and not isinstance(value, kind):
            raise damaged(f"tokenizer.{name} has the wrong type")
        return value

    def column(name: str) -> Any:
        values = field(f"ggml.{name}", np.ndarray)
        if values is not None and len(values) != len(tokens):
            raise damaged(f"it has {len(tokens):,} tokens, but {len(values):,} in tokenizer.ggml.{name}")
        return values

    def token_id(name: str, default: int | None = None) -> int | None:
        token = field(f"ggml.{name}_token_id", int, default)
        return token if token is not None and 0 <= token < len(tokens) else None

    model, tokens = field("ggml.model", str), field("ggml.tokens", Strings)
    if model in (None, "none", "no_vocab") or not tokens:
        raise ModelError(
            "the GGUF file has no tokenizer", remedy="convert the model again, with its tokenizer"
        )
    if model not in ("gpt2", "llama"):
        cause = f"the model's tokenizer is of the kind {model!r:.60}, and tallow has 'gpt2' and 'llama'"
        raise ModelError(cause, remedy="load the model's transformers folder, which has a tokenizer.json")
    types = np.full(len(tokens), _NORMAL) if (listed := column("token_type")) is None else listed
    is_byte_level, pre = model == "gpt2", field("ggml.pre", str)
    rules = field("ggml.merges", Strings) if is_byte_level else column("scores")
    if rules is None:
        raise damaged(f"it has no tokenizer.ggml.{'merges' if is_byte_level else 'scores'}")
    if is_byte_level:
        adds_space, has_bos = False, pre in _SPLITTINGS and _SPLITTINGS[pre].has_bos
        bos, eos = token_id("bos"), token_id("eos")
    else:
        adds_space, has_bos = field("ggml.add_space_prefix", bool, True), True
        bos, eos = token_id("bos", 1), token_id("eos", 2)

    marked = np.flatnonzero((types == _CONTROL) | (types == _UNKNOWN) | (types == _USER_DEFINED)).tolist()
    marked += itertools.compress(itertools.count(), map(TURN_MARKS.__contains__, tokens))
    if len(marked) > MAX_ADDED_TOKENS:
        raise damaged(
            f"it has {len(marked):,} special and added tokens, and the limit is {MAX_ADDED_TOKENS:,}"
        )
    if any(len(tokens[token]) > MAX_ADDED_LENGTH for token in marked):
        raise damaged(f"it has a special or added token of over {MAX_ADDED_LENGTH:,} characters")
    ends = {eos, token_id("eot"), token_id("eom")}
    named = {"bos": bos, "eos": eos, "unk": token_id("unknown"), "pad": token_id("padding")}
    added = frozenset(
        token for token in marked if types[token] == _USER_DEFINED and not looks_special(tokens[token])
    ) - {bos, *ends}
    specials = {token: Special(tokens[token]) for token in {*marked, bos, *ends} - added if token is not None}
    is_text = (types != _UNUSED) & ~np.isin(np.arange(len(tokens)), list(specials))

    has_text = is_text.tobytes()  # Quicker to index.

    def make_encoder() -> Encoder:
        pieces, whole = (
            _ids(tokens, is_text & (is_byte_level | (types == _NORMAL))),
            {tokens[each]: each for each in added},
        )
        if is_byte_level:
            return ByteLevelEncoder(pieces, rules, whole, _splitting(pre))
        spare, unknown = _ids(tokens, types == _BYTE), token_id("unknown", 0)
        fallback = [spare.get(f"<0x{byte:02X}>", unknown) for byte in range(256)]
        return SentencePieceEncoder(pieces, rules, whole, fallback, adds_space)

    return Vocabulary(
        size=len(tokens),
        spelling=lambda token: tokens[token] if has_text[token] else None,
        is_byte_level=is_byte_level,
        added=added,
        specials=specials,
        starts=[bos] if bos is not None and field("ggml.add_bos_token", bool, has_bos) else [],
        ends=frozenset(token for token in ends | ends_among(specials) if token is not None),
        adds_space=adds_space,
        make_encoder=make_encoder,
        template=field("chat_template", str),
        template_tokens={
            f"{name}_token": tokens[token] for name, token in named.items() if token is not None
        },
    )


def _splitting(name: str | None) -> Splitting:
    if name not in _SPLITTINGS:
        # A guess would give other tokens than the model was trained on, and worse answers, in silence.
        which = "does not name its pre-tokenizer" if name is None else f"has the pre-tokenizer {name!r:.60}"
        raise ModelError(
            f"the GGUF file {which}, and tallow has {', '.join(_SPLITTINGS)}",
            remedy="convert the model again with a recent llama.cpp, or load its transformers folder",
        )
    return _SPLITTINGS[name]


def _ids(tokens: Sequence[str], is_wanted: np.ndarray) -> dict[str, int]:
    return dict(itertools.compress(zip(tokens, itertools.count()), is_wanted.tolist()))
