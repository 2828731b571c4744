"""Maps, which are Python dicts: a classifier's scores by label, and features by name."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np

from tallow.errors import InputError, over_limit
from tallow.frontends.common.importers import Ints, Strings
from tallow.frontends.common.limits import MAX_COLUMNS
from tallow.frontends.common.lowering import ImportContext, OnHost
from tallow.frontends.common.slots import Slot
from tallow.frontends.onnx.importers.ml_shared import expect_numbers
from tallow.frontends.onnx.registry import ML, importer
from tallow.ir.graph import Value
from tallow.ir.guards import equal
from tallow.ir.size_program import compiled
from tallow.ir.types import FLOAT32, INT64, STRING

_MAX_WRITTEN_LABELS = 64


def _keys(g: ImportContext, strings: Strings, integers: Ints) -> Strings | Ints:
    if bool(strings) == bool(integers):
        raise g.invalid("it needs one list of keys, of either strings or integers")
    return strings or integers


def _value_dtype(g: ImportContext, x: Any) -> np.dtype:
    if not isinstance(x, Slot) or x.is_tensor:
        raise g.invalid("it takes a map")
    return FLOAT32 if x.dtype is None else x.dtype


def _dict_maker(labels: Strings | Ints) -> Callable[[Iterable[tuple]], list[dict[Any, float]]]:
    """Python builds a dict that is written out three times as fast. The labels stay out of the source."""
    if len(labels) > _MAX_WRITTEN_LABELS:
        return lambda rows: list(map(dict, map(zip, itertools.repeat(labels), rows)))
    pairs = ", ".join(f"key{at}: x{at}" for at in range(len(labels)))
    names = "".join(f"x{at}, " for at in range(len(labels)))
    keys = {f"key{at}": label for at, label in enumerate(labels)}
    return compiled(f"def program(rows): return [{{{pairs}}} for {names} in rows]", keys)


@importer("ZipMap", domain=ML, runs="host")
def zip_map(
    g: ImportContext, x: Value, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()
) -> OnHost:
    labels = _keys(g, classlabels_strings, classlabels_int64s)
    expect_numbers(g, x)
    g.expect_rank(x, 1, 2)
    g.facts.require(
        equal(x.shape[-1], len(labels)), "it has {} labels, and is given {}", len(labels), x.shape
    )

    make = g.kept("dicts", lambda: _dict_maker(labels))
    return OnHost(lambda x: make(zip(*x.reshape(-1, len(labels)).T.tolist(), strict=True)), converts=True)


@importer("DictVectorizer", domain=ML, runs="host", takes_containers=True)
def dict_vectorizer(
    g: ImportContext, x: Any, *, int64_vocabulary: Ints = (), string_vocabulary: Strings = ()
) -> OnHost:
    vocabulary, dtype = _keys(g, string_vocabulary, int64_vocabulary), _value_dtype(g, x)
    columns: dict[Any, list[int]] = {}
    for column, key in enumerate(vocabulary):
        columns.setdefault(key, []).append(column)

    def run(features: dict[Any, Any]) -> np.ndarray:
        row = np.full(len(vocabulary), "" if dtype == STRING else 0, dtype)
        for key, value in features.items():
            if isinstance(key, str) != bool(string_vocabulary):
                raise TypeError(f"the key {key!r:.60} is not of its vocabulary's type")
            for column in columns.get(key, ()):
                row[column] = value
        return row[None]

    return OnHost(run, [(1, len(vocabulary))])


def _as_text(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:f}"


def _as_integer(value: float | str) -> int:
    return (
        int(value)
        if not isinstance(value, str) or value.strip().lstrip("+-").isdigit()
        else int(float(value))
    )


_CASTS: dict[str, tuple[Any, np.dtype, Any]] = {
    "TO_FLOAT": (float, FLOAT32, 0),
    "TO_INT64": (_as_integer, INT64, 0),
    "TO_STRING": (_as_text, STRING, "0.f"),
}


@importer("CastMap", domain=ML, runs="host", takes_containers=True)
def cast_map(
    g: ImportContext,
    x: Any,
    *,
    cast_to: Literal["TO_FLOAT", "TO_STRING", "TO_INT64"] = "TO_FLOAT",
    map_form: Literal["DENSE", "SPARSE"] = "DENSE",
    max_map: int = 1,
) -> OnHost:
    """A dense map gives its values in the order of their keys. In a sparse one the keys are columns."""
    _value_dtype(g, x)
    if map_form == "SPARSE" and max_map < 1:
        raise g.invalid(f"max_map is {max_map}")
    if map_form == "SPARSE" and max_map > MAX_COLUMNS:
        raise over_limit(f"max_map is {max_map:,}", MAX_COLUMNS)
    cast, dtype, padding = _CASTS[cast_to]

    def run(entries: dict[int, Any]) -> np.ndarray:
        if map_form == "DENSE":
            return np.array([[cast(value) for _, value in sorted(entries.items())]], dtype)
        if min(entries, default=0) < 0:
            raise InputError(f"the key {min(entries)} is negative", remedy="use keys from 0 up")
        row = np.full((1, max_map), padding, dtype)
        for key, value in entries.items():
            row[0, key : key + 1] = cast(value)
        return row

    return OnHost(run, [(1, max_map if map_form == "SPARSE" else None)])
