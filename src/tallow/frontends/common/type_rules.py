"""The dtypes that the primitives compute with. A node that would give one any other is refused."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from tallow.ir.formula import Formula
from tallow.ir.graph import Op, Value
from tallow.ir.types import STRING, is_ordinary
from tallow.ops.conversions import Conversion
from tallow.ops.linear import MatMul, Resample
from tallow.ops.pointwise import Pointwise
from tallow.ops.reductions import ArgReduce, Normalize, Reduce, Softmax
from tallow.ops.scans import Accumulate
from tallow.ops.windows import Conv, Pool

# By NumPy's letters for kinds of dtype.
_FIRST_INPUT: dict[type[Op], str] = {
    **dict.fromkeys([Softmax, Normalize, Resample], "f"),
    **dict.fromkeys([Accumulate, Conv, MatMul, Pool], "iuf"),
    **dict.fromkeys([ArgReduce, Reduce], "iufb"),
}
_SCALAR_OPERANDS = {
    **dict.fromkeys(["and", "or", "xor", "not"], "iub"),
    **dict.fromkeys(["shl", "shr"], "iu"),
    **dict.fromkeys(["lt", "le", "min", "max"], "iufb"),
    **dict.fromkeys(["add", "sub", "mul", "div", "neg", "abs", "mod", "fmod", "pow"], "iuf"),
}


@functools.lru_cache(1024)
def _misfit_in(formula: Formula) -> np.dtype | None:
    dtypes = [*formula.inputs, *(step.dtype for step in formula.instructions)]
    for step in formula.instructions:
        if step.op in ("constant", "where", "eq"):
            continue
        dtype = dtypes[step.operands[0]]
        if step.op == "cast":
            if STRING in (dtype, step.dtype):
                return STRING
        elif not is_ordinary(dtype) or dtype.kind not in _SCALAR_OPERANDS.get(step.op, "f"):
            return dtype
    return None


def misfit(op: Op, inputs: Sequence[Value]) -> np.dtype | None:
    """A dtype among the inputs that `op` can't take."""
    if isinstance(op, Pointwise):
        return _misfit_in(op.formula)
    if isinstance(op, Conversion):
        return STRING if any(value.dtype == STRING for value in inputs) else None
    kinds = _FIRST_INPUT.get(type(op))
    if kinds is None or (is_ordinary(inputs[0].dtype) and inputs[0].dtype.kind in kinds):
        return None
    return inputs[0].dtype
