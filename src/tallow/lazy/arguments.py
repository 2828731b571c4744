"""Checks of the axes, shapes and window sizes that ops are given."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tallow.errors import InputError, ShapeError

MAX_AXES = 32
_LARGEST = 1 << 62

Function = TypeVar("Function", bound=Callable[..., Any])


def also_named(**aliases: str) -> Callable[[Function], Function]:
    """Takes NumPy's or PyTorch's keyword for one of ours. One that maps to "*" is the last positional."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def call(*positional: Any, **named: Any) -> Any:
            for alias in named.keys() & aliases if named else ():
                if aliases[alias] == "*":
                    positional += (named.pop(alias),)
                elif aliases[alias] not in named:
                    named[aliases[alias]] = named.pop(alias)
            return function(*positional, **named)

        return cast(Function, call)

    return decorate


or_dim = also_named(dim="axis", keepdim="keepdims")


def whole(value: Any, what: str) -> int:
    try:
        found = operator.index(value)
    except TypeError:
        raise InputError(f"{what} is {value!r}", remedy="give a whole number") from None
    if not -_LARGEST < found < _LARGEST:
        raise ShapeError(f"{what} is {found:,}, which is beyond any size", remedy="use a smaller number")
    return int(found)


def positive(value: Any, what: str) -> int:
    found = whole(value, what)
    if found < 1:
        raise InputError(f"{what} is {found}", remedy="give 1 or more")
    return found


def real(value: Any, what: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{what} is {value!r}", remedy="give a number") from None


def axis_of(axis: Any, rank: int) -> int:
    found = axis if type(axis) is int else whole(axis, "the axis")
    if not -rank <= found < rank:
        remedy = f"use an axis from {-rank} to {rank - 1}" if rank else "leave the axis out"
        raise ShapeError(f"there is no axis {found} among {rank}", remedy=remedy)
    return found % rank


def axes_of(axes: Any, rank: int) -> tuple[int, ...]:
    """In the order given. None is every axis."""
    if axes is None:
        return tuple(range(rank))
    found = tuple([axis_of(axis, rank) for axis in listed(axes)])
    if len(set(found)) < len(found):
        raise ShapeError(f"the axes {list(found)} repeat", remedy="name each axis once")
    return found


def listed(given: Any) -> tuple[Any, ...]:
    return (
        tuple(given) if isinstance(given, tuple | list | range) or getattr(given, "ndim", None) else (given,)
    )


def spread(given: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments of both `f(2, 3)` and `f((2, 3))`."""
    return listed(given[0]) if len(given) == 1 else given


def shape_of(given: Any, *, lowest: int = 0) -> tuple[int, ...]:
    shape = tuple([whole(size, "a size") for size in listed(given)])
    if shape and min(shape) < lowest:
        raise ShapeError(f"the shape {list(shape)} has a negative size", remedy="give sizes of 0 or more")
    if len(shape) > MAX_AXES:
        raise ShapeError(f"the shape has {len(shape)} axes", remedy=f"use at most {MAX_AXES}")
    return shape


def open_shape(given: Any) -> list[int | None]:
    """None stands for the one size that may be left open as -1."""
    shape = shape_of(given, lowest=-1)
    if shape.count(-1) > 1:
        raise ShapeError(f"the shape {list(shape)} has more than one -1", remedy="give the other sizes")
    return [None if size < 0 else size for size in shape]


def per_axis(given: Any, count: int, what: str) -> tuple[int, ...]:
    if type(given) is int and abs(given) < _LARGEST:
        return (given,) * count
    found = tuple([whole(each, what) for each in listed(given)])
    if len(found) not in (1, count):
        raise ShapeError(f"{what} is {list(found)}", remedy=f"give one number, or {count}")
    return found if len(found) == count else found * count


def one_of(given: Any, choices: Any, what: str) -> str:
    if not isinstance(given, str) or given not in choices:
        raise InputError(f"{what} is {given!r}", remedy=f"use one of {', '.join(map(repr, choices))}")
    return given
