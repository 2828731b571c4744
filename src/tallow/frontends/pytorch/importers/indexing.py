"""Reading and writing at indices that are data."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from tallow.frontends.common.lowering import ImportContext, Inline, OnHost, Pattern
from tallow.frontends.pytorch.importers.elementwise import times
from tallow.frontends.pytorch.importers.views import unbind
from tallow.frontends.pytorch.operands import (
    Operand,
    Scalar,
    countable,
    meta_of,
    moved,
    tensor,
    unified,
    with_axis,
)
from tallow.frontends.pytorch.registry import importer, unsupported
from tallow.ir.formula import Term, where
from tallow.ir.graph import Value
from tallow.ir.sizes import Dim, maximum
from tallow.ir.types import BOOL, INT64, TensorType, replaced
from tallow.ops.compose import arithmetic, indexing, slicing
from tallow.ops.compose.arithmetic import broadcast_to
from tallow.ops.compose.selection import count_nonzero
from tallow.ops.movement import Gather
from tallow.ops.reductions import neutral_element
from tallow.ops.scans import Accumulate, Combine
from tallow.ops.selection import NonZero

Indices = list[Value | None]
_COMBINE: dict[str | None, Combine | None] = {
    **dict.fromkeys(["add", "sum", "mean"], "add"),
    **dict.fromkeys(["multiply", "prod"], "mul"),
    "amax": "max",
    "amin": "min",
    None: None,
}


@importer("embedding")
def embedding(
    g: ImportContext, weight: Value, indices: Value, padding_idx: Any = -1, scale_grad_by_freq: Any = False,
    sparse: Any = False,
) -> Value:  # fmt: skip
    return g.apply(Gather(0), weight, _from_front(g, indices, weight.shape[0]))


def _from_front(g: ImportContext, indices: Value, size: Dim) -> Value:
    """Where PyTorch refuses a negative index, one is moved out of range so that it fails here too."""
    return g.pointwise(lambda i, size: where(i < 0, i - size, i), indices, g.sizes(size, indices.dtype))


@importer("index_select")
def index_select(g: ImportContext, x: Value, dim: int, index: Value) -> Value:
    x, axis = with_axis(g, x, dim)
    return g.apply(Gather(axis), x, _from_front(g, g.with_rank(index, 1), x.shape[axis]))


@importer("gather")
def gather(g: ImportContext, x: Value, dim: int, index: Value, *, sparse_grad: Any = False) -> Value:
    if index.type.size == 0:
        return slicing.full(g, index.shape, 0, x.dtype)
    x, axis = with_axis(g, x, dim)
    return indexing.gather_elements(g, x, _from_front(g, g.with_rank(index, 1), x.shape[axis]), axis)


@importer("take")
def take(g: ImportContext, x: Value, index: Value) -> Value:
    return g.apply(Gather(0), g.reshape(x, (x.type.size,)), index)


@importer("take_along_dim")
def take_along_dim(g: ImportContext, x: Value, index: Value, dim: int | None = None) -> Value:
    if dim is None:
        return take(g, x, g.reshape(index, (index.type.size,)))
    x, axis = with_axis(g, x, dim)
    index = g.with_rank(index, 1)
    x, index = (g.expand(a, replaced(b.shape, axis, 1)) for a, b in ((x, index), (index, x)))
    return indexing.gather_elements(g, x, index, axis)


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype.kind in "bu"


def _numpy_key(g: ImportContext, indices: Indices) -> Any:
    """From the arrays of the node's inputs to the key that NumPy takes. An input may be given twice."""
    names = g.step.attributes["node"].args[1]
    places = [name and g.step.inputs.index(name.name) for name in names]
    masks = [_is_mask(index) for index in indices]

    def key(arrays: tuple[np.ndarray, ...]) -> tuple[Any, ...]:
        parts = [slice(None) if at is None else arrays[at] for at in places]
        return tuple(np.asarray(x, bool) if is_mask else x for x, is_mask in zip(parts, masks, strict=True))

    return key


def _declared_pattern(g: ImportContext) -> Pattern:
    return meta_of(g, g.step.outputs[0]).shape


