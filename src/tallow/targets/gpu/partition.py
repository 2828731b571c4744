"""Cuts a graph into segments that take turns on the GPU and the CPU, with as few crossings as can be."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import NamedTuple

from tallow.ir.graph import Graph, Node, Value
from tallow.ops.host import Table
from tallow.ops.state import versions_of
from tallow.ops.views import ViewOp
from tallow.targets.gpu.codegen.types import STORED
from tallow.targets.gpu.lowering import obstacle
from tallow.targets.gpu.profiles import Limits


class Segment(NamedTuple):
    """A call's arrays are numbered: the graph's inputs, its outputs, and then what only segments pass on."""

    graph: Graph
    reasons: tuple[str, ...]  # Why it runs on the CPU. There are none for the GPU's segments.
    reads: list[int]
    writes: list[int]


def _is_free(node: Node | None) -> bool:
    """Such a node costs nothing, so each segment that needs it has a copy of its own."""
    return node is not None and isinstance(node.op, ViewOp | Table)


def _root(value: Value) -> Value:
    while value.node and isinstance(value.node.op, ViewOp):
        (value,) = value.node.inputs
    return value


def partition(graph: Graph, limits: Limits) -> list[Segment]:
    # Turns alternate, the CPU's being even. Each node takes the earliest that it can.
    turns: dict[Value, int] = {}
    members: dict[int, list[Node]] = defaultdict(list)
    reasons: dict[int, list[str]] = defaultdict(list)
    for node in itertools.filterfalse(_is_free, graph.nodes):
        reason = obstacle(node, limits)
        turn = max((turns.get(_root(value), 0) for value in node.inputs), default=0)
        turn += turn % 2 == bool(reason)
        members[turn].append(node)
        reasons[turn] += [reason] if reason else []
        turns.update(dict.fromkeys(node.outputs, turn))

    results: dict[int, list[tuple[Value, int]]] = defaultdict(list)
    numbers: dict[Value, int] = {}
    for number, value in enumerate(graph.outputs, len(graph.inputs)):
        results[turns.get(_root(value), int(value.dtype in STORED))].append((value, number))
        numbers.setdefault(value, number)
        if _root(value) not in turns and value.dtype not in STORED:
            reasons[0].append(f"shaders have no {value.dtype}")
    numbers.update((value, number) for number, value in enumerate(graph.inputs))
    unused = itertools.count(len(graph.inputs) + len(graph.outputs))
    for turn, nodes in members.items():
        for value in (_root(value) for node in nodes for value in node.inputs):
            if turns.get(value, turn) != turn and value not in numbers:
                numbers[value] = next(unused)
                results[turns[value]].append((value, numbers[value]))
    segments = [
        _segment(graph, members[turn], results[turn], numbers, reasons[turn]) for turn in sorted(results)
    ]
    for source, target in graph.states.items():
        readers = [segment for segment in segments if source in segment.reads]
        if len(readers) == 1 and not readers[0].reasons:
            _declare_state(readers[0], source, len(graph.inputs) + target)
    return segments


def _declare_state(segment: Segment, source: int, target: int) -> None:
    """It is only updated in place if all its versions are in one segment. Otherwise they are copies."""
    if target in segment.writes:
        graph, source, target = segment.graph, segment.reads.index(source), segment.writes.index(target)
        if versions_of(graph.outputs[target])[-1] is graph.inputs[source]:
            graph.states[source] = target


def _segment(
    graph: Graph,
    members: list[Node],
    results: list[tuple[Value, int]],
    numbers: dict[Value, int],
    reasons: list[str],
) -> Segment:
    needed, included = {value for value, _ in results}, set(members)
    for node in reversed(graph.nodes):
        if node in included or (_is_free(node) and node.output in needed):
            included.add(node)
            needed.update(node.inputs)
    copies: dict[Value, Value] = {}
    inputs: list[Value] = []
    reads: list[int] = []

    def copy_of(value: Value) -> Value:
        if value not in copies and not value.is_constant:
            copies[value] = Value(value.type, value.name)
            copies[value].is_weight = value.is_weight
            inputs.append(copies[value])
            reads.append(numbers[value])
        return copies.get(value, value)

    nodes = []
    for node in filter(included.__contains__, graph.nodes):
        operands = list(map(copy_of, node.inputs))
        copies.update((value, Value(value.type, value.name)) for value in node.outputs)
        nodes.append(Node(node.op, operands, [copies[value] for value in node.outputs], node.origins))
        nodes[-1].declined = node.declined
    outputs = [copy_of(value) for value, _ in results]
    writes = [number for _, number in results]
    return Segment(Graph(inputs, nodes, outputs, graph.facts), tuple(dict.fromkeys(reasons)), reads, writes)
