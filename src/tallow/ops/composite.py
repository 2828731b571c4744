"""Ops that stand for several simpler ones."""

from __future__ import annotations

from typing import Any

from tallow.ir.graph import Op, Value
from tallow.ops.builder import GraphBuilder


class Composite(Op):
    def decompose(self, g: GraphBuilder, *inputs: Any) -> Value | tuple[Value, ...]:
        """The same results from other primitives, for a back end that has no kernel for this one."""
        raise NotImplementedError
