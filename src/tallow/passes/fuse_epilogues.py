"""Makes a pointwise op the epilogue of the op that feeds it: bias, activation, residual."""

from __future__ import annotations

from tallow.ir.formula import Formula, Term, identity
from tallow.ir.graph import Graph, Node, Op
from tallow.ir.types import FLOAT32, INT32
from tallow.ops.linear import MatMul
from tallow.ops.packed import PackedMatMul
from tallow.ops.pointwise import Fused, Pointwise
from tallow.ops.quantized import INT8, INTEGER_SUMS, UINT8
from tallow.ops.reductions import Normalize
from tallow.ops.windows import Conv, Pool
from tallow.passes.rewriting import Readers, decline, repeats_nothing, rewrite

TAKES_EPILOGUE = (Conv, MatMul, PackedMatMul, *INTEGER_SUMS, Pool, Normalize)
_BYTES = UINT8, INT8


def fuse_epilogues(graph: Graph) -> None:
    readers = Readers(graph)
    position = {node: index for index, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        if not isinstance(node.op, Pointwise):
            continue
        cores = {x.node for x in node.inputs if x.node and takes_epilogue(x.node.op)}
        # The latest is best: the others' results are then ready, and can be read as operands.
        for core in sorted(cores, key=position.__getitem__, reverse=True):
            reason = _obstacle(core, node, readers)
            if reason is None:
                _fuse(core, node, node.op.formula)
                break
            if not isinstance(core.op, Fused):
                decline(core, f"the pointwise op after it is a step of its own: {reason}")


def fuse_roundings(graph: Graph) -> None:
    """Rounds integer sums to bytes ahead of other fusion, which would store one of two added as int32."""
    readers = Readers(graph)
    for node in graph.nodes:
        if isinstance(node.op, Pointwise) and node.output.dtype in _BYTES:
            core = node.inputs[0].node
            if core and isinstance(core.op, INTEGER_SUMS) and _obstacle(core, node, readers) is None:
                _fuse(core, node, node.op.formula)


def takes_epilogue(op: Op) -> bool:
    """A rounding to bytes may be followed by more."""
    if isinstance(op, Fused):
        return isinstance(op.core, INTEGER_SUMS) and op.epilogue.dtype in _BYTES
    return isinstance(op, TAKES_EPILOGUE)


def has_fitting_dtypes(core: Op, reader: Node) -> bool:
    allowed = (FLOAT32, INT32, *_BYTES) if isinstance(core, (Fused, *INTEGER_SUMS)) else (FLOAT32,)
    return all(x.dtype in allowed for x in (*reader.inputs, reader.output))


def _obstacle(core: Node, reader: Node, readers: Readers) -> str | None:
    if readers.sole(core.output) is None:
        return f"its result {readers.why_shared(core.output)}"
    if not repeats_nothing(core.output, reader.output):
        return "it broadcasts the result"
    return None if has_fitting_dtypes(core.op, reader) else "it is not all in float32"


def _fuse(core: Node, node: Node, formula: Formula) -> None:
    op = (
        core.op
        if isinstance(core.op, Fused)
        else Fused(core.op, len(core.inputs), identity(core.output.dtype))
    )
    others = [x for x in dict.fromkeys(node.inputs) if x is not core.output]
    earlier = len(op.epilogue.inputs)

    def both(*terms: Term) -> Term:
        known = {
            core.output: op.epilogue.inline(*terms[:earlier]),
            **dict(zip(others, terms[earlier:], strict=True)),
        }
        return formula.inline(*(known[x] for x in node.inputs))

    epilogue = Formula.trace(both, [*op.epilogue.inputs, *(x.dtype for x in others)])
    rewrite(node, Fused(op.core, op.arity, epilogue), [*core.inputs, *others], [core])
