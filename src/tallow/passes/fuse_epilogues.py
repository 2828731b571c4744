"""Makes a pointwise op the epilogue of the op that feeds it: bias, activation, residual."""

from __future__ import annotations

from tallow.ir.formula import Formula
from tallow.ir.graph import Graph, Node, Value
from tallow.ir.types import FLOAT32
from tallow.ops.linear import MatMul
from tallow.ops.packed import PackedMatMul
from tallow.ops.pointwise import Fused, Pointwise
from tallow.ops.quantized import INT8, UINT8, IntegerMatMul
from tallow.ops.reductions import Normalize
from tallow.ops.windows import Conv, Pool
from tallow.passes.rewriting import Readers, decline, repeats_nothing, rewrite

TAKES_EPILOGUE = (Conv, MatMul, PackedMatMul, IntegerMatMul, Pool, Normalize)


def fuse_epilogues(graph: Graph) -> None:
    readers = Readers(graph)
    position = {node: index for index, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        if not isinstance(node.op, Pointwise):
            continue
        cores = {x.node for x in node.inputs if x.node and isinstance(x.node.op, TAKES_EPILOGUE)}
        # The latest is best: the others' results are then ready, and can be read as operands.
        for core in sorted(cores, key=position.__getitem__, reverse=True):
            reason = _obstacle(core.output, node, readers)
            if reason is None:
                _fuse(core, node, node.op.formula)
                break
            decline(core, f"the pointwise op after it is a step of its own: {reason}")


def _obstacle(value: Value, reader: Node, readers: Readers) -> str | None:
    if readers.sole(value) is None:
        return f"its result {readers.why_shared(value)}"
    if not repeats_nothing(value, reader.output):
        return "it broadcasts the result"
    gives_bytes = (
        value.node and isinstance(value.node.op, IntegerMatMul) and reader.output.dtype in (UINT8, INT8)
    )
    if any(x.dtype != FLOAT32 for x in (reader.inputs if gives_bytes else (*reader.inputs, reader.output))):
        return "it is not all in float32"
    return None


def _fuse(core: Node, node: Node, formula: Formula) -> None:
    inputs = list(dict.fromkeys([core.output, *node.inputs]))
    places = [inputs.index(value) for value in node.inputs]
    epilogue = Formula.trace(
        lambda *terms: formula.inline(*(terms[i] for i in places)), [FLOAT32] * len(inputs)
    )
    rewrite(node, Fused(core.op, len(core.inputs), epilogue), [*core.inputs, *inputs[1:]], [core])