def _indexed_axes(indices: Indices) -> tuple[list[int], list[Value], int]:
    """Also where the indices' common shape lands: in their place if they are neighbours, else in front."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    return axes, [index for index in indices if index], axes[0] if axes[-1] - axes[0] < len(axes) else 0


@importer("index.Tensor _unsafe_index.Tensor")
def index(g: ImportContext, x: Value, indices: Indices) -> Value | OnHost:
    if any(map(_is_mask, indices)):
        key = _numpy_key(g, indices)
        return OnHost(lambda *arrays: arrays[0][key(arrays)], [_declared_pattern(g)], folds=True)
    return indexing.take_axes(g, x, *_indexed_axes(indices))


@importer("index_put _unsafe_index_put")
def index_put(
    g: ImportContext, x: Value, indices: Indices, values: Value, accumulate: bool = False
) -> Value | OnHost:
    axes, given, at = _indexed_axes(indices)
    if any(map(_is_mask, given)):
        return _masked_put(g, x, indices, values, accumulate)
    sizes, others = tuple(x.shape[axis] for axis in axes), [a for a in range(x.rank) if a not in axes]
    checked = [indexing.checked(g, *pair) for pair in zip(given, sizes, strict=True)]
    rows, rest = indexing.flat_positions(g, checked, sizes), [x.shape[axis] for axis in others]
    shape = (*rest[:at], *rows.shape, *rest[at:])
    values = broadcast_to(
        g, g.reshape(g.cast(values, x.dtype), values.shape[-len(shape) :] if shape else ()), shape
    )
    values = g.transpose(values, [*range(at, at + rows.rank), *range(at), *range(at + rows.rank, len(shape))])
    table, values = countable(g, g.transpose(x, axes + others)), countable(g, values)
    y = indexing.scatter_rows(g, table, rows, len(axes), values, "add" if accumulate else None)
    return g.transpose(y, [(axes + others).index(axis) for axis in range(x.rank)])


def _masked_put(
    g: ImportContext, x: Value, indices: Indices, values: Value, accumulate: bool
) -> Value | OnHost:
    (first, *others), (mask, *_), _ = _indexed_axes(indices)
    after = x.rank - first - mask.rank
    if not others and (values.rank <= after or values.type.size == 1):  # The same for each chosen place.
        mask = g.reshape(g.cast(mask, BOOL), (*mask.shape, *(1,) * after))
        values = g.cast(values if values.rank <= after else g.reshape(values, ()), x.dtype)
        values = (
            g.cast(arithmetic.add(g, countable(g, x), countable(g, values)), x.dtype)
            if accumulate
            else values
        )
        return g.pointwise(where, mask, values, x)
    key, source = _numpy_key(g, indices), g.step.inputs.index(g.step.attributes["node"].args[2].name)

    def put(*arrays: np.ndarray) -> np.ndarray:
        y = arrays[0].copy()
        if accumulate:
            np.add.at(y, key(arrays), arrays[source])
        else:
            y[key(arrays)] = arrays[source]
        return y

    return OnHost(put, [x.shape], folds=True)


def _put_rows(
    g: ImportContext, x: Value, dim: int, index: Value, source: Value, combine: Combine | None
) -> Value:
    x, axis = with_axis(g, countable(g, x), dim)
    rows, source = g.with_rank(index, 1), g.with_rank(countable(g, source), x.rank)
    source = moved(g, broadcast_to(g, source, replaced(x.shape, axis, rows.shape[0])), axis, 0)
    return moved(g, indexing.scatter_rows(g, moved(g, x, axis, 0), rows, 1, source, combine), 0, axis)


@importer("index_copy")
def index_copy(g: ImportContext, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _put_rows(g, x, dim, index, source, None)


@importer("index_add")
def index_add(
    g: ImportContext, x: Value, dim: int, index: Value, source: Value, *, alpha: Scalar = 1
) -> Value:
    return _put_rows(g, x, dim, index, times(g, countable(g, source), alpha), "add")


@importer("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(g: ImportContext, x: Value, dim: int, index: Value, value: Operand) -> Value:
    return _put_rows(g, x, dim, index, tensor(g, value, x.dtype), None)


@importer("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(
    g: ImportContext, x: Value, dim: int, index: Value, src: Operand, *,
    reduce: Literal["add", "multiply", "sum", "prod", "mean", "amax", "amin"] | None = None,
) -> Value:  # fmt: skip
    if index.type.size == 0:
        return x
    x, axis = with_axis(g, x, dim)
    index, updates = g.with_rank(index, 1), countable(g, tensor(g, src, x.dtype))
    for other in range(updates.rank):
        updates = g.slice(updates, other, 0, index.shape[other])
    index, updates = _from_front(g, index, x.shape[axis]), broadcast_to(g, updates, index.shape)
    return indexing.scatter_elements(g, countable(g, x), index, updates, axis, _COMBINE[reduce])


@importer("scatter_add")
def scatter_add(g: ImportContext, x: Value, dim: int, index: Value, src: Value) -> Value:
    return scatter(g, x, dim, index, src, reduce="add")


@importer("scatter_reduce.two")
def scatter_reduce(
    g: ImportContext, x: Value, dim: int, index: Value, src: Value,
    reduce: Literal["sum", "prod", "mean", "amax", "amin"], *, include_self: bool = True,
) -> Value:  # fmt: skip
    x, src = countable(g, x), countable(g, src)
    if not include_self:
        kind: Any = reduce.removeprefix("a")
        x = scatter(g, x, dim, index, neutral_element(kind, x.dtype))
    y = scatter(g, x, dim, index, src, reduce=reduce)
    if reduce != "mean":
        return y
    counts = scatter(g, slicing.full(g, x.shape, int(include_self), INT64), dim, index, 1, reduce="add")
    counts = g.pointwise(lambda n: where(n < 1, 1, n).cast(y.dtype), counts)
    return g.pointwise(Term.__truediv__ if y.dtype.kind == "f" else arithmetic.floor_divide_term, y, counts)


@importer("masked_scatter")
def masked_scatter(g: ImportContext, x: Value, mask: Value, source: Value) -> Value:
    x, mask = g.expand(x, mask.shape), g.expand(mask, x.shape)
    if source.type.size == 0:
        return x
    counts = g.apply(Accumulate("add", 0), g.cast(g.reshape(mask, (x.type.size,)), INT64))
    places = g.pointwise(lambda n: where(n < 1, 0, n - 1), g.reshape(counts, x.shape))
    return g.pointwise(where, mask, take(g, source, places), x)


@importer("one_hot")
def one_hot(g: ImportContext, x: Value, num_classes: Dim = -1) -> Value:
    if num_classes == -1:
        raise unsupported("one_hot without num_classes")
    classes = indexing.checked(g, _from_front(g, g.reshape(x, (*x.shape, 1)), num_classes), num_classes)
    return g.pointwise(Term.equals, classes, slicing.arange(g, num_classes))


def _coordinates(g: ImportContext, mask: Value, totals: Value, count: Value) -> Value:
    return g.apply(NonZero(maximum(g.dim(count), 0)), mask, totals)


@importer("nonzero")
def nonzero(g: ImportContext, x: Value) -> Inline:
    rank = x.rank

    def by_element(g: ImportContext, *counted: Value) -> Value:
        return arithmetic.swap_last(g, g.slice(_coordinates(g, *counted), 0, 0, rank))

    return g.then(by_element, *count_nonzero(g, g.with_rank(x, max(rank, 1))))


@importer("nonzero_numpy where")
def nonzero_by_axis(g: ImportContext, x: Value) -> Inline:
    def by_axis(g: ImportContext, *counted: Value) -> tuple[Value, ...]:
        return tuple(unbind(g, _coordinates(g, *counted)))

    return g.then(by_axis, *count_nonzero(g, g.with_rank(x, max(x.rank, 1))))


@importer("masked_select")
def masked_select(g: ImportContext, x: Value, mask: Value) -> OnHost:
    def select(*arrays: np.ndarray) -> np.ndarray:
        x, mask = np.broadcast_arrays(arrays[0], arrays[-1])
        return x[mask]

    return OnHost(select, [(None,)], folds=True)


def _bucketize(x: np.ndarray, boundaries: np.ndarray, right: bool) -> np.ndarray:
    return np.searchsorted(boundaries, x, "right" if right else "left")


@importer("bucketize.Tensor")
def bucketize(
    g: ImportContext, x: Value, boundaries: Value, *, out_int32: bool = False, right: bool = False
) -> tuple[Value, ...]:
    return g.host(_bucketize, unified(g, x, boundaries), [TensorType(INT64, x.shape)], right)
