"""Ops that Python computes: tables that follow from sizes, and rare ops without a kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tallow.ir.graph import Op
from tallow.ir.guards import SizeFacts
from tallow.ir.sizes import Dim, Shape, static
from tallow.ir.types import FLOAT64, TensorType
from tallow.ops.views import require_sizes

MAX_FLOAT32_TERMS = 4096


def for_sum_of(terms: int, x: np.ndarray) -> np.ndarray:
    """`x`, in float64 if NumPy is to add so many terms in a row that float32 would drift."""
    return x.astype(FLOAT64) if terms > MAX_FLOAT32_TERMS and x.dtype.kind == "f" else x


class Table(Op):
    """`function(*arguments)`, a tensor that depends on sizes alone. It is computed once per binding."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # Sizes, tuples of sizes, and other hashable values.
    dtype: np.dtype
    shape: Shape

    def infer(self, facts: SizeFacts) -> TensorType:
        require_sizes(facts, self.shape)
        return TensorType(self.dtype, self.shape)

    def reference(self) -> np.ndarray:
        return np.asarray(self.function(*self.arguments)).astype(self.dtype).reshape(static(self.shape))

    def flops(self, output: TensorType) -> Dim:
        return 0


class HostOp(Op):
    """`function(*inputs, *arguments)` in NumPy on every call, with outputs of known types.

    The function raises a TallowError for data that it can't take. Reports show it as a host step.
    """

    label: str
    function: Callable[..., Any]
    types: tuple[TensorType, ...]
    arguments: tuple[Any, ...] = ()  # Sizes among them arrive as ints.
    pure: bool = True  # False keeps it from being folded: for random numbers, and for slow work.

    @property
    def name(self) -> str:
        return self.label

    def is_foldable(self) -> bool:
        return self.pure

    def infer(self, facts: SizeFacts, *inputs: TensorType) -> tuple[TensorType, ...]:
        for output in self.types:
            require_sizes(facts, output.shape)
        return self.types

    def reference(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        with np.errstate(all="ignore"):
            results = self.function(*inputs, *self.arguments)
            results = results if isinstance(results, tuple) else (results,)
            pairs = zip(results, self.types, strict=True)
            return tuple(np.asarray(result).astype(type_.dtype, copy=False) for result, type_ in pairs)
