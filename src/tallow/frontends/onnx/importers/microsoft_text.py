"""The tokenizer and the hash that scikit-learn's text vectorisers are exported with."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from tallow.frontends.common.importers import Flag, Strings
from tallow.frontends.common.lowering import ImportContext, OnHost
from tallow.frontends.onnx.importers.ml_shared import expect_numbers, is_strings, shape_with, strings_in
from tallow.frontends.onnx.importers.text import padded_rows
from tallow.frontends.onnx.registry import MICROSOFT, importer
from tallow.ir.types import STRING
from tallow.support.checkpoints import stoppable
from tallow.support.extras import needs

Split = Callable[[str], list[str]]

# Patterns are RE2's: the longest match wins, and no search takes more than linear time. Python's `re` can
# only stand in for one character or one plain class of them, perhaps repeated. Exporters' defaults are such.
_CHARACTER = r"""(?:[\w ,;:!@#%'"/<>=\n\t]|\\[dwnrt]|\\[^\w\s])"""
_CLASS = rf"\[\^?(?:a-z|A-Z|0-9|[.?+*()$]|{_CHARACTER})+\]"
_PLAIN_PATTERN = re.compile(rf"(?:-|{_CHARACTER}|{_CLASS})\+?", re.ASCII)
_MARKS = "\x02", "\x03"  # ASCII's start and end of text.


def _compiled(g: ImportContext, pattern: str) -> Any:
    if pattern.isascii() and _PLAIN_PATTERN.fullmatch(pattern):
        return re.compile(pattern, re.ASCII)
    with needs("text", f"the regular expression {pattern!r:.60}"):
        import re2
    options = re2.Options()
    options.longest_match, options.never_capture, options.log_errors = True, True, False
    try:
        compiled = re2.compile(pattern, options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise g.invalid(
            f"RE2 can't read {pattern!r:.60}: {reason}", "export it with a pattern in RE2's syntax"
        ) from None
    if compiled.groups:  # The library would return these in place of the tokens.
        raise g.invalid(f"{pattern!r:.60} has a named group", "export it with a pattern that has none")
    return compiled


def _by_separators(separators: list[Any], shortest: int) -> Split:
    def split(text: str) -> list[str]:
        tokens = [text]
        for separator in stoppable(separators):
            tokens = [part for token in tokens for part in separator.split(token) if len(part) >= shortest]
        return tokens

    return split


def _by_matches(pattern: Any, shortest: int) -> Split:
    if shortest == 1 and isinstance(pattern, re.Pattern):  # A plain pattern matches no empty string.
        return pattern.findall
    return lambda text: [token for token in pattern.findall(text) if len(token) >= shortest]


@importer(
    "Tokenizer",
    domain=MICROSOFT,
    runs="host",
    takes_containers=True,
    note="patterns beyond one character or class, perhaps repeated, need `tallow[text]`",
)
def tokenizer(
    g: ImportContext,
    x: Any,
    *,
    mark: Flag,
    mincharnum: int,
    pad_value: str,
    separators: Strings = (),
    tokenexp: str = "",
) -> OnHost:
    if not is_strings(x):
        raise g.invalid("it takes strings")
    by_character = separators == ("",) or (not separators and tokenexp == ".")
    if not (separators or tokenexp) or mincharnum < 1 or (by_character and mincharnum > 1):
        raise g.invalid(f"it needs separators or a tokenexp that can give tokens of {mincharnum} characters")
    split: Split = list
    if separators and not by_character:
        split = _by_separators([_compiled(g, each) for each in separators], mincharnum)
    elif not by_character:
        split = _by_matches(_compiled(g, tokenexp), mincharnum)

    def run(x: np.ndarray) -> np.ndarray:
        rows = [split(text) for text in stoppable(strings_in(x))]
        if mark and any(rows):
            rows = [[_MARKS[0], *row, _MARKS[1]] for row in rows]
        result, _ = padded_rows(rows, pad_value)
        return result.reshape(*x.shape, result.shape[1])

    return OnHost(run)


def _murmur3(data: bytes, seed: int) -> int:
    """Austin Appleby's MurmurHash3, in its 32-bit form."""

    def rotated(word: int, bits: int) -> int:
        word &= 0xFFFFFFFF
        return word << bits | word >> 32 - bits

    def scrambled(word: int) -> int:
        return rotated(word * 0xCC9E2D51, 15) * 0x1B873593

    whole, state = len(data) // 4, seed
    for word in struct.unpack_from(f"<{whole}I", data):
        state = rotated(state ^ scrambled(word), 13) * 5 + 0xE6546B64
    state = (state ^ scrambled(int.from_bytes(data[4 * whole :], "little")) ^ len(data)) & 0xFFFFFFFF
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state = (state ^ state >> shift) * factor & 0xFFFFFFFF
    return state ^ state >> 16


@importer("MurmurHash3", domain=MICROSOFT, runs="host", takes_containers=True)
def murmur_hash(g: ImportContext, x: Any, *, positive: Flag = 1, seed: int = 0) -> OnHost:
    if not is_strings(x):
        expect_numbers(g, x)

    def run(x: np.ndarray) -> np.ndarray:
        keys = map(str.encode, strings_in(x)) if x.dtype == STRING else (each.tobytes() for each in x.flat)
        hashes = np.fromiter((_murmur3(key, seed) for key in stoppable(keys)), np.uint32)
        return hashes.view(np.uint32 if positive else np.int32).reshape(x.shape)

    return OnHost(run, shape_with(x))
