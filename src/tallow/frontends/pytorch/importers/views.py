"""Ops whose results share their first argument's memory in PyTorch, and writing through them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tallow.errors import over_limit
from tallow.frontends.common.limits import MAX_PARTS
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.pytorch.aten import Node
from tallow.frontends.pytorch.operands import axes_of, meta_of, moved, with_axis
from tallow.frontends.pytorch.registry import find_importer, importer, unsupported
from tallow.ir.graph import Value
from tallow.ir.guards import at_least, equal
from tallow.ir.sizes import Dim, Sym, ceil_div, maximum, minimum, product, static
from tallow.ir.types import INT64, replaced
from tallow.ops.compose import slicing
from tallow.ops.compose.arithmetic import broadcast_to, drop_axes, swap_last
from tallow.ops.compose.indexing import scatter_rows
from tallow.ops.host import Table
from tallow.ops.movement import Gather
from tallow.ops.views import Reshape, Slice, Transpose


@importer("alias detach lift_fresh positive resolve_conj resolve_neg", view=True)
def alias(g: ImportContext, x: Value) -> Value:
    return x


@importer("contiguous", view=True)
@importer("clone lift_fresh_copy alias_copy detach_copy")
def clone(g: ImportContext, x: Value, *, memory_format: Any = None) -> Value:
    return x


# Whoever calls an importer converts its result to the dtype that PyTorch declares.


@importer("to.dtype to.other type_as", view=True)
def to_dtype(
    g: ImportContext,
    x: Value,
    like: Any,
    non_blocking: Any = False,
    copy: Any = False,
    memory_format: Any = None,
) -> Value:
    return x


@importer("to.device", view=True)
def to_device(
    g: ImportContext, x: Value, device: Any, dtype: Any, non_blocking: Any = False, copy: Any = False,
    memory_format: Any = None,
) -> Value:  # fmt: skip
    return x


@importer("to.dtype_layout", view=True)
@importer("_to_copy")
def to_copy(
    g: ImportContext, x: Value, *, dtype: Any = None, layout: Any = None, device: Any = None,
    pin_memory: Any = None, non_blocking: Any = False, copy: Any = False, memory_format: Any = None,
) -> Value:  # fmt: skip
    return x


@importer("view reshape _unsafe_view", view=True)
@importer("view_copy")
def reshape(g: ImportContext, x: Value, shape: list[Dim]) -> Value:
    if shape.count(-1) == 1:
        whole, known = list(x.shape), [size for size in shape if size != -1]
        for size in [size for size in known if isinstance(size, Sym)]:
            if size in whole:  # Equal factors cancel first, which keeps the rest right when one is zero.
                whole.remove(size)
                known.remove(size)
        shape = [product(whole) // product(known) if size == -1 else size for size in shape]
    return g.reshape(x, shape)


@importer("view_as reshape_as", view=True)
def reshape_as(g: ImportContext, x: Value, other: Value) -> Value:
    return g.reshape(x, other.shape)


@importer("flatten.using_ints ravel", view=True)
def flatten(g: ImportContext, x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    x, first = with_axis(g, x, start_dim)
    stop = g.axis(end_dim, x.rank) + 1
    return g.reshape(x, (*x.shape[:first], product(x.shape[first:stop]), *x.shape[stop:]))


@importer("unflatten.int", view=True)
def unflatten(g: ImportContext, x: Value, dim: int, sizes: list[Dim]) -> Value:
    axis = g.axis(dim, x.rank)
    rest = x.shape[axis] // product(size for size in sizes if size != -1) if -1 in sizes else 0
    return g.reshape(x, (*x.shape[:axis], *(rest if n == -1 else n for n in sizes), *x.shape[axis + 1 :]))


@importer("unsqueeze", view=True)
@importer("unsqueeze_copy")
def unsqueeze(g: ImportContext, x: Value, dim: int) -> Value:
    axis = g.axis(dim, x.rank + 1)
    return g.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@importer("squeeze squeeze.dim squeeze.dims", view=True)
@importer("squeeze_copy squeeze_copy.dim squeeze_copy.dims")
def squeeze(g: ImportContext, x: Value, dim: int | list[int] | None = None) -> Value:
    axes = [] if dim == [] else axes_of(g, x, dim)
    return drop_axes(g, x, [axis for axis in axes if g.facts.decide(equal(x.shape[axis], 1))])


@importer("permute", view=True)
@importer("permute_copy")
def permute(g: ImportContext, x: Value, dims: list[int]) -> Value:
    return g.transpose(x, g.axes(dims, x.rank))


@importer("transpose.int swapaxes swapdims", view=True)
@importer("transpose_copy.int")
def transpose(g: ImportContext, x: Value, dim0: int, dim1: int) -> Value:
    x, a = with_axis(g, x, dim0)
    b = g.axis(dim1, x.rank)
    return g.transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])


@importer("t numpy_T matrix_H", view=True)
@importer("t_copy")
def reverse_axes(g: ImportContext, x: Value) -> Value:
    return g.transpose(x, range(x.rank)[::-1])


@importer("mT mH adjoint", view=True)
def transpose_matrices(g: ImportContext, x: Value) -> Value:
    return swap_last(g, x) if x.rank else x


@importer("movedim.int movedim.intlist moveaxis.int moveaxis.intlist", view=True)
def movedim(g: ImportContext, x: Value, source: int | list[int], destination: int | list[int]) -> Value:
    if source == []:
        return x
    placed = dict(zip(axes_of(g, x, destination), axes_of(g, x, source), strict=True))
    others = iter([axis for axis in range(x.rank) if axis not in placed.values()])
    return g.transpose(x, [placed[axis] if axis in placed else next(others) for axis in range(x.rank)])


@importer("expand broadcast_to", view=True)
@importer("expand_copy")
def expand(g: ImportContext, x: Value, size: list[Dim], *, implicit: bool = False) -> Value:
    x = g.with_rank(x, len(size))
    return broadcast_to(g, x, [old if new == -1 else new for old, new in zip(x.shape, size, strict=True)])


@importer("expand_as", view=True)
def expand_as(g: ImportContext, x: Value, other: Value) -> Value:
    return broadcast_to(g, x, other.shape)


@importer("slice.Tensor", view=True)
@importer("slice_copy.Tensor")
def slice_(
    g: ImportContext, x: Value, dim: int = 0, start: Dim | None = None, end: Dim | None = None, step: int = 1
) -> Value:
    return slicing.python_slice(g, x, g.axis(dim, x.rank), start, end, step)


@importer("narrow", view=True)
@importer("narrow_copy")
def narrow(g: ImportContext, x: Value, dim: int, start: Dim, length: Dim) -> Value:
    axis = g.axis(dim, x.rank)
    return g.slice(x, axis, start if g.facts.decide(at_least(start, 0)) else start + x.shape[axis], length)


@importer("select.int", view=True)
@importer("select_copy.int")
def select(g: ImportContext, x: Value, dim: int, index: Dim) -> Value:
    return drop_axes(g, narrow(g, x, dim, index, 1), [g.axis(dim, x.rank)])


def _part_count(g: ImportContext, count: Dim) -> int:
    if (number := g.facts.concrete(count)) > MAX_PARTS:
        raise over_limit(f"it makes {number:,} tensors", MAX_PARTS)
    return number


@importer("split_with_sizes split.sizes unsafe_split_with_sizes", view=True)
@importer("split_with_sizes_copy")
def split_with_sizes(g: ImportContext, x: Value, split_sizes: list[Dim], dim: int = 0) -> list[Value]:
    return slicing.split(g, x, g.axis(dim, x.rank), split_sizes)


@importer("split.Tensor unsafe_split.Tensor", view=True)
@importer("split_copy.Tensor")
def split(g: ImportContext, x: Value, split_size: Dim, dim: int = 0) -> list[Value]:
    size = x.shape[g.axis(dim, x.rank)]
    count = max(_part_count(g, ceil_div(size, split_size)), 1)
    return split_with_sizes(g, x, [*[split_size] * (count - 1), size - split_size * (count - 1)], dim)


@importer("chunk unsafe_chunk", view=True)
def chunk(g: ImportContext, x: Value, chunks: int, dim: int = 0) -> list[Value]:
    size = x.shape[g.axis(dim, x.rank)]
    if g.facts.decide(equal(size % chunks, 0)):
        return split_with_sizes(g, x, [size // chunks] * _part_count(g, chunks), dim)
    return split(g, x, ceil_div(size, chunks), dim)


@importer("tensor_split.sections tensor_split.indices", view=True)
def tensor_split(g: ImportContext, x: Value, cuts: Dim | list[Dim], dim: int = 0) -> list[Value]:
    if not isinstance(cuts, list):
        size, count = x.shape[g.axis(dim, x.rank)], _part_count(g, cuts)
        cuts = [size // count * index + minimum(size % count, index) for index in range(1, count)]
    return [slice_(g, x, dim, start, end) for start, end in zip([None, *cuts], [*cuts, None], strict=True)]


@importer("unbind.int", view=True)
@importer("unbind_copy.int")
def unbind(g: ImportContext, x: Value, dim: int = 0) -> list[Value]:
    return [select(g, x, dim, index) for index in range(_part_count(g, x.shape[g.axis(dim, x.rank)]))]


@importer("diagonal", view=True)
@importer("diagonal_copy")
def diagonal(g: ImportContext, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    pair = g.axes([dim1, dim2], x.rank)
    x = g.transpose(x, [*(axis for axis in range(x.rank) if axis not in pair), *pair])
    *batch, rows, columns = x.shape
    count = maximum(minimum(rows + min(offset, 0), columns - max(offset, 0)), 0)
    start, step = offset if offset >= 0 else -offset * columns, g.facts.concrete(columns) + 1
    return g.slice(g.reshape(x, (*batch, rows * columns)), len(batch), start, count, step)


def _strided_positions(offset: int, sizes: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    grids = np.ix_(*(np.arange(size) * stride for size, stride in zip(sizes, strides, strict=True)))
    return np.asarray(sum(grids, offset))


def strided(
    g: ImportContext, x: Value, axis: int, offset: Dim, sizes: list[Dim], strides: list[Dim]
) -> Value:
    """Reads `axis` as if it were memory."""
    table = Table(_strided_positions, (offset, tuple(sizes), tuple(strides)), INT64, tuple(sizes))
    return g.apply(Gather(axis), x, g.apply(table))


@importer("unfold", view=True)
@importer("unfold_copy")
def unfold(g: ImportContext, x: Value, dimension: int, size: Dim, step: int) -> Value:
    if not x.rank:
        return slice_(g, g.with_rank(x, 1), 0, 0, size)
    axis = g.axis(dimension, x.rank)
    g.facts.require(at_least(x.shape[axis], size), "a window of {} does not fit {}", size, x.shape)
    count = (x.shape[axis] - size) // step + 1
    if size == step:
        y = g.reshape(g.slice(x, axis, 0, count * size), (*x.shape[:axis], count, size, *x.shape[axis + 1 :]))
    else:
        y = strided(g, x, axis, 0, [count, size], [step, 1])
    return moved(g, y, axis + 1, x.rank)


@importer("as_strided", view=True)
@importer("as_strided_copy")
def as_strided(
    g: ImportContext, x: Value, size: list[Dim], stride: list[Dim], storage_offset: Dim | None = None
) -> Value:
    order, offset = meta_of(g, g.step.inputs[0]).order, 0 if storage_offset is None else storage_offset
    if order is None:
        raise unsupported("as_strided of a tensor that is not dense")
    last = offset + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
    if 0 not in size:
        g.facts.require(at_least(x.type.size, last + 1), "it reads past the end of {}", x.shape)
    return strided(g, g.reshape(g.transpose(x, order), (x.type.size,)), 0, offset, size, stride)


def written(g: ImportContext, base: Value, view: Callable[[Value], Value], new: Value) -> Value:
    """`base` with `new` in the place of `view(base)`. It undoes the primitives that make up the view."""
    probe = Value(base.type)
    chain, at = [], view(probe)
    new = broadcast_to(g, g.cast(new, base.dtype), at.shape)
    while at is not probe:
        assert at.node is not None
        chain.append(at.node)
        at = at.node.inputs[0]
    olds = [base]
    for node in chain[:0:-1]:
        olds.append(g.apply(node.op, olds[-1], *node.inputs[1:]))
    for node, old in zip(chain, reversed(olds), strict=False):
        op = node.op
        if isinstance(op, Reshape):
            new = g.reshape(new, old.shape)
        elif isinstance(op, Transpose):
            new = g.transpose(new, static(np.argsort(op.order)))
        elif isinstance(op, Slice):
            new = _with_slice(g, old, op, new)
        elif isinstance(op, Gather):
            new = _with_rows(g, old, op.axis, node.inputs[1], new)
        else:
            raise unsupported("writing to a tensor that has been expanded")
    return new


def _with_slice(g: ImportContext, old: Value, op: Slice, new: Value) -> Value:
    cuts = list(zip(op.starts, op.sizes, op.steps, strict=True))
    (axis,) = [axis for axis, size in enumerate(old.shape) if cuts[axis] != (0, size, 1)]
    start, size, step = cuts[axis]
    if size == 0:
        return old
    if step != 1:
        return _with_rows(g, old, axis, slicing.arange(g, size, start, step), new)
    rest = old.shape[axis] - start - size
    parts = [g.slice(old, axis, 0, start), new, g.slice(old, axis, start + size, rest)]
    return g.concat([part for part in parts if part.shape[axis] != 0], axis)


def _with_rows(g: ImportContext, old: Value, axis: int, rows: Value, new: Value) -> Value:
    count = rows.type.size
    new = moved(g, g.reshape(new, replaced(old.shape, axis, count)), axis, 0)
    return moved(g, scatter_rows(g, moved(g, old, axis, 0), g.reshape(rows, (count,)), 1, new), 0, axis)


@importer("write_view", namespace="tallow")
def write_view(g: ImportContext, base: Value, new: Value, view: Node, output: int, arguments: Any) -> Value:
    """`arguments` are those of `view` after the first."""
    found = find_importer(view.op)
    if found is None:
        raise unsupported(f"writing to the result of {view.op}")

    def apply(x: Value) -> Value:
        results = found(g, [x, *arguments], view.kwargs)
        result: Value = results[output] if isinstance(results, list) else results
        return result

    return written(g, base, apply, new)


@importer("slice_scatter")
def slice_scatter(
    g: ImportContext, x: Value, src: Value, dim: int = 0, start: Dim | None = None, end: Dim | None = None,
    step: int = 1,
) -> Value:  # fmt: skip
    return written(g, x, lambda x: slice_(g, x, dim, start, end, step), src)


@importer("select_scatter")
def select_scatter(g: ImportContext, x: Value, src: Value, dim: int, index: Dim) -> Value:
    return written(g, x, lambda x: select(g, x, dim, index), src)


@importer("diagonal_scatter")
def diagonal_scatter(
    g: ImportContext, x: Value, src: Value, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Value:
    return written(g, x, lambda x: diagonal(g, x, offset, dim1, dim2), src)
