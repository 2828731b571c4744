"""Notes for `explain`: layers that lose their quantisation, and work on constants that calls repeat."""

from __future__ import annotations

from tallow.ir.graph import Graph, Value
from tallow.ops.conversions import Dequantize
from tallow.ops.linear import MatMul
from tallow.ops.views import ViewOp
from tallow.ops.windows import Conv
from tallow.passes.quantized_forms import dequantizer
from tallow.passes.rewriting import decline

RUNS_IN_FLOAT = "it is quantised in the file, but runs in float32"
REPEATED = "it depends on constants alone, but is repeated on every call: it is too large or costly to fold"


def note_float_layers(graph: Graph) -> None:
    """Runs just before the conversions that are left become arithmetic."""
    if not any(isinstance(node.op, Dequantize) for node in graph.nodes):
        return
    for node in graph.nodes:
        if not isinstance(node.op, Conv | MatMul) or any(RUNS_IN_FLOAT in each for each in node.declined):
            continue
        left, right = (dequantizer(x)[0] for x in node.inputs)
        if left and right:
            decline(node, f"{RUNS_IN_FLOAT}: integer kernels need the CPU and float32 scales")
        elif left or right:
            decline(node, f"{RUNS_IN_FLOAT}: only its {'input is' if left else 'weights are'} quantised")


def note_repeated_work(graph: Graph) -> None:
    fixed: set[Value] = set()
    for node in graph.nodes:
        # An op that may not be folded, such as a random one, gives something new each time.
        if node.inputs and node.op.is_foldable() and all(x.is_constant or x in fixed for x in node.inputs):
            fixed.update(node.outputs)
            if not isinstance(node.op, ViewOp):
                decline(node, REPEATED)
