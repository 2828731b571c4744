"""Builds the graph for a tape, over sizes that are as symbolic as its ops allow."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tallow.ir.graph import Graph, Value
from tallow.ir.guards import Condition, SizeFacts
from tallow.ir.sizes import Dim, Sym, variable
from tallow.ir.types import INT64, TensorType
from tallow.lazy.cells import kind_of
from tallow.lazy.sites import stand_in
from tallow.ops.builder import GraphBuilder

_MAX_BUILDS = 4


class Structure(NamedTuple):
    """All that a plan depends on. The entries are a tape's."""

    entries: tuple[tuple, ...]
    outputs: tuple[int, ...]


def build_graph(structure: Structure, shapes: Sequence[tuple[int, ...]], sizes: Sequence[int]) -> Graph:
    """The inputs are the leaves, a vector of the numbers of each type, and the `sizes` if there are any.

    Every size starts as a variable of its own. Ops then ask that some be equal, or have one value (the
    channels of a convolution), and the graph is built again with that known: kernels are better for it.
    """
    settled: dict[Sym, Dim] = {}
    for _ in range(_MAX_BUILDS):
        graph = _Build(settled, shapes, sizes).graph(structure)
        if not _settle(graph.facts, settled):
            break
    return graph


def _resolved(size: Dim, settled: dict[Sym, Dim]) -> Dim:
    while isinstance(size, Sym) and size in settled:
        size = settled[size]
    return size


def _settle(facts: SizeFacts, settled: dict[Sym, Dim]) -> bool:
    """Adds the plain equations among the guards to `settled`. False if there are none."""
    before = len(settled)
    symbols = {symbol.atom: symbol for symbol in facts.hints}
    for condition in facts.guards:
        named = _equated(condition, symbols)
        if len(named) == 1:
            named.append(facts.hint(named[0]))
        if named:
            a, b = (_resolved(size, settled) for size in named)
            if a != b:
                settled.update({b: a} if isinstance(b, Sym) else {a: b})  # type: ignore[dict-item]
    return len(settled) > before


def _equated(condition: Condition, symbols: dict) -> list[Dim]:
    """The one variable that `condition` fixes, the two that it makes equal, or none."""
    if condition.relation != "==" or not isinstance(condition.size, Sym):
        return []
    terms = condition.size.terms
    if any(len(monomial) > 1 or (monomial and monomial[0] not in symbols) for monomial in terms):
        return []
    named = [symbols[monomial[0]] for monomial in terms if monomial]
    are_equal = len(named) == len(terms) == 2 and sum(terms.values()) == 0
    return named if len(named) == 1 or are_equal else []


class _Build:
    def __init__(
        self, settled: dict[Sym, Dim], shapes: Sequence[tuple[int, ...]], sizes: Sequence[int]
    ) -> None:
        self._settled, self._hints, self._serials = settled, dict[Sym, int](), itertools.count()
        # A 1 is nearly always there to broadcast, except as a batch.
        self._shapes = [
            tuple(self._size(size, is_fixed=size == 1 and axis > 0) for axis, size in enumerate(shape))
            for shape in shapes
        ]
        self._sizes = [self._size(size) for size in sizes]

    def _size(self, hint: int, *, is_fixed: bool = False) -> Dim:
        size = _resolved(variable(f"s{next(self._serials)}", natural=hint >= 0), self._settled)
        if is_fixed or not isinstance(size, Sym):
            return hint
        self._hints[size] = hint
        return size

    def _leaves(self, g: GraphBuilder, structure: Structure) -> list[Value]:
        entries = [entry for entry in structure.entries if entry[0] is None]
        for (_, dtype, described), shape in zip(entries, self._shapes, strict=True):
            is_frozen = isinstance(described, tuple)
            leaf = g.input(f"tensor {len(g.inputs)}", TensorType(dtype, described if is_frozen else shape))
            leaf.is_weight = is_frozen
        return list(g.inputs)

    def _scalars(self, g: GraphBuilder, structure: Structure) -> dict[type, Iterator[Value | Dim]]:
        """The operands that are no tensors, in order, by their class."""
        kinds = [kind for entry in structure.entries if entry[0] for kind in entry[1:] if type(kind) is type]
        scalars: dict[type, Iterator[Value | Dim]] = {int: iter(self._sizes)}
        for kind, count in Counter(kind for kind in kinds if kind is not int).items():
            scalars[kind] = _elements(g, g.input("numbers", TensorType(np.dtype(kind), (count,))), count)
        if self._sizes:
            sizes = g.input("sizes", TensorType(INT64, (len(self._sizes),)))
            sizes.elements = np.array(self._sizes, object)
        return scalars

    def graph(self, structure: Structure) -> Graph:
        g = GraphBuilder(SizeFacts(self._hints))
        leaves, scalars = iter(self._leaves(g, structure)), self._scalars(g, structure)
        values: list[Value] = []
        for slot, (recipe, *references) in enumerate(structure.entries):
            if recipe is None:
                values.append(next(leaves))
                continue
            g.facts.origin = stand_in(slot, kind_of(recipe))
            operands = [
                values[each] if type(each) is int else None if each is None else next(scalars[each])
                for each in references
            ]
            values.append(recipe[0](g, *recipe[1:], *operands))
        return g.finish([values[slot] for slot in structure.outputs])


def _elements(g: GraphBuilder, vector: Value, count: int) -> Iterator[Value]:
    return (g.reshape(g.slice(vector, 0, index, 1), ()) for index in range(count))
