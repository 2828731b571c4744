"""Ops that rearrange a tensor's axes."""

from __future__ import annotations

from typing import Literal

from tallow.frontends.common.importers import Flag, Ints
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.registry import MICROSOFT, importer
from tallow.ir.graph import Value
from tallow.ir.guards import at_least, equal
from tallow.ir.sizes import Dim, Sym, divide_exactly, product
from tallow.ops.compose import windows
from tallow.ops.compose.arithmetic import drop_axes


@importer("Reshape")
def reshape(
    g: ImportContext, x: Value, target: Value | None = None, *, shape: Ints = (), allowzero: Flag = 0
) -> Value:
    asked = tuple(shape if target is None else g.dims(target))
    sizes: list[Dim] = []
    for axis, size in enumerate(asked):
        copies = not allowzero and axis < x.rank
        may_be_special = isinstance(size, Sym) and not (copies and size == x.shape[axis])
        if may_be_special and not g.facts.decide(at_least(size, int(copies)), guess=True):
            size = g.facts.concrete(size)
        sizes.append(x.shape[axis] if size == 0 and copies else size)
    _keep_leading_sizes(g, x, sizes)
    if sizes.count(-1) == 1:
        known = [size for size in sizes if size != -1]
        # Equal factors cancel first, which keeps the rest right when one of them is zero.
        whole = list(x.shape)
        for size in [size for size in known if isinstance(size, Sym)]:
            if size in whole:
                whole.remove(size)
                known.remove(size)
        sizes[sizes.index(-1)] = product(whole) // product(known)
        g.facts.require(equal(product(sizes), x.type.size), "can't reshape {} to {}", x.shape, asked)
    return g.reshape(x, sizes)


def _keep_leading_sizes(g: ImportContext, x: Value, sizes: list[Dim]) -> None:
    """An exporter may fix a size in one place and compute it in another, which would cost a copy.

    Where the sizes don't add up as they are written, a computed one is assumed to equal `x`'s fixed one.
    """
    for axis, (old, new) in enumerate(zip(x.shape, sizes, strict=False)):
        if old == new or (new == -1 and len(sizes) == x.rank):
            continue
        if not (isinstance(old, int) and isinstance(new, Sym)):
            return
        known = product(size for size in sizes if size != -1)
        adds_up = divide_exactly(x.type.size, known) is not None if -1 in sizes else known == x.type.size
        if adds_up or not g.facts.decide(equal(old, new), guess=True):
            return
        sizes[axis] = old


@importer("Flatten")
def flatten(g: ImportContext, x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else g.axis(axis, x.rank)
    return g.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@importer("Squeeze")
def squeeze(g: ImportContext, x: Value, chosen: Value | None = None, *, axes: Ints = ()) -> Value:
    dropped = [g.axis(axis, x.rank) for axis in (axes if chosen is None else g.ints(chosen))]
    if not dropped:
        dropped = [axis for axis, size in enumerate(x.shape) if g.facts.decide(equal(size, 1))]
    for axis in dropped:
        g.facts.require(equal(x.shape[axis], 1), "can't squeeze axis {} of {}", axis, x.shape)
    return drop_axes(g, x, dropped)


@importer("ExpandDims", domain=MICROSOFT)
@importer("Unsqueeze")
def unsqueeze(g: ImportContext, x: Value, chosen: Value | None = None, *, axes: Ints = ()) -> Value:
    added, shape = axes if chosen is None else g.ints(chosen), list(x.shape)
    for axis in sorted(g.axes(added, x.rank + len(added))):
        shape.insert(axis, 1)
    return g.reshape(x, shape)


@importer("Transpose")
def transpose(g: ImportContext, x: Value, *, perm: Ints | None = None) -> Value:
    return g.transpose(x, range(x.rank)[::-1] if perm is None else g.axes(perm, x.rank))


@importer("Expand")
def expand(g: ImportContext, x: Value, shape: Value) -> Value:
    return g.expand(x, g.dims(shape))


@importer("Tile")
def tile(g: ImportContext, x: Value, repeats: Value) -> Value:
    counts = g.dims(repeats)
    if len(counts) != x.rank:
        raise g.facts.error(f"{len(counts)} repeat counts don't fit {x.type}")
    apart: list[Dim] = []
    repeated: list[Dim] = []
    for count, size in zip(counts, x.shape, strict=True):
        apart += [size] if count == 1 or size == 1 else [1, size]
        repeated += [count * size] if count == 1 or size == 1 else [count, size]
    tiled = g.expand(g.reshape(x, apart), repeated)
    return g.reshape(tiled, [count * size for count, size in zip(counts, x.shape, strict=True)])


@importer("Concat")
def concat(g: ImportContext, first: Value, *others: Value, axis: int = 1) -> Value:
    # Exporters join an empty list of any rank to a tensor, as PyTorch allows.
    rank = max(part.rank for part in (first, *others))

    def is_empty_list(part: Value) -> bool:
        return part.shape == (0,) or (part.rank == 1 < rank and g.facts.decide(equal(part.shape[0], 0)))

    parts = [part for part in (first, *others) if not is_empty_list(part)] or [first]
    return g.concat(parts, g.axis(axis, parts[0].rank))


@importer("DepthToSpace", "SpaceToDepth")
def move_blocks(g: ImportContext, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    g.expect_rank(x, 4)
    if blocksize < 1:
        raise g.invalid(f"the block size is {blocksize}")
    move = windows.depth_to_space if g.step.origin.kind == "DepthToSpace" else windows.space_to_depth
    return move(g, x, blocksize, channels_first=mode == "CRD")
