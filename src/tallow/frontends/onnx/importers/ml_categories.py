"""Encoders of labels and categories."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tallow.errors import InputError
from tallow.frontends.common.importers import NO_FLOATS, NO_INTS, Flag, FloatArray, IntArray, Strings
from tallow.frontends.common.lowering import ImportContext, OnHost
from tallow.frontends.onnx.importers.ml_shared import (
    Dictionary,
    expect_numbers,
    is_strings,
    shape_with,
    strings_in,
)
from tallow.frontends.onnx.registry import ML, importer
from tallow.ir.formula import where
from tallow.ir.graph import Value
from tallow.ir.types import FLOAT32, INT64, STRING, TensorType
from tallow.ops.builder import constant
from tallow.ops.compose.slicing import arange
from tallow.ops.movement import Gather

_MAX_SPARE_ENTRIES = 2**16  # In a table that has an entry for every integer between two keys.
_MAX_LISTED_CATEGORIES = 256
Finder = Callable[[np.ndarray], np.ndarray]


def _translator(keys: np.ndarray, rows: np.ndarray, default: np.ndarray) -> Finder:
    dictionary = Dictionary(keys.tolist(), rows, default)
    return lambda x: dictionary.look_up(strings_in(x), x.shape)


def _expect_keys(g: ImportContext, x: Any, keys: np.ndarray) -> None:
    if is_strings(x) != (keys.dtype == STRING):
        kind = "strings" if keys.dtype == STRING else "numbers"
        raise g.invalid(f"its keys are {kind}, and its input is not")


def _finder(g: ImportContext, x: Any, keys: np.ndarray) -> Finder:
    """Gives each element's position among `keys`, or -1. The last of equal keys counts, and NaN finds NaN."""
    if keys.dtype == STRING:
        return _translator(keys, np.arange(len(keys)), np.array(-1))
    expect_numbers(g, x)
    order = keys.argsort(kind="stable")
    ordered = keys[order]

    def find_numbers(x: np.ndarray) -> np.ndarray:
        at = ordered.searchsorted(x, "right") - 1
        nearest = ordered[at]
        return np.where((nearest == x) | ((nearest != nearest) & (x != x)), order[at], -1)

    return find_numbers


def _lookup(g: ImportContext, x: Any, keys: np.ndarray, values: np.ndarray, default: Any) -> Any:
    if len(keys) != len(values) or not len(keys):
        raise g.invalid(f"it has {len(keys):,} keys and {len(values):,} values")
    _expect_keys(g, x, keys)
    table = np.append(values, np.array([default], values.dtype))
    if keys.dtype == STRING != values.dtype:
        return OnHost(_translator(keys, values, table[-1:]), shape_with(x))
    find = _finder(g, x, keys)

    def run(x: np.ndarray) -> np.ndarray:
        return table[find(x).ravel()].reshape(x.shape)

    if STRING in (keys.dtype, values.dtype):
        return OnHost(run, shape_with(x), converts=keys.dtype != STRING)
    low, high = (int(keys.min()), int(keys.max())) if x.dtype.kind == keys.dtype.kind == "i" else (0, 2**63)
    if high - low > max(4 * len(keys), _MAX_SPARE_ENTRIES):
        return g.host(run, [x], [TensorType(table.dtype, x.shape)])
    dense = np.append(run(low + np.arange(high - low + 1)), table[-1:])
    places = g.pointwise(
        lambda x, low, high: where((x >= low) & (x <= high), x - low, -1),
        g.cast(x, INT64),
        constant(low, INT64),
        constant(high, INT64),
    )
    return g.apply(Gather(0), constant(dense), places)


def _either_way(
    g: ImportContext, x: Any, strings: Strings, numbers: np.ndarray, defaults: tuple[str, int]
) -> Any:
    if is_strings(x):
        return _lookup(g, x, np.array(strings, STRING), numbers, defaults[1])
    return _lookup(g, x, numbers, np.array(strings, STRING), defaults[0])


def _only(g: ImportContext, role: str, *choices: Any) -> np.ndarray:
    arrays = [np.array(each, STRING) if isinstance(each, tuple) else each for each in choices]
    given = [each.data.ravel() if isinstance(each, Value) else each for each in arrays if each is not None]
    if sum(bool(len(each)) for each in given) != 1:
        raise g.invalid(f"it needs exactly one list of {role}")
    return max(given, key=len)


