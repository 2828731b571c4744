"""PyTorch's rules for the dtypes and axes of operands."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.pytorch.aten import Meta
from tallow.frontends.pytorch.registry import Number
from tallow.ir.graph import Value
from tallow.ir.types import BOOL, FLOAT32, INT64, is_half
from tallow.ops.builder import constant

T = TypeVar("T")
Scalar: TypeAlias = Number | float
Operand: TypeAlias = Value | Number | float

UINT8 = np.dtype(np.uint8)
_CATEGORIES = {"b": 0, "i": 1, "u": 1, "f": 2}
_OF_NUMBERS = (BOOL, INT64, FLOAT32)


def wide(dtype: np.dtype) -> np.dtype:
    return FLOAT32 if is_half(dtype) else dtype


def result_dtype(g: ImportContext) -> np.dtype:
    """The one in which to compute what PyTorch declares as the node's first result."""
    return wide(meta_of(g, g.step.outputs[0]).dtype)


def meta_of(g: ImportContext, name: str) -> Meta:
    found: Meta = g.step.attributes["metas"][name]
    return found


def _strength_and_dtype(x: Operand) -> tuple[int, np.dtype]:
    if isinstance(x, Value):
        return 2 if x.rank else 1, x.dtype
    category = _CATEGORIES[x.value.dtype.kind] if isinstance(x, Number) else (bool, int, float).index(type(x))
    return 0, _OF_NUMBERS[category]


def promoted(*operands: Operand) -> np.dtype:
    """Of the highest category, as wide as its tensors with axes are, or else those without."""
    typed = [_strength_and_dtype(x) for x in operands]
    ranks = [(_CATEGORIES[dtype.kind], strength) for strength, dtype in typed]
    deciding = [dtype for (_, dtype), rank in zip(typed, ranks, strict=True) if rank == max(ranks)]
    return functools.reduce(np.promote_types, deciding)


def tensor(g: ImportContext, x: Operand, dtype: np.dtype) -> Value:
    if isinstance(x, Value | Number):
        return g.cast(x if isinstance(x, Value) else x.value, dtype)
    with np.errstate(all="ignore"):
        return constant(np.asarray(x).astype(dtype))


def unified(g: ImportContext, *operands: Operand) -> list[Value]:
    dtype = promoted(*operands)
    return [tensor(g, x, dtype) for x in operands]


def floating(g: ImportContext, *operands: Operand) -> list[Value]:
    """For ops that make floats of integers."""
    dtype = promoted(*operands)
    if dtype.kind != "f":
        dtype = result_dtype(g) if result_dtype(g).kind == "f" else FLOAT32
    return [tensor(g, x, dtype) for x in operands]


def countable(g: ImportContext, x: Value) -> Value:
    """Bools as bytes, for primitives that only take numbers."""
    return g.cast(x, UINT8) if x.dtype == BOOL else x


def with_axis(g: ImportContext, x: Value, dim: int) -> tuple[Value, int]:
    """PyTorch lets a tensor of no axes stand for a vector. The caller's result gets its rank back later."""
    x = g.with_rank(x, max(x.rank, 1))
    return x, g.axis(dim, x.rank)


def axes_of(g: ImportContext, x: Value, dims: int | Sequence[int] | None) -> list[int]:
    """None and an empty list mean all."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    axes = g.axes(listed, max(x.rank, 1))
    return axes if x.rank else []


def per_axis(given: Sequence[T], count: int) -> tuple[T, ...]:
    return tuple(given) * count if len(given) == 1 else tuple(given)


def moved(g: ImportContext, x: Value, source: int, target: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source]
    return g.transpose(x, [*order[:target], source, *order[target:]])
