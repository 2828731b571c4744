"""Arithmetic on strided views with symbolic sizes.

Whatever is claimed here holds for every size. Where contiguity can't be proved, the answer is "no".
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tallow.ir.graph import Op
from tallow.ir.memory import View, dense_strides
from tallow.ir.sizes import Dim, Shape, Sym, divide_exactly, product
from tallow.ops.views import Expand, Reshape, Slice, Transpose


def with_axes(view: View, shape: Iterable[Dim], strides: Iterable[Dim], shift: Dim = 0) -> View:
    shape = tuple(shape)
    strides = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    return View(view.buffer, view.dtype, shape, strides, view.offset + shift)


def viewed(op: Op, view: View) -> View | None:
    """The result of a view op on `view`, or None for a reshape that needs a copy."""
    if isinstance(op, Transpose):
        return view.permuted(op.order)
    if isinstance(op, Expand):
        return broadcast(view, op.shape)
    if isinstance(op, Slice):
        shift = sum(start * stride for start, stride in zip(op.starts, view.strides, strict=True))
        return with_axes(view, op.sizes, (a * b for a, b in zip(view.strides, op.steps, strict=True)), shift)
    assert isinstance(op, Reshape)
    return reshaped(view, op.shape)


def narrowed(view: View, axis: int, start: Dim, size: Dim) -> View:
    shape = (size if other == axis else old for other, old in enumerate(view.shape))
    return with_axes(view, shape, view.strides, start * view.strides[axis])


def broadcast(view: View, shape: Shape) -> View:
    return view._replace(
        shape=tuple(new if old == 1 else old for old, new in zip(view.shape, shape, strict=True))
    )


def _runs(view: View, axes: Iterable[int]) -> list[tuple[Dim, Dim]]:
    """The (size, stride) of each run of `axes` that one stride steps through."""
    runs: list[tuple[Dim, Dim]] = []
    for axis in axes:
        size, stride = view.shape[axis], view.strides[axis]
        if size == 1:
            continue
        if runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        else:
            runs.append((size, stride))
    return runs


def _common_axes(old: Shape, new: Shape) -> int:
    """How many leading sizes are equal in two shapes with as many elements, unless they have none."""

    def is_one(size: Dim, own: Shape, other: Shape) -> bool:
        """It is if its shape is spelt as a multiple of it and the other, as when an export fixed a batch."""
        return divide_exactly(product(own), size * product(other)) is not None

    for axis, (a, b) in enumerate(zip(old, new, strict=False)):
        if not (a == b or (b == 1 and is_one(a, old, new)) or (a == 1 and is_one(b, new, old))):
            return axis
    return 0


def reshaped(view: View, shape: Shape) -> View | None:
    """`shape` has as many elements as the view, though their sizes may be spelt differently."""
    kept = _common_axes(view.shape, shape)
    runs = _runs(view, range(kept, len(view.shape))) or [(1, 1)]
    strides: list[Dim] = []
    covered: Dim = 1
    for size in reversed(shape[kept:]):
        strides.append(runs[-1][1] * covered)
        covered = covered * size
        if len(runs) > 1 and covered == runs[-1][0]:
            runs.pop()
            covered = 1
    return with_axes(view, shape, [*view.strides[:kept], *reversed(strides)]) if len(runs) == 1 else None


def grouped(view: View, groups: Sequence[Sequence[int]]) -> View | None:
    """A view with one axis for each group of axes, or None if a group needs more than one stride."""
    runs = [_runs(view, group) or [(1, 0)] for group in groups]
    if any(len(run) > 1 for run in runs):
        return None
    return with_axes(view, (run[0][0] for run in runs), (run[0][1] for run in runs))


def joint_groups(views: Sequence[View], axes: Iterable[int]) -> list[list[int]]:
    """Splits `axes` into the fewest runs that are contiguous in all `views`. Axes of size 1 are left out."""
    groups: list[list[int]] = []
    for axis in axes:
        if views[0].shape[axis] == 1:
            continue
        if groups and all(len(_runs(view, (groups[-1][-1], axis))) <= 1 for view in views):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return groups


def regrouped(views: Sequence[View], groups: Sequence[Sequence[int]]) -> list[View] | None:
    results = [result for view in views if (result := grouped(view, groups)) is not None]
    return results if len(results) == len(views) else None


def magnitude(size: Dim) -> int:
    """For sorting: a size's value if everything unknown in it is large."""
    if isinstance(size, Sym):
        return sum(abs(factor) * 1009 ** len(atoms) for atoms, factor in size.terms.items())
    return abs(size)


def memory_order(view: View) -> tuple[int, ...]:
    """Axes from outermost to innermost. Those without a stride keep their place."""
    moving = [axis for axis, stride in enumerate(view.strides) if stride != 0]
    ordered = iter(sorted(moving, key=lambda axis: -magnitude(view.strides[axis])))
    return tuple(axis if stride == 0 else next(ordered) for axis, stride in enumerate(view.strides))


def leading_order(views: Sequence[View]) -> tuple[int, ...]:
    """The order for a result that is computed from `views`: that of the fullest one that we laid out."""

    def rank(view: View) -> tuple[int, bool]:
        return sum(stride != 0 for stride in view.strides), view.buffer.kind == "temporary"

    return memory_order(max(views, key=rank))


def order_after_reshape(view: View, shape: Shape) -> tuple[int, ...]:
    """The order for a reshaped copy that keeps the view's innermost long axis innermost, if it can."""
    axes = tuple(range(len(shape)))
    long = [axis for axis in memory_order(view) if not is_short(view.shape[axis])]
    for last in reversed(axes if long else ()):
        if shape[last] != 1 and product(shape[: last + 1]) == product(view.shape[: long[-1] + 1]):
            order = (*axes[:last], *axes[last + 1 :], last)
            moved = view._replace(shape=shape, strides=dense_strides(shape, order))
            return order if reshaped(moved, view.shape) else axes
    return axes


def is_short(size: Dim) -> bool:
    """Whether vectors along an axis of this size would be mostly empty."""
    return isinstance(size, int) and size <= 4


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def is_unit(view: View, axis: int) -> bool:
    """Whether neighbours along `axis` are neighbours in memory."""
    return view.strides[axis] == 1 or view.shape[axis] == 1


def is_dense(view: View, order: Sequence[int]) -> bool:
    flat = grouped(view, [order])
    return flat is not None and is_unit(flat, 0)


def stored_bytes(view: View) -> Dim:
    sizes = (size for size, stride in zip(view.shape, view.strides, strict=True) if stride != 0)
    return product(sizes) * view.dtype.itemsize
