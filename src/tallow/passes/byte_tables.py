"""Finds what depends on a single quantised number, such as SiLU with all its roundings, and tabulates it."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tallow.ir.graph import Graph, Node, Value
from tallow.ir.types import FLOAT32
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.conversions import Quantize
from tallow.ops.pointwise import Pointwise
from tallow.ops.quantized import UINT8, LookUp
from tallow.passes.quantized_forms import activation, numbers

_EVERY_BYTE = np.arange(256, dtype=UINT8)
_MAX_SIBLINGS = 8


class Table(NamedTuple):
    """A value that is `entries[root]`."""

    root: Value
    entries: np.ndarray


class ByteTables:
    def __init__(self, g: GraphBuilder) -> None:
        self._g = g
        self._known: dict[Value, Table] = {}

    def _table(self, value: Value) -> Table | None:
        if (form := activation(value)) is None or numbers(value) is not None:
            return self._known.get(value)
        root, levels = self._known.get(form.levels) or Table(form.levels, _EVERY_BYTE)
        with np.errstate(all="ignore"):
            return Table(root, (levels.astype(FLOAT32) - form.zero.ravel()) * form.scale.ravel())

    def note(self, node: Node) -> None:
        """Tabulates a pointwise op, if it reads only one root and single numbers."""
        assert isinstance(node.op, Pointwise)
        tables = [self._table(x) for x in node.inputs]
        if len(roots := {table.root for table in tables if table}) != 1:
            return
        operands = []
        for x, table in zip(node.inputs, tables, strict=True):
            if (array := table.entries if table else numbers(x) if x.type.size == 1 else None) is None:
                return
            operands.append(array.ravel())
        self._known[node.output] = Table(roots.pop(), node.op.reference(*operands))

    def quantized(self, x: Value, scale: np.float32, zero: int) -> Value | None:
        """`x` as uint8, if it has a table."""
        if (table := self._table(x)) is None:
            return None
        if (form := activation(x)) and form[1:] == (scale, zero):
            return form.levels
        entries = Quantize().reference(table.entries, np.array([scale]), np.array([zero]))
        if (entries == _EVERY_BYTE).all():
            return table.root
        result = self._g.apply(LookUp(), table.root, constant(entries))
        self._known[result] = Table(table.root, entries)
        return result

    def chain(self, graph: Graph) -> None:
        """Lets a table read an earlier one's result. Their root, with one reader left, is never stored."""
        siblings: dict[Value, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            if not isinstance(node.op, LookUp) or node.output not in self._known:
                continue
            root, entries = self._known[node.output]
            for earlier in siblings[root][:_MAX_SIBLINGS]:
                levels, onward = self._known[earlier.output].entries, np.zeros_like(entries)
                onward[levels] = entries
                if (onward[levels] == entries).all():
                    node.inputs = earlier.output, constant(onward)
                    break
            siblings[root].append(node)
