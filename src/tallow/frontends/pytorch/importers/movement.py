"""Ops that copy elements to places that follow from sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from tallow.frontends.common.lowering import ImportContext, OnHost
from tallow.frontends.pytorch.importers.views import diagonal, flatten, unsqueeze, written
from tallow.frontends.pytorch.operands import Scalar, axes_of, result_dtype, tensor, with_axis
from tallow.frontends.pytorch.registry import importer
from tallow.ir.graph import Value
from tallow.ir.guards import equal
from tallow.ir.sizes import Dim, product
from tallow.ir.types import INT64, replaced
from tallow.ops.compose import arithmetic, slicing, windows

_MODES: dict[str, slicing.PadMode] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@importer("cat concat concatenate")
def cat(g: ImportContext, tensors: list[Value], dim: int = 0) -> Value:
    parts = [x for x in tensors if x.shape != (0,)] or tensors[:1]  # PyTorch joins those with anything.
    axis = g.axis(dim, parts[0].rank) if parts[0].shape != (0,) else 0
    parts = [x for x in parts if x.shape[axis] != 0] or parts[:1]
    return g.concat([g.cast(x, result_dtype(g)) for x in parts], axis)


@importer("stack")
def stack(g: ImportContext, tensors: list[Value], dim: int = 0) -> Value:
    return cat(g, [unsqueeze(g, x, dim) for x in tensors], dim)


@importer("hstack")
def hstack(g: ImportContext, tensors: list[Value]) -> Value:
    return cat(g, [g.with_rank(x, 1) for x in tensors], int(tensors[0].rank > 1))


@importer("vstack row_stack")
def vstack(g: ImportContext, tensors: list[Value]) -> Value:
    return cat(g, [g.with_rank(x, 2) for x in tensors])


@importer("broadcast_tensors")
def broadcast_tensors(g: ImportContext, tensors: list[Value]) -> list[Value]:
    widest = tensors[0]
    for x in tensors[1:]:
        widest = g.expand(widest, x.shape)
    return [g.expand(x, widest.shape) for x in tensors]


@importer("meshgrid meshgrid.indexing")
def meshgrid(g: ImportContext, tensors: list[Value], *, indexing: Literal["ij", "xy"] = "ij") -> list[Value]:
    axes = list(range(len(tensors)))
    axes[:2] = axes[:2] if indexing == "ij" else axes[:2][::-1]
    lines = [arithmetic.along(g, x, axis, len(axes)) for x, axis in zip(tensors, axes, strict=True)]
    return broadcast_tensors(g, lines)


@importer("repeat tile")
def repeat(g: ImportContext, x: Value, repeats: list[Dim]) -> Value:
    x = g.with_rank(x, len(repeats))
    for axis, count in enumerate(repeats, x.rank - len(repeats)):
        x = _repeated(g, x, axis, axis, count)
    return x


def _repeated(g: ImportContext, x: Value, axis: int, new_axis: int, count: Dim) -> Value:
    if count == 1:
        return x
    spaced = unsqueeze(g, x, new_axis)
    spread = g.expand(spaced, replaced(spaced.shape, new_axis, count))
    return g.reshape(spread, replaced(x.shape, axis, x.shape[axis] * count))


@importer("repeat_interleave.self_int")
def repeat_each(
    g: ImportContext, x: Value, repeats: Dim, dim: int | None = None, *, output_size: Dim | None = None
) -> Value:
    x, axis = (flatten(g, x), 0) if dim is None else with_axis(g, x, dim)
    return _repeated(g, x, axis, axis + 1, repeats)


@importer("repeat_interleave.self_Tensor")
def repeat_by_counts(
    g: ImportContext, x: Value, repeats: Value, dim: int | None = None, *, output_size: Dim | None = None
) -> OnHost:
    shape = (None,) if dim is None else replaced(x.shape, g.axis(dim, x.rank), None)  # type: ignore[arg-type]
    return OnHost(lambda x, repeats, *size: x.repeat(repeats, dim), [shape], folds=True)


@importer("flip")
def flip(g: ImportContext, x: Value, dims: list[int]) -> Value:
    for axis in axes_of(g, x, dims) if dims else ():
        x = x if x.shape[axis] == 0 else slicing.flip(g, x, axis)
    return x


@importer("roll")
def roll(g: ImportContext, x: Value, shifts: list[Dim], dims: list[int] | None = None) -> Value:
    if x.type.size == 0:
        return x
    if not dims:
        return g.reshape(roll(g, flatten(g, x), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        axis = g.axis(dim, x.rank)
        size = x.shape[axis]
        tail = shift % size
        if tail != 0:
            x = g.concat([g.slice(x, axis, size - tail, tail), g.slice(x, axis, 0, size - tail)], axis)
    return x


@importer("constant_pad_nd")
def constant_pad(g: ImportContext, x: Value, pad: list[Dim], value: Scalar = 0) -> Value:
    return slicing.pad_last_axes(g, x, pad, "constant", tensor(g, value, x.dtype))


@importer("pad")
def pad_by_mode(
    g: ImportContext, x: Value, pad: list[Dim],
    mode: Literal["constant", "reflect", "replicate", "circular"] = "constant", value: Scalar | None = None,
) -> Value:  # fmt: skip
    if mode == "constant":
        return constant_pad(g, x, pad, value or 0)
    return slicing.pad_last_axes(g, x, pad, _MODES[mode], None)


def _padding(mode: slicing.PadMode) -> Callable[..., Value]:
    def pad(g: ImportContext, x: Value, padding: list[Dim]) -> Value:
        return slicing.pad_last_axes(g, x, padding, mode, None)

    return pad


importer("reflection_pad1d reflection_pad2d reflection_pad3d")(_padding("reflect"))
importer("replication_pad1d replication_pad2d replication_pad3d")(_padding("edge"))


@importer("tril")
def tril(g: ImportContext, x: Value, diagonal: Scalar = 0) -> Value:
    return slicing.triangle(g, x, tensor(g, diagonal, INT64), upper=False)


@importer("triu")
def triu(g: ImportContext, x: Value, diagonal: Scalar = 0) -> Value:
    return slicing.triangle(g, x, tensor(g, diagonal, INT64), upper=True)


@importer("diag_embed")
def diag_embed(g: ImportContext, x: Value, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Value:
    pair, batch = g.axes([dim1, dim2], x.rank + 1), iter(x.shape)
    shape = [x.shape[-1] + abs(offset) if axis in pair else next(batch) for axis in range(x.rank + 1)]
    return written(g, slicing.full(g, shape, 0, x.dtype), lambda y: diagonal(g, y, offset, *pair), x)


@importer("diag")
def diag(g: ImportContext, x: Value, offset: int = 0) -> Value:
    return diag_embed(g, x, offset) if x.rank == 1 else diagonal(g, x, offset)


def _shuffling(shuffle: Callable[..., Value]) -> Callable[..., Value]:
    def compute(g: ImportContext, x: Value, factor: int) -> Value:
        y = shuffle(g, g.reshape(x, (product(x.shape[:-3]), *x.shape[-3:])), factor, channels_first=True)
        return g.reshape(y, (*x.shape[:-3], *y.shape[1:]))

    return compute


importer("pixel_shuffle")(_shuffling(windows.depth_to_space))
importer("pixel_unshuffle")(_shuffling(windows.space_to_depth))


@importer("channel_shuffle")
def channel_shuffle(g: ImportContext, x: Value, groups: int) -> Value:
    batch, channels, *space = x.shape
    g.facts.require(equal(channels % groups, 0), "{} channels don't make {} groups", channels, groups)
    grouped = g.reshape(x, (batch, groups, channels // groups, *space))
    return g.reshape(g.transpose(grouped, (0, 2, 1, *range(3, grouped.rank))), x.shape)
