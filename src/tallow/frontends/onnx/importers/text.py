"""Ops on strings, which are arrays of Python objects."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np

from tallow.errors import InputError
from tallow.frontends.common.importers import Flag, Floats, Ints, Strings
from tallow.frontends.common.lowering import ImportContext, OnHost
from tallow.frontends.common.slots import Slot
from tallow.frontends.onnx.registry import importer
from tallow.ir.graph import Value
from tallow.ir.types import FLOAT32, STRING, TensorType
from tallow.support.checkpoints import stoppable


def _expect_text(g: ImportContext, *inputs: Value) -> None:
    if any(x.dtype != STRING for x in inputs):
        raise g.invalid(f"it takes strings, and is given {', '.join(str(x.type) for x in inputs)}")


def padded_rows(rows: list[list[str]], fill: str) -> tuple[np.ndarray, np.ndarray]:
    """The rows as a matrix, and their lengths."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    if len(rows) == 1:
        return np.array(rows, STRING), lengths
    return _padded(itertools.chain.from_iterable(rows), lengths, fill), lengths


def _padded(words: Iterable[str], lengths: np.ndarray, fill: str) -> np.ndarray:
    width, total = lengths.max(initial=0), lengths.sum()
    result = np.empty((len(lengths), width), STRING)
    result.fill(fill)
    shifts = np.arange(len(lengths)) * width - (lengths.cumsum() - lengths)
    result.reshape(-1)[np.arange(total) + shifts.repeat(lengths)] = np.fromiter(words, STRING, total)
    return result


def _split_together(texts: list[str], delimiter: str) -> tuple[np.ndarray, np.ndarray]:
    """`padded_rows` for a delimiter of one character, without a list for each text."""
    joined = delimiter.join(texts) + delimiter
    codes = np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), "<u4")
    ends = (np.fromiter(map(len, texts), np.int64, len(texts)) + 1).cumsum()
    lengths = np.diff(np.flatnonzero(codes == ord(delimiter)).searchsorted(ends), prepend=0)
    return _padded(joined.split(delimiter), lengths, ""), lengths


@importer("StringConcat", runs="host")
def string_concat(g: ImportContext, a: Value, b: Value) -> OnHost:
    _expect_text(g, a, b)
    return OnHost(lambda a, b: np.asarray(a + b, STRING))


@importer("StringSplit", runs="host")
def string_split(g: ImportContext, x: Value, *, delimiter: str = "", maxsplit: int = -1) -> OnHost:
    _expect_text(g, x)

    def run(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        texts = x.ravel().tolist()
        if len(delimiter) == 1 and maxsplit < 0 and len(texts) > 1:
            padded, lengths = _split_together(texts, delimiter)
        else:
            padded, lengths = padded_rows([text.split(delimiter or None, maxsplit) for text in texts], "")
        return padded.reshape(*x.shape, padded.shape[1]), lengths.reshape(x.shape)

    return OnHost(run)


@importer("StringNormalizer", runs="host", note="English and C locales")
def string_normalizer(
    g: ImportContext,
    x: Value,
    *,
    case_change_action: Literal["LOWER", "UPPER", "NONE"] = "NONE",
    is_case_sensitive: Flag = 0,
    locale: str = "",
    stopwords: Strings = (),
) -> OnHost:
    minds_case = case_change_action != "NONE" or (stopwords and not is_case_sensitive)
    if minds_case and locale.replace("-", "_").split(".")[0].split("_")[0] not in ("", "C", "POSIX", "en"):
        raise g.invalid(f"changing case in the locale {locale!r:.60} is not supported", "use an English one")
    _expect_text(g, x)
    if x.shape[:-1] not in ((), (1,)) or not x.rank:
        raise g.facts.error(f"it takes one row of strings, and is given {x.type}")
    changes: dict[str, Callable[[str], str]] = {"LOWER": str.lower, "UPPER": str.upper, "NONE": str}
    key = changes["NONE" if is_case_sensitive else "LOWER"]
    stopped = g.kept("stopwords", lambda: set(map(key, stopwords)))

    def run(x: np.ndarray) -> np.ndarray:
        words = [word for word in x.flat if key(word) not in stopped] if stopped else x.flat
        kept = list(map(changes[case_change_action], words))
        return np.array(kept or [""], STRING).reshape(*x.shape[:-1], -1)

    return OnHost(run)


def _count_grams(
    x: np.ndarray, places: dict[Any, int], lengths: list[int], skips: int, width: int
) -> np.ndarray:
    """`places` knows a single word as itself, and a longer gram as a tuple."""
    rows = np.atleast_2d(x)
    counts, one = np.zeros((len(rows), width), np.float32), np.float32(1)
    if 1 in lengths:
        columns = np.fromiter(
            map(places.get, rows.ravel().tolist(), itertools.repeat(-1)), np.intp, rows.size
        )
        known = (columns >= 0).nonzero()[0]
        np.add.at(counts.reshape(-1), known // max(rows.shape[1], 1) * width + columns[known], one)
    longer = [length for length in lengths if length > 1]
    for row, words in enumerate(rows.tolist() if rows.size and longer else ()):
        found: list[int] = []
        for length in longer:
            for step in stoppable(range(1, min(skips + 1, len(words)) + 1)):
                grams = zip(*(words[at * step :] for at in range(length)), strict=False)
                found += [place for place in map(places.get, grams) if place is not None]
        np.add.at(counts[row], np.array(found, np.intp), one)
    return counts.reshape(*x.shape[:-1], width)


@importer("TfIdfVectorizer", runs="host", takes_containers=True)
def tf_idf_vectorizer(
    g: ImportContext,
    x: Value | Slot,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints = (),
    pool_strings: Strings = (),
    weights: Floats = (),
) -> tuple[Value, ...] | OnHost:
    def read_pool() -> tuple[dict[Any, int], list[int], int, np.ndarray]:
        pool: tuple[Any, ...] = pool_strings or pool_int64s
        bounds = [*ngram_counts, len(pool)]
        if sorted(bounds) != bounds or min(*bounds, *ngram_indexes, max_skip_count) < 0:
            raise g.invalid("its counts or indexes don't fit its pool")
        grams = [
            pool[at : at + n] for n in range(1, len(bounds)) for at in range(bounds[n - 1], bounds[n], n)
        ]
        lengths = sorted({len(gram) for gram in grams if min_gram_length <= len(gram) <= max_gram_length})
        places = dict(
            zip([gram[0] if len(gram) == 1 else gram for gram in grams], ngram_indexes, strict=True)
        )
        return places, lengths, max(ngram_indexes) + 1, np.array(weights or 1, np.float32)

    places, lengths, width, factors = g.kept("pool", read_pool)

    def run(x: np.ndarray) -> np.ndarray:
        if x.ndim not in (1, 2):
            raise InputError(f"it takes 1 or 2 axes, and is given {x.ndim}", remedy="give it rows of words")
        counts = _count_grams(x, places, lengths, max_skip_count, width)
        return counts if mode == "TF" else (counts if mode == "TFIDF" else counts > 0) * factors

    if isinstance(x, Slot):  # One function serves every number of words.
        return OnHost(run, [x.shape and (*x.shape[:-1], width)])
    g.expect_rank(x, 1, 2)
    return g.host(run, [x], [TensorType(FLOAT32, (*x.shape[:-1], width))], pure=False)
