"""Ops on strings, which are arrays of Python objects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from tallow.frontends.common.importers import Flag, Floats, Ints, Strings
from tallow.frontends.common.lowering import ImportContext, OnHost
from tallow.frontends.onnx.registry import importer
from tallow.ir.graph import Value
from tallow.ir.types import FLOAT32, STRING, TensorType
from tallow.support.checkpoints import stoppable


def _expect_text(g: ImportContext, *inputs: Value) -> None:
    if any(x.dtype != STRING for x in inputs):
        raise g.invalid(f"it takes strings, and is given {', '.join(str(x.type) for x in inputs)}")


@importer("StringConcat", runs="host")
def string_concat(g: ImportContext, a: Value, b: Value) -> OnHost:
    _expect_text(g, a, b)
    return OnHost(lambda a, b: np.asarray(a + b, STRING))


@importer("StringSplit", runs="host")
def string_split(g: ImportContext, x: Value, *, delimiter: str = "", maxsplit: int = -1) -> OnHost:
    _expect_text(g, x)

    def run(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        parts = [text.split(delimiter or None, maxsplit) for text in x.flat]
        most = max(map(len, parts), default=0)
        padded = np.array([each + [""] * (most - len(each)) for each in parts], STRING)
        return padded.reshape(*x.shape, most), np.array(list(map(len, parts)), np.int64).reshape(x.shape)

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
        kept = [changes[case_change_action](word) for word in x.flat if key(word) not in stopped]
        return np.array(kept or [""], STRING).reshape(*x.shape[:-1], -1)

    return OnHost(run)


def _count_grams(
    x: np.ndarray, places: dict[tuple, int], lengths: list[int], skips: int, width: int
) -> np.ndarray:
    rows = np.atleast_2d(x)
    counts = np.zeros((len(rows), width), np.float32)
    for row, words in enumerate(rows.tolist() if rows.size else ()):
        found: list[int] = []
        for length in lengths:
            for step in stoppable(range(1, min(skips + 1, len(words)) + 1 if length > 1 else 2)):
                grams = zip(*(words[at * step :] for at in range(length)), strict=False)
                found += [place for place in map(places.get, grams) if place is not None]
        np.add.at(counts[row], np.array(found, np.intp), np.float32(1))
    return counts.reshape(*x.shape[:-1], width)


@importer("TfIdfVectorizer", runs="host")
def tf_idf_vectorizer(
    g: ImportContext,
    x: Value,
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
) -> tuple[Value, ...]:
    g.expect_rank(x, 1, 2)

    def read_pool() -> tuple[dict[tuple, int], list[int], int, np.ndarray]:
        pool: tuple[Any, ...] = pool_strings or pool_int64s
        bounds = [*ngram_counts, len(pool)]
        if sorted(bounds) != bounds or min(*bounds, *ngram_indexes, max_skip_count) < 0:
            raise g.invalid("its counts or indexes don't fit its pool")
        grams = [
            pool[at : at + n] for n in range(1, len(bounds)) for at in range(bounds[n - 1], bounds[n], n)
        ]
        lengths = sorted({len(gram) for gram in grams if min_gram_length <= len(gram) <= max_gram_length})
        places = dict(zip(grams, ngram_indexes, strict=True))
        return places, lengths, max(ngram_indexes) + 1, np.array(weights or 1, np.float32)

    places, lengths, width, factors = g.kept("pool", read_pool)

    def run(x: np.ndarray) -> np.ndarray:
        counts = _count_grams(x, places, lengths, max_skip_count, width)
        return counts if mode == "TF" else (counts if mode == "TFIDF" else counts > 0) * factors

    return g.host(run, [x], [TensorType(FLOAT32, (*x.shape[:-1], width))], pure=False)
