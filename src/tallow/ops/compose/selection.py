"""The halves of `numpy.nonzero`, between which a front end must wait for the count."""

from __future__ import annotations

from tallow.ir.graph import Value
from tallow.ir.types import BOOL
from tallow.ops.builder import GraphBuilder
from tallow.ops.scans import Accumulate
from tallow.ops.selection import CountTrue


def count_nonzero(g: GraphBuilder, x: Value) -> tuple[Value, Value, Value]:
    """The two inputs of a `NonZero`, and its count."""
    mask = g.cast(x, BOOL)
    totals = g.apply(Accumulate("add", 0), g.apply(CountTrue(), mask))
    return mask, totals, g.reshape(g.slice(totals, 0, totals.shape[0] - 1, 1), ())
