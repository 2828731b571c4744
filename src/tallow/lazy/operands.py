"""Turns what ops are given (tensors, arrays, Python's numbers) into operands of one dtype."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tallow.driver import pool
from tallow.driver.device import Device
from tallow.errors import InputError
from tallow.ir.types import BOOL, FLOAT64
from tallow.lazy import dtypes
from tallow.lazy.cells import Cell
from tallow.lazy.recipes import arithmetic
from tallow.lazy.recording import AnyCell, record

# NumPy and PyTorch take these for a Python number too, so (-inf) ** 0.5 is NaN here and +inf in ONNX's Pow.
_CHEAP_POWERS = {2: "square", 3: "cube", 0.5: "sqrt", -1: "reciprocal"}


def copied_to(kind: type[AnyCell], device: Device, data: Any, dtype: Any = None) -> AnyCell:
    """The copy is what lets a tensor be read later, whatever has become of `data` by then."""
    if dtype is not None or type(data) is not np.ndarray or data.dtype not in dtypes.SUPPORTED:
        data = dtypes.host_array(data, dtype)
    return kind((data.dtype, data.shape), device, (device.keep(pool.copy_of(data)), None))


def beside(x: AnyCell, other: Any) -> AnyCell:
    """`other` as a tensor, on the device of `x` unless it has one."""
    return other if isinstance(other, Cell) else copied_to(type(x), x._device, other)  # type: ignore


def number_or_tensor(x: Cell, other: Any) -> tuple[Any, Any]:
    """`other`, and its dtype or, for Python's int and float, its class."""
    kind = type(other)
    if kind is float or kind is int:
        return other, kind
    if kind is bool or isinstance(other, np.generic):
        return other, BOOL if kind is bool else dtypes.checked(other.dtype)
    other = beside(x, other)
    return other, other._type[0]


def in_dtype(operand: Any, dtype: np.dtype) -> Any:
    """Tensors are converted by the op that reads them."""
    return operand if isinstance(operand, Cell) else dtypes.number(operand, dtype)


def unary(name: str, x: AnyCell) -> AnyCell:
    dtype = dtypes.computed_in(arithmetic.OPERATIONS[name].promotion, x._type[0])
    return record((arithmetic.elementwise, name, dtype, False), x)


def binary(name: str, x: AnyCell, other: Any, is_swapped: bool = False) -> AnyCell:
    other, kind = (other, other._type[0]) if isinstance(other, Cell) else number_or_tensor(x, other)
    kinds = (kind, x._type[0]) if is_swapped else (x._type[0], kind)
    dtype = dtypes.computed_in(arithmetic.OPERATIONS[name].promotion, *kinds)
    if not isinstance(other, Cell | np.generic):
        if name in arithmetic.COMPARISONS and dtype.kind in "iu" and not _fits(other, dtype):
            other, dtype = math.inf if other > 0 else -math.inf, FLOAT64
        other = dtypes.number(other, dtype)
    return record((arithmetic.elementwise, name, dtype, is_swapped), x, other)


def _fits(number: int, dtype: np.dtype) -> bool:
    return bool(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max)


def power(x: AnyCell, exponent: Any) -> AnyCell:
    if type(exponent) in (int, float):
        if x._type[0].kind == "f" and exponent in _CHEAP_POWERS:
            return unary(_CHEAP_POWERS[exponent], x)
        if x._type[0].kind != "f" and type(exponent) is int and exponent < 0:
            raise InputError(
                "integers have no negative powers", remedy="convert them with .astype('float32')"
            )
    return binary("power", x, exponent)


def within(bound: int, dtype: np.dtype, *, is_lower: bool) -> int:
    """A bound that cuts nothing off may lie outside the integer `dtype`."""
    limits = np.iinfo(dtype)
    return max(bound, limits.min) if is_lower else min(bound, limits.max)
