"""Sequences whose tensors have one shape, which a graph can hold at any length."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tallow.ir.graph import Value
from tallow.ir.guards import equal
from tallow.ir.types import STRING, TensorType
from tallow.ops.builder import GraphBuilder


@dataclass(frozen=True, eq=False)
class Stack:
    """A sequence whose tensors lie along the first axis of `rows`."""

    rows: Value


@dataclass(frozen=True, eq=False)
class Growing:
    """A sequence that a loop carries, as its body sees it: there is only the end to add to."""

    start: object  # Stands for whatever it held when the trip began.
    rows: Value | None = None  # What has been added since.


def as_type(g: GraphBuilder, x: object, type_: TensorType) -> Value | None:
    """`x` with the very sizes of `type_`, if it is a tensor that can be assumed to have them."""
    if not isinstance(x, Value) or (x.dtype, x.rank) != (type_.dtype, type_.rank):
        return None
    is_alike = all(g.facts.decide(equal(a, b)) for a, b in zip(x.shape, type_.shape, strict=True))
    return g.reshape(x, type_.shape) if is_alike else None


def as_row(g: GraphBuilder, x: Value) -> Value:
    return g.reshape(x, (1, *x.shape))


def joined_rows(g: GraphBuilder, blocks: Sequence[Value]) -> Value | None:
    """The blocks along their first axis, or None if their rows differ."""
    first, parts = blocks[0], []
    for block in blocks:
        if (part := as_type(g, block, first.type.with_shape((block.shape[0], *first.shape[1:])))) is None:
            return None
        parts.append(part)
    return None if first.dtype == STRING else g.concat(parts, 0)


def extended(g: GraphBuilder, items: object, rows: Value) -> Stack | Growing | None:
    """A sequence with `rows` added at its end, or None if a graph can't hold that."""
    if isinstance(items, Stack | Growing):
        blocks = [items.rows] if items.rows else []
    elif isinstance(items, list) and all(isinstance(item, Value) for item in items):
        blocks = [as_row(g, item) for item in items]
    else:
        return None
    if (whole := joined_rows(g, [*blocks, rows])) is None:
        return None
    return Growing(items.start, whole) if isinstance(items, Growing) else Stack(whole)
