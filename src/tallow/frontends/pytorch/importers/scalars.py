"""Sizes and other Python numbers, and the checks that PyTorch makes of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tallow.errors import InputError
from tallow.frontends.common.lowering import ImportContext, OnHost
from tallow.frontends.pytorch.operands import Scalar, result_dtype, tensor
from tallow.frontends.pytorch.registry import Number, importer
from tallow.frontends.pytorch.size_conditions import holds, show
from tallow.ir import sizes
from tallow.ir.formula import Term, scalar, where
from tallow.ir.graph import Value
from tallow.ir.guards import Condition, at_least, differ, equal
from tallow.ir.sizes import Dim
from tallow.ir.types import BOOL, FLOAT64, INT64
from tallow.ops.builder import constant
from tallow.ops.compose.arithmetic import floor_divide_term

_MAX_EXPONENT = 64
_RESIZE = "give sizes that the model was exported for, or export it with other examples or dynamic_shapes"


def trunc_term(x: Term) -> Term:
    return where(x < 0, scalar("ceil", x), scalar("floor", x))


_ON_SIZES: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "floordiv": sizes.floor_div,
    "mod": operator.mod,
    "sym_max": sizes.maximum,
    "sym_min": sizes.minimum,
    "abs": lambda x: sizes.maximum(x, -x),
    **dict.fromkeys(["pos", "trunc", "floor", "ceil", "round", "sym_int"], lambda x: x),
}
_CONDITIONS: dict[str, Callable[[Dim, Dim], Condition]] = {
    "eq": equal,
    "ne": differ,
    "ge": at_least,
    "le": lambda a, b: at_least(b, a),
    "gt": lambda a, b: at_least(a, b + 1),
    "lt": lambda a, b: at_least(b, a + 1),
}
_TERMS: dict[str, Callable[..., Term]] = {
    **{
        name: getattr(operator, name)
        for name in ["add", "sub", "mul", "neg", "abs", "truediv", "lt", "le", "gt", "ge", "and_", "or_"]
    },
    "eq": Term.equals,
    "ne": lambda a, b: ~a.equals(b),
    "floordiv": floor_divide_term,
    "mod": lambda a, b: scalar("mod", a, b),
    "pow": lambda a, b: scalar("pow", a, b),
    "lshift": lambda a, b: scalar("shl", a, b),
    "rshift": lambda a, b: scalar("shr", a, b),
    "sym_max": lambda a, b: scalar("max", a, b),
    "sym_min": lambda a, b: scalar("min", a, b),
    "sym_not": lambda x: ~x.cast(BOOL),
    "sym_sqrt": lambda x: scalar("sqrt", x),
    "sym_log2": lambda x: scalar("log", x) / math.log(2),
    "trunc": trunc_term,
    "sym_int": trunc_term,
    **{name: lambda x, name=name: scalar(name, x) for name in ("floor", "ceil", "round")},  # type: ignore[misc]
    **dict.fromkeys(["pos", "sym_float"], lambda x: x),
}


def _kind(x: Scalar) -> str:
    return x.value.dtype.kind if isinstance(x, Number) else np.asarray(x).dtype.kind


def _size(g: ImportContext, x: Any) -> Dim:
    return g.dim(x.value) if isinstance(x, Number) else x


def _arithmetic(name: str) -> Callable[..., Value]:
    def compute(g: ImportContext, a: Scalar, b: Scalar | None = None) -> Value:
        given = [a] if b is None else [a, b]
        kinds = set(map(_kind, given))
        if kinds == {"i"}:
            if name in _ON_SIZES:
                return g.sizes(_ON_SIZES[name](*(_size(g, x) for x in given)))
            if name in _CONDITIONS and all(g.is_known(x.value) for x in given if isinstance(x, Number)):
                return constant(g.facts.decide(_CONDITIONS[name](*(_size(g, x) for x in given))))
            if name == "pow" and isinstance(b, int) and 0 <= b <= _MAX_EXPONENT:
                return g.sizes(sizes.product([_size(g, a)] * b))
        is_float = "f" in kinds or name in ("truediv", "sym_sqrt", "sym_log2", "sym_float")
        dtype = FLOAT64 if is_float else BOOL if kinds == {"b"} and name.endswith("_") else INT64
        return g.pointwise(_TERMS[name], *(tensor(g, x, dtype) for x in given))

    return compute


for _name in _TERMS:
    importer(_name, namespace="operator")(_arithmetic(_name))


@importer("sym_sum", namespace="operator")
def sym_sum(g: ImportContext, terms: list[Dim]) -> Value:
    return g.sizes(sum(terms))


@importer("sym_ite", namespace="operator")
def sym_ite(g: ImportContext, condition: Scalar, yes: Scalar, no: Scalar) -> Value:
    return g.pointwise(where, tensor(g, condition, BOOL), *(tensor(g, x, result_dtype(g)) for x in (yes, no)))


@importer("sym_size.int size.int")
def size(g: ImportContext, x: Value, dim: int) -> Value:
    return g.sizes(x.shape[g.axis(dim, x.rank)])


@importer("sym_numel numel")
def numel(g: ImportContext, x: Value) -> Value:
    return g.sizes(x.type.size)


@importer("item _local_scalar_dense is_nonzero")
def item(g: ImportContext, x: Value) -> Value:
    return g.reshape(x, ())


def _check(truth: np.ndarray, message: str) -> tuple[()]:
    if not truth.all():
        raise InputError(message[:500], remedy=_RESIZE)
    return ()


@importer("_assert_scalar _assert_async.msg _assert_async")
def check(g: ImportContext, truth: Value | Scalar, message: str = "an assertion fails") -> OnHost | tuple[()]:
    value = tensor(g, truth, BOOL)
    if g.is_known(value):
        return _check(g.array(value), message)
    return OnHost(lambda array: _check(array, message))


@importer("require", namespace="tallow")
def require(
    g: ImportContext, condition: Any, inputs: list[Value | Number], axes: list[int | None]
) -> tuple[()]:
    """`condition` is over each input's size on its one of `axes`, or over the input if it is a number."""
    given = [
        g.dim(x.value) if isinstance(x, Number) else x.shape[axis or 0]
        for x, axis in zip(inputs, axes, strict=True)
    ]
    cause = "the model was exported only for {}, and those sizes are {}"
    met = differ(sizes.call(holds, condition, *given), 0)
    g.facts.require(met, cause, show(condition)[:500], tuple(given), remedy=_RESIZE)
    return ()
