"""Gives GELU one form, however an exporter has spelt it: no division, no operands, and one kernel."""

from __future__ import annotations

import math

from tallow.ir.graph import Graph
from tallow.ir.types import FLOAT32
from tallow.ops.builder import GraphBuilder
from tallow.ops.compose.activations import gelu
from tallow.ops.pointwise import Pointwise
from tallow.passes.patterns import Pattern, find
from tallow.passes.rewriting import rewrite

_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def _halved_product(step: Pattern) -> Pattern:
    doubled = ("add", step, 1)
    return [
        ("mul", ("mul", "x", doubled), 0.5),
        ("mul", ("mul", "x", 0.5), doubled),
        ("mul", ("mul", doubled, 0.5), "x"),
    ]


_CUBIC_TERM = [
    ("mul", ("mul", ("mul", "x", "x"), "x"), _CUBIC),
    ("mul", ("mul", ("mul", "x", _CUBIC), "x"), "x"),
]
_FORMS = {
    False: _halved_product(("erf", [("div", "x", math.sqrt(2)), ("mul", "x", math.sqrt(0.5))])),
    True: _halved_product(("tanh", ("mul", ("add", "x", _CUBIC_TERM), _SLOPE))),
}


def fuse_gelu(graph: Graph) -> None:
    pointwise = [(node, node.op.formula) for node in graph.nodes if isinstance(node.op, Pointwise)]
    if not any(step.op in ("erf", "tanh") for _, formula in pointwise for step in formula.instructions):
        return
    for node, formula in pointwise:
        for approximate, form in _FORMS.items():
            match = formula.dtype == FLOAT32 and find(form, node.output)
            if match and match.x.type == node.output.type:
                g = GraphBuilder(graph.facts)
                gelu(g, g.input("x", match.x.type), approximate=approximate)
                rewrite(node, g.nodes[-1].op, [match.x], match.nodes[:0:-1])
                break
