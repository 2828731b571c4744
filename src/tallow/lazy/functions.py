"""Array functions under NumPy's names. Each takes tensors, or anything that `tallow.tensor` does."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tallow.errors import InputError
from tallow.lazy import dtypes, operands
from tallow.lazy.arguments import also_named, axis_of, or_dim, whole
from tallow.lazy.creation import as_tensor, tensor
from tallow.lazy.recipes import arithmetic, shapes
from tallow.lazy.recording import record
from tallow.lazy.tensors import Tensor


def together(*given: Any) -> list[Any]:
    """All as tensors, on the device of the first that is one already. None stays None."""
    for anchor in given:
        if isinstance(anchor, Tensor):
            return [each if each is None else operands.beside(anchor, each) for each in given]
    return [each if each is None else tensor(each) for each in given]


def _method(name: str) -> Callable[..., Tensor]:
    method = getattr(Tensor, name)

    def function(x: Any, /, *arguments: Any, **keywords: Any) -> Tensor:
        result: Tensor = method(as_tensor(x), *arguments, **keywords)
        return result

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`x.{name}(...)`."
    return function


abs, exp, log, sqrt, rsqrt, sin, cos = map(_method, ("abs", "exp", "log", "sqrt", "rsqrt", "sin", "cos"))
tanh, sigmoid, erf, relu, clip = map(_method, ("tanh", "sigmoid", "erf", "relu", "clip"))
sum, mean, prod, max, min, var, std = map(_method, ("sum", "mean", "prod", "max", "min", "var", "std"))
argmax, argmin, softmax, log_softmax = map(_method, ("argmax", "argmin", "softmax", "log_softmax"))
reshape, permute, broadcast_to, narrow = map(_method, ("reshape", "permute", "broadcast_to", "narrow"))


def _symmetric(name: str, a: Any, b: Any) -> Tensor:
    is_swapped = not isinstance(a, Tensor) and (isinstance(b, Tensor) or type(a) in (int, float))
    return operands.binary(name, as_tensor(b if is_swapped else a), a if is_swapped else b, is_swapped)


def maximum(a: Any, b: Any) -> Tensor:
    return _symmetric("maximum", a, b)


def minimum(a: Any, b: Any) -> Tensor:
    return _symmetric("minimum", a, b)


def matmul(a: Any, b: Any) -> Tensor:
    return record((arithmetic.matmul,), *together(a, b))


def where(condition: Any, yes: Any, no: Any) -> Tensor:
    anchors = [each for each in (condition, yes, no) if isinstance(each, Tensor)]
    condition = operands.beside(anchors[0], condition) if anchors else tensor(condition)
    (yes, first), (no, second) = (operands.number_or_tensor(condition, each) for each in (yes, no))
    dtype = dtypes.common(first, second)
    return record(
        (arithmetic.where, dtype), condition, *(operands.in_dtype(each, dtype) for each in (yes, no))
    )


def _parts(name: str, given: Iterable[Any]) -> tuple[list[Tensor], np.dtype]:
    parts = together(*given) if isinstance(given, Iterable) else []
    if not parts or any(part is None for part in parts):
        raise InputError(f"there are no tensors to {name}", remedy="give a list of one or more tensors")
    found = {part._type[0] for part in parts}
    return parts, found.pop() if len(found) == 1 else np.result_type(*found)


@or_dim
def concat(tensors: Iterable[Any], axis: int = 0) -> Tensor:
    parts, dtype = _parts("concat", tensors)
    return record((shapes.concat, axis_of(axis, len(parts[0]._type[1])), dtype), *parts)


@or_dim
def stack(tensors: Iterable[Any], axis: int = 0) -> Tensor:
    parts, dtype = _parts("stack", tensors)
    return record((shapes.stack, axis_of(axis, parts[0].ndim + 1), dtype), *parts)


def take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    """Without an axis, from the flattened `x`. A negative index counts from the end."""
    x = as_tensor(x).flatten() if axis is None else as_tensor(x)
    result: Tensor = x[(*[slice(None)] * axis_of(axis or 0, x.ndim), indices)]
    return result


@also_named(k="diagonal")
def tril(x: Any, diagonal: int = 0) -> Tensor:
    return record((shapes.triangle, "tril"), as_tensor(x), np.int64(whole(diagonal, "the diagonal")))


@also_named(k="diagonal")
def triu(x: Any, diagonal: int = 0) -> Tensor:
    return record((shapes.triangle, "triu"), as_tensor(x), np.int64(whole(diagonal, "the diagonal")))
