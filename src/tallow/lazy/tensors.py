"""The Tensor class."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from tallow.driver import registry
from tallow.driver.device import Device
from tallow.errors import InputError, ShapeError
from tallow.lazy import dtypes, evaluation, operands, trees
from tallow.lazy.arguments import (
    also_named,
    axes_of,
    axis_of,
    listed,
    open_shape,
    or_dim,
    positive,
    shape_of,
    spread,
    whole,
)
from tallow.lazy.cells import Cell
from tallow.lazy.indexing import indexed
from tallow.lazy.recipes import arithmetic, shapes
from tallow.lazy.recording import record
from tallow.lazy.tapes import TEMPORARY_REFERENCES

Axes = int | Sequence[int] | None


def _binary(name: str) -> tuple[Callable[[Tensor, Any], Tensor], Callable[[Tensor, Any], Tensor]]:
    """The operator, and its reflection."""
    return (lambda x, y: operands.binary(name, x, y)), (lambda x, y: operands.binary(name, x, y, True))


def _equality(name: str) -> Callable[[Tensor, Any], Any]:
    def compare(x: Tensor, other: Any) -> Any:
        is_data = isinstance(other, int | float | list | tuple) or hasattr(other, "__array__")
        return operands.binary(name, x, other) if is_data else NotImplemented

    return compare


def _unary(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: operands.unary(name, x)


def _reduction(kind: str) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return record((arithmetic.reduce, kind, tuple(sorted(axes_of(axis, x.ndim))), bool(keepdims)), x)

    reduce.__name__ = reduce.__qualname__ = kind
    # With `dim`, PyTorch's max and min give positions too. Code that unpacks them must not run.
    if kind in ("max", "min"):
        return reduce
    aliased = or_dim(reduce)

    @functools.wraps(reduce)
    def with_dim(*positional: Any, **named: Any) -> Tensor:
        if "dim" in named and kind in ("sum", "mean") and not listed(named["dim"]):
            named["dim"] = None  # To PyTorch no axes are all of them. To NumPy they are none.
        return aliased(*positional, **named) if named else reduce(*positional)

    return with_dim


def _position(name: str) -> Callable[..., Tensor]:
    def find(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
        axis = None if axis is None else axis_of(axis, x.ndim)
        return record((arithmetic.position_of, name, axis, bool(keepdims)), x)

    find.__name__ = find.__qualname__ = name
    return or_dim(find)


class Tensor(Cell):
    """An immutable array on a device, computed when its value is needed. `tallow.tensor` makes one."""

    __slots__ = ()
    __array_priority__ = 1000  # So that `array + tensor` comes here.

    @property
    def shape(self) -> tuple[int, ...]:
        if self._tracing:
            self._tracing.read_sizes = True
        return self._type[1]

    @property
    def dtype(self) -> np.dtype:
        return self._type[0]

    @property
    def ndim(self) -> int:
        return len(self._type[1])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def device(self) -> Device:
        return self._device

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a tensor without axes has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        """It computes nothing, so that a debugger does not change what it watches."""
        described = f"{self.dtype}{list(self._type[1])} on {self.device.name}"
        if self._stored and type(self._stored[0]) is np.ndarray and self._stored[1] is None:
            return (
                f"Tensor({np.array2string(self._stored[0], separator=', ', prefix='Tensor(')}, {described})"
            )
        return f"Tensor({described}{'' if self._stored else ', not evaluated'})"

    # Reading the value.

    def is_ready(self) -> bool:
        """Whether the value has been computed. This starts nothing and never waits."""
        return evaluation.is_ready(self)

    def numpy(self) -> np.ndarray:
        """The value, as an array that is the caller's to keep and to change."""
        is_last_use = sys.getrefcount(self) <= TEMPORARY_REFERENCES
        return evaluation.private_array(self, is_last_use=is_last_use)

    def item(self) -> Any:
        if math.prod(self._type[1]) != 1:
            cause = f"a tensor of shape {list(self._type[1])} is not one number"
            raise ShapeError(cause, remedy="use .numpy(), or reduce it with .any(), .all() or .sum()")
        return evaluation.shared_array(self).item()

    def tolist(self) -> Any:
        return evaluation.shared_array(self).tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Read-only unless it is a copy."""
        shared = evaluation.shared_array(self).view()
        shared.flags.writeable = False
        return np.array(shared, dtype, copy=copy)

    def __array_function__(self, function: Any, types: Any, arguments: tuple, keywords: dict) -> Any:
        arguments, keywords = trees.mapped((arguments, keywords), Tensor, np.asarray)
        return function(*arguments, **keywords)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """A copy unless that is forbidden: most consumers ignore a read-only flag."""
        return (self.__array__() if copy is False else self.numpy()).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # What is exported is always in host memory.

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError("only an integer tensor without axes is an index")
        return int(self)

    def __contains__(self, value: Any) -> bool:
        return bool(operands.binary("equal", self, value).any())

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    def __str__(self) -> str:
        return repr(self) if self._tracing else str(evaluation.shared_array(self))

    def __reduce__(self) -> tuple[Any, ...]:
        state = None, {"_frozen": self._frozen}
        return operands.copied_to, (Tensor, self._device, evaluation.shared_array(self)), state

    def __copy__(self) -> Tensor:
        return self

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self

    def to(self, device: str | Device) -> Tensor:
        """The same values on `device`. Moving a tensor evaluates it."""
        target = registry.device(device)
        if target is self._device:
            return self
        moved = Tensor(self._type, target, (target.keep(evaluation.shared_array(self)), None))
        moved._frozen = self._frozen
        return moved

    # Arithmetic.

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("subtract")
    __mul__, __rmul__ = _binary("multiply")
    __truediv__, __rtruediv__ = _binary("divide")
    __floordiv__, __rfloordiv__ = _binary("floor_divide")
    __mod__, __rmod__ = _binary("remainder")
    __pow__, __rpow__ = operands.power, _binary("power")[1]
    __and__, __rand__ = _binary("and")
    __or__, __ror__ = _binary("or")
    __xor__, __rxor__ = _binary("xor")
    __lshift__, __rlshift__ = _binary("left_shift")
    __rshift__, __rrshift__ = _binary("right_shift")
    __lt__, __le__ = _binary("less")[0], _binary("less_equal")[0]
    __gt__, __ge__ = _binary("greater")[0], _binary("greater_equal")[0]
    __eq__, __ne__ = _equality("equal"), _equality("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __neg__, __invert__, __abs__, abs = map(_unary, ("negative", "invert", "abs", "abs"))
    exp, expm1, log, log1p, sqrt, rsqrt = map(_unary, ("exp", "expm1", "log", "log1p", "sqrt", "rsqrt"))
    sin, cos, tan, tanh, sigmoid, erf = map(_unary, ("sin", "cos", "tan", "tanh", "sigmoid", "erf"))
    floor, ceil, round, isnan = map(_unary, ("floor", "ceil", "round", "isnan"))
    sum, mean, prod, max, min, any, all = map(_reduction, ("sum", "mean", "prod", "max", "min", "any", "all"))
    argmax, argmin = map(_position, ("argmax", "argmin"))

    def __pos__(self) -> Tensor:
        return self

    def __matmul__(self, other: Any) -> Tensor:
        return record((arithmetic.matmul,), self, operands.beside(self, other))

    def __rmatmul__(self, other: Any) -> Tensor:
        return operands.beside(self, other) @ self

    def astype(self, dtype: Any) -> Tensor:
        dtype = dtypes.checked(dtype)
        return self if dtype == self.dtype else record((arithmetic.astype, dtype), self)

    @also_named(a_min="min", a_max="max")
    def clip(self, min: Any = None, max: Any = None) -> Tensor:
        """Where the bounds cross, `max` wins."""
        bounds, kind = (min, max), self.dtype.kind
        if kind == "f" and all(
            bound is None or (type(bound) in (int, float) and bound == bound) for bound in bounds
        ):
            numbers = [None if bound is None else dtypes.number(bound, self.dtype) for bound in bounds]
            return self if bounds == (None, None) else record((arithmetic.clip,), self, *numbers)
        result = self
        for name, bound in zip(("maximum", "minimum"), bounds, strict=True):
            if type(bound) is int and kind in "iu":
                bound = operands.within(bound, self.dtype, is_lower=name == "maximum")
            result = result if bound is None else operands.binary(name, result, bound)
        return result

    def var(self, axis: Axes = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
        axes = tuple(sorted(axes_of(axis, self.ndim)))
        return record((arithmetic.var, axes, bool(keepdims), whole(ddof, "ddof")), self)

    def std(self, axis: Axes = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
        return operands.unary("sqrt", self.var(axis, keepdims, ddof=ddof))

    def relu(self) -> Tensor:
        return record((arithmetic.activation, "relu"), self)

    @or_dim
    def softmax(self, axis: int = -1) -> Tensor:
        return record((arithmetic.softmax, "softmax", axis_of(axis, self.ndim)), self)

    @or_dim
    def log_softmax(self, axis: int = -1) -> Tensor:
        return record((arithmetic.softmax, "log_softmax", axis_of(axis, self.ndim)), self)

    # Views.

    def __getitem__(self, key: Any) -> Tensor:
        return indexed(self, key, lambda array: operands.beside(self, array))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise InputError("tensors are immutable", remedy="make a new one with tallow.where or tallow.concat")

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    @also_named(shape="*")
    def reshape(self, *shape: Any) -> Tensor:
        """One size may be -1."""
        return record((shapes.reshape,), self, *open_shape(spread(shape)))

    @also_named(start_dim="start", end_dim="end")
    def flatten(self, start: int = 0, end: int = -1) -> Tensor:
        """Joins the axes from `start` to `end`, both included."""
        first, last = (axis_of(axis, self.ndim or 1) for axis in (start, end))
        if first > last:
            raise ShapeError(f"axis {start} comes after axis {end}", remedy="give the earlier axis first")
        return record((shapes.flatten, first, last), self)

    @or_dim
    def unflatten(self, axis: int, sizes: Sequence[int]) -> Tensor:
        """Splits one axis into several. One of `sizes` may be -1."""
        return record((shapes.unflatten, axis_of(axis, self.ndim)), self, *open_shape(sizes))

    @or_dim
    def squeeze(self, axis: Axes = None) -> Tensor:
        if axis is None:
            axis = [each for each, size in enumerate(self.shape) if size == 1]
        return record((shapes.squeeze, axes_of(axis, self.ndim)), self)

    @or_dim
    def unsqueeze(self, axis: int) -> Tensor:
        return record((shapes.unsqueeze, axis_of(axis, self.ndim + 1)), self)

    @also_named(dims="*", axes="*")
    def permute(self, *order: Any) -> Tensor:
        return record((shapes.permute, axes_of(spread(order), self.ndim)), self)

    def swapaxes(self, a: int, b: int) -> Tensor:
        order, a, b = list(range(self.ndim)), axis_of(a, self.ndim), axis_of(b, self.ndim)
        order[a], order[b] = b, a
        return self.permute(order)

    def transpose(self, *axes: Any) -> Tensor:
        """A whole order as in NumPy, or two axes to swap as in PyTorch. Two axes are always swapped."""
        if len(axes) == 2:
            return self.swapaxes(*axes)
        return self.permute(spread(axes) if axes else range(self.ndim)[::-1])

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @also_named(shape="*")
    def broadcast_to(self, *shape: Any) -> Tensor:
        """A size of -1 stays as it is."""
        sizes = shape_of(spread(shape), lowest=-1)
        return record((shapes.broadcast_to,), self, *[None if size < 0 else size for size in sizes])

    @or_dim
    def narrow(self, axis: int, start: int, length: int) -> Tensor:
        return record(
            (shapes.narrow, axis_of(axis, self.ndim)), self, whole(start, "start"), *shape_of([length])
        )

    @also_named(dims="axis")
    def flip(self, axis: Axes = None) -> Tensor:
        axes = axes_of(axis, self.ndim)
        return self[tuple(slice(None, None, -1 if each in axes else None) for each in range(self.ndim))]

    @or_dim
    def chunk(self, count: int, axis: int = 0) -> list[Tensor]:
        """`count` parts of one size, but for the last ones if the axis does not divide."""
        axis, count = axis_of(axis, self.ndim), positive(count, "the count")
        return [record((shapes.chunk, axis, index, count), self) for index in range(count)]

    @or_dim
    def split(self, sizes: int | Sequence[int], axis: int = 0) -> list[Tensor]:
        """Parts of these sizes, or of this size and what is left."""
        total = self.shape[axis_of(axis, self.ndim)]
        if not isinstance(sizes, Sequence | np.ndarray):
            count, rest = divmod(total, positive(sizes, "the size"))
            sizes = [sizes] * count + [rest] * (rest > 0)
        ends = np.cumsum([0, *(whole(size, "a size") for size in listed(sizes))]).tolist()
        if ends[-1] != total:
            raise ShapeError(
                f"can't split {total} into {list(sizes)}", remedy=f"give sizes that sum to {total}"
            )
        return [self.narrow(axis, start, size) for start, size in zip(ends, sizes, strict=False)]