@importer(
    "LabelEncoder",
    domain=ML,
    note="a host step unless the keys are integers that lie close together",
    takes_containers=True,
)
def label_encoder(
    g: ImportContext,
    x: Any,
    *,
    classes_strings: Strings = (),
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Value | None = None,
    keys_floats: FloatArray = NO_FLOATS,
    keys_int64s: IntArray = NO_INTS,
    keys_strings: Strings = (),
    keys_tensor: Value | None = None,
    values_floats: FloatArray = NO_FLOATS,
    values_int64s: IntArray = NO_INTS,
    values_strings: Strings = (),
    values_tensor: Value | None = None,
) -> Any:
    if classes_strings:
        return _either_way(
            g, x, classes_strings, np.arange(len(classes_strings)), (default_string, default_int64)
        )
    keys = _only(g, "keys", keys_floats, keys_int64s, keys_strings, keys_tensor)
    values = _only(g, "values", values_floats, values_int64s, values_strings, values_tensor)
    default = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    if default_tensor is not None:
        if default_tensor.type.size != 1 or default_tensor.dtype != values.dtype:
            raise g.invalid(f"its default is {default_tensor.type}, and its values are {values.dtype}")
        default = default_tensor.data.item()
    if g.opset < 4 and len(keys) == len(values):
        # As in onnxruntime, the first of equal keys counts and NaN gets the default. Exports count on it.
        keys, values = keys[::-1], np.where(keys == keys, values, np.array(default, values.dtype))[::-1]
    return _lookup(g, x, keys, values, default)


@importer("CategoryMapper", domain=ML, runs="host", takes_containers=True)
def category_mapper(
    g: ImportContext,
    x: Any,
    *,
    cats_int64s: IntArray,
    cats_strings: Strings,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Any:
    return _either_way(g, x, cats_strings, cats_int64s, (default_string, default_int64))


@importer(
    "OneHotEncoder",
    domain=ML,
    note="a host step for strings, and to refuse unknown categories",
    takes_containers=True,
)
def one_hot_encoder(
    g: ImportContext, x: Any, *, cats_int64s: IntArray = NO_INTS, cats_strings: Strings = (), zeros: Flag = 1
) -> Value | OnHost:
    categories = _only(g, "categories", cats_int64s, cats_strings)
    _expect_keys(g, x, categories)
    find, count = _finder(g, x, categories), len(categories)

    def places(x: np.ndarray) -> np.ndarray:
        found = find(x if x.dtype.hasobject else np.trunc(x))
        if not zeros and (found < 0).any():
            cause = f"{x[found < 0].tolist()[0]!r:.60} is not one of its categories"
            raise InputError(cause, remedy="feed known categories, or export it to ignore unknown ones")
        return found

    def encode(x: np.ndarray) -> np.ndarray:
        found, result = places(x).ravel(), np.zeros((x.size, count), FLOAT32)
        result[np.arange(x.size), found] = found >= 0
        return result.reshape(*x.shape, count)

    def encode_by_rows(x: np.ndarray) -> np.ndarray:
        try:
            return rows.look_up_known(x.ravel().tolist(), x.shape)
        except (KeyError, AttributeError):
            return rows.look_up(strings_in(x), x.shape) if zeros else encode(x)

    if is_strings(x) and count <= _MAX_LISTED_CATEGORIES:
        rows = Dictionary(categories.tolist(), np.eye(count, dtype=FLOAT32), np.zeros(count, FLOAT32))
        return OnHost(encode_by_rows, shape_with(x, count))
    if is_strings(x):
        return OnHost(encode, shape_with(x, count))
    column = g.reshape(x, (*x.shape, 1))
    if zeros and len(np.unique(categories)) == count:
        return g.pointwise(
            lambda x, each: (x.equals(x) & each.equals(x.cast(INT64))).cast(FLOAT32),
            column,
            constant(categories),
        )
    (found,) = g.host(places, [column], [TensorType(INT64, column.shape)])
    return g.pointwise(lambda found, each: found.equals(each).cast(FLOAT32), found, arange(g, count))
