"""What the operators of classic machine learning share: rows of features, scores and labels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from tallow.frontends.common.importers import Importer, Strings
from tallow.frontends.common.lowering import ImportContext, Inline, OnHost, Pattern
from tallow.frontends.common.slots import Slot
from tallow.frontends.common.steps import unique_name
from tallow.ir.formula import Term, scalar, where
from tallow.ir.graph import Value
from tallow.ir.types import FLOAT32, INT64, STRING, is_ordinary
from tallow.ops.builder import constant
from tallow.ops.compose.arithmetic import drop_axes, elementwise, reduce
from tallow.ops.movement import Gather
from tallow.ops.reductions import ArgReduce, Softmax

Transform = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
_NO_BYTES = bytearray()  # What it joins is writable.


def is_strings(x: Any) -> bool:
    """For an importer that takes containers. Only a call holds strings, unless they are constants."""
    return isinstance(x, Slot) or (isinstance(x, Value) and x.dtype == STRING)


def shape_with(x: Value | Slot, *more: int) -> list[Pattern | None]:
    """The shapes of an `OnHost` whose output has the axes of `x`, and then `more`."""
    return [None if x.shape is None else (*x.shape, *more)]


def strings_in(held: Any) -> list[str]:
    strings = held.ravel().tolist() if isinstance(held, np.ndarray) else [held]
    if not set(map(type, strings)) <= {str}:
        for odd in (each for each in strings if not isinstance(each, str)):
            raise TypeError(f"{odd!r:.60} is not a string")
    return strings


class Dictionary:
    """Gives each key's row of numbers. Rows are kept as bytes, which Python joins faster than it converts."""

    def __init__(self, keys: Iterable[Any], rows: np.ndarray, default: np.ndarray) -> None:
        """The last of equal keys counts."""
        data, size = rows.tobytes(), default.nbytes
        self._rows = {key: data[at * size : (at + 1) * size] for at, key in enumerate(keys)}
        self._default, self._dtype, self._shape = default.tobytes(), rows.dtype, rows.shape[1:]

    def look_up(self, keys: Iterable[Any], shape: tuple[int, ...]) -> np.ndarray:
        found = _NO_BYTES.join(map(self._rows.get, keys, itertools.repeat(self._default)))
        return np.ndarray(shape + self._shape, self._dtype, found)

    def look_up_known(self, keys: Iterable[Any], shape: tuple[int, ...]) -> np.ndarray:
        """Any other key raises KeyError."""
        return np.ndarray(shape + self._shape, self._dtype, _NO_BYTES.join(map(self._rows.__getitem__, keys)))


def expect_numbers(g: ImportContext, x: Any) -> None:
    if not isinstance(x, Value) or not is_ordinary(x.dtype):
        raise g.invalid("it takes a tensor of numbers")


def as_rows(g: ImportContext, x: Value, dtype: np.dtype = FLOAT32) -> Value:
    """[rows, features]. A vector is one row."""
    expect_numbers(g, x)
    g.expect_rank(x, 1, 2)
    return g.cast(g.with_rank(x, 2), dtype)


def matrix(g: ImportContext, name: str, numbers: np.ndarray, rows: int) -> np.ndarray:
    if rows < 1 or not len(numbers) or len(numbers) % rows:
        raise g.invalid(f"its {len(numbers):,} {name} don't make {rows:,} rows")
    return numbers.reshape(rows, -1)


def _probit(p: Term) -> Term:
    """With Winitzki's approximation of the inverse of erf, which onnxruntime and ONNX's reference use."""
    x = 2 * p - 1
    log = scalar("log", (1 - x) * (1 + x))
    middle = 2 / (math.pi * 0.147) + 0.5 * log
    size = scalar("sqrt", 2 * (scalar("sqrt", middle * middle - log / 0.147) - middle))
    return where(x < 0, -size, size)


def _softmax_zero(g: ImportContext, scores: Value) -> Value:
    """Scores of zero stay zero, and have no share."""
    peaks = reduce(g, "max", g.pointwise(lambda x: where(abs(x) <= 1e-7, -math.inf, x), scores), [1])
    shares = g.pointwise(lambda x, peak: where(abs(x) <= 1e-7, 0, scalar("exp", x - peak)), scores, peaks)
    return elementwise(g, "div", shares, reduce(g, "sum", shares, [1]))


def transformed(g: ImportContext, scores: Value, transform: str) -> Value:
    match transform:
        case "LOGISTIC":
            return elementwise(g, "sigmoid", scores)
        case "PROBIT":
            return g.pointwise(_probit, scores)
        case "SOFTMAX":
            return g.apply(Softmax(1), scores)
        case "SOFTMAX_ZERO":
            return _softmax_zero(g, scores)
    return scores


def both_classes(g: ImportContext, score: Value, total: float) -> Value:
    """From the column of the second class's score: `total` less it, and the score itself."""
    return g.concat([g.pointwise(lambda x: total - x if total else -x, score), score], 1)


def label_above(g: ImportContext, score: Value, threshold: float, labels: np.ndarray) -> Value:
    """The second label where a column of scores is above `threshold`, and elsewhere the first."""
    first, second = (constant(label, INT64) for label in labels)
    return g.pointwise(lambda x, a, b: where(x > threshold, b, a), drop_axes(g, score, [1]), first, second)


def best_label(g: ImportContext, scores: Value, labels: np.ndarray) -> Value:
    best = drop_axes(g, g.apply(ArgReduce("max", 1), scores), [1])
    return best if (labels == np.arange(len(labels))).all() else g.apply(Gather(0), constant(labels), best)


def _label_names(g: ImportContext, numbers: Value, *, names: Strings) -> OnHost:
    return OnHost(np.array(names, STRING).take, shape_with(numbers), converts=True)


_LABEL_NAMES = Importer(_label_names, "host", note="", takes_containers=False)


def with_named_labels(g: ImportContext, numbered: str) -> Inline | None:
    """For a classifier whose labels are strings: itself with numbers for labels, and then a lookup.

    `numbered` is its attribute for labels that are integers.
    """
    step, attributes = g.step, dict(g.step.attributes)
    names = attributes.pop("classlabels_strings", ())
    if bool(names) == bool(len(attributes.get(numbered, ()))):
        raise g.invalid(f"it needs either classlabels_strings or {numbered}")
    if not names:
        return None
    attributes[numbered], number = np.arange(len(names)), unique_name("label")
    classifier = step._replace(outputs=(number, *step.outputs[1:]), attributes=attributes)
    lookup = step._replace(
        importer=_LABEL_NAMES,
        inputs=(number,),
        reads=(number,),
        outputs=step.outputs[:1],
        attributes={"names": names},
    )
    return Inline([classifier, lookup] if g.wants(0) else [classifier], {})
