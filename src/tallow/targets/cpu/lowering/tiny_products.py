"""Products with a tiny matrix, as when points or colours are transformed, as one pointwise formula.

Vectors then run along the other side's long axis, and nothing is packed.
"""

from __future__ import annotations

import functools
import operator

from tallow.ir.formula import Formula, Term, identity
from tallow.ir.memory import View
from tallow.ir.types import FLOAT32
from tallow.targets.cpu.lowering.context import Context, Task
from tallow.targets.cpu.lowering.elementwise import add_map
from tallow.targets.cpu.lowering.reductions import NUMBERS
from tallow.targets.shared import strides
from tallow.targets.shared.strides import is_short


def suits(a: View, b: View) -> bool:
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    if a.dtype not in NUMBERS or not is_short(depth) or depth == 0 or 0 in (rows, columns):
        return False
    if is_short(columns):
        return not is_short(rows) or all(size == 1 for size in b.shape[:-2])
    return is_short(rows) and b.strides[-1] == 1 and not b.buffer.is_fixed


def lower_tiny_product(context: Context, task: Task) -> None:
    (a, b), shape = (context.layout[value] for value in task.inputs), task.output.shape
    depth, last, factors = a.shape[-1], len(shape) - 1, []
    assert isinstance(depth, int)
    for step in range(depth):
        factors += [strides.narrowed(a, last, step, 1), strides.narrowed(b, last - 1, step, 1)]
    epilogue = identity(a.dtype) if task.epilogue == identity(FLOAT32) else task.epilogue

    def total(*terms: Term) -> Term:
        products = map(operator.mul, terms[: len(factors) : 2], terms[1 : len(factors) : 2])
        return epilogue.inline(functools.reduce(operator.add, products), *terms[len(factors) :])

    result = context.layout.place(task.output, range(last + 1), lambda view: strides.is_unit(view, -1))
    views = [*factors, *(context.layout[value] for value in task.operands)]
    formula = Formula.trace(total, [view.dtype for view in views])
    add_map(context, formula, [result, *(strides.broadcast(view, shape) for view in views)], "tiny matmul")
