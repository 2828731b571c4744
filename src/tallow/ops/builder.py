"""Records ops into a graph. Whatever follows from constants or sizes alone is folded on the way."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tallow.ir.formula import Formula, Term
from tallow.ir.graph import Graph, Node, Op, Stored, Value
from tallow.ir.guards import SizeFacts, equal
from tallow.ir.sizes import Dim, Shape, Sym, is_static, static
from tallow.ir.types import INT64, TensorType, replaced
from tallow.ops.host import Table
from tallow.ops.interpreter import run_reference
from tallow.ops.movement import Concat
from tallow.ops.pointwise import Pointwise
from tallow.ops.size_folding import MAX_ELEMENTS, fold_sizes
from tallow.ops.state import writes_to_state
from tallow.ops.views import Expand, Reshape, Slice, Transpose
from tallow.ops.windows import WindowOp

# Folded constants above this many elements are computed when they are packed, and not kept.
MAX_EAGER_ELEMENTS = 4096
# How many such computations may be chained; a diamond of them would repeat work exponentially.
MAX_DEFERRED_DEPTH = 6
# What is not folded, and so is left to run time: a result with this many elements more than its
# inputs have, and an op that takes this much arithmetic beyond a pass over them.
MAX_FOLDED_GROWTH = 2**24
MAX_FOLDED_FLOPS = 2**30
# All folding in one graph may touch this many elements, and this many for each one that it was given.
FOLDING_ALLOWANCE, FOLDING_PER_ELEMENT = 2**26, 32


class Deferred:
    """The source of a large folded constant."""

    def __init__(self, op: Op, inputs: Sequence[Value], cost: int = 0) -> None:
        self.op, self.inputs = op, tuple(inputs)
        earlier = [value.source for value in inputs if isinstance(value.source, Deferred)]
        self.depth: int = 1 + max((source.depth for source in earlier), default=0)
        self.cost: int = cost + sum(source.cost for source in earlier)  # In elements, of one call.

    def __call__(self) -> np.ndarray:
        return run_reference(self.op, [value.data for value in self.inputs], None)[0]


def constant(data: Any, dtype: np.dtype | None = None, name: str = "") -> Value:
    array = np.asarray(data, dtype)
    return Value(TensorType(array.dtype, array.shape), name, Stored(array))


def _listed(*elements: Any) -> tuple[Any, ...]:
    return elements


def has_symbols(op: Op) -> bool:
    found = False

    def look(attribute: Any) -> Any:
        nonlocal found
        found |= isinstance(attribute, Sym)
        return tuple(map(look, attribute)) if type(attribute) is tuple else attribute

    op.map_sizes(look)
    return found


class GraphBuilder:
    """Set `facts.origin` before recording, so that nodes and errors name who asked."""

    def __init__(self, facts: SizeFacts) -> None:
        self.facts = facts
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self._folding_left = FOLDING_ALLOWANCE
        self._counted: weakref.WeakSet[Callable[[], np.ndarray] | None] = weakref.WeakSet()

    def input(self, name: str, type_: TensorType) -> Value:
        self.inputs.append(Value(type_, name))
        return self.inputs[-1]

    def finish(self, outputs: Sequence[Value], states: Mapping[Value, Value] | None = None) -> Graph:
        """`states` maps each input that is updated in place to its last version, a further output."""
        states = states or {}
        places = {self.inputs.index(state): at for at, state in enumerate(states, len(outputs))}
        graph = Graph(list(self.inputs), list(self.nodes), [*outputs, *states.values()], self.facts, places)
        writes_to_state(graph)  # Refuses an update that can't be in place.
        graph.prune()
        return graph

    def apply(self, op: Op, *inputs: Value) -> Value:
        (output,) = self.apply_many(op, *inputs)
        return output

    def apply_many(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        inferred = op.infer(self.facts, *(value.type for value in inputs))
        types = (inferred,) if isinstance(inferred, TensorType) else inferred
        if folded := self.fold(op, inputs, types):
            return folded
        elements = fold_sizes(op, inputs, types[0], self.facts)
        if elements is not None:
            return (self.sizes(elements, types[0].dtype),)
        origins = [self.facts.origin] if self.facts.origin else []
        self.nodes.append(Node(op, inputs, map(Value, types), origins))
        return self.nodes[-1].outputs

    def fold(self, op: Op, inputs: Sequence[Value], types: Sequence[TensorType]) -> tuple[Value, ...]:
        """The op's results, of `types`, as constants; or nothing if they are left to run time."""
        if not all(value.is_constant for value in inputs) or isinstance(op, WindowOp) or not op.is_foldable():
            return ()
        if has_symbols(op) or not all(is_static(type_.shape) for type_ in types):
            return ()
        size = types[0].size
        given, made = (sum(static(each.size for each in part)) for part in ([v.type for v in inputs], types))
        (flops,) = static([op.flops(types[0], *(value.type for value in inputs))])
        if made > given + MAX_FOLDED_GROWTH or flops > 32 * given + MAX_FOLDED_FLOPS:
            return ()
        if max(given, made, flops // 32) <= MAX_ELEMENTS:
            return self._computed(op, inputs)
        source = Deferred(op, inputs, max(given, made) + flops // 32)
        if not self._can_afford(source):
            return ()
        is_large = isinstance(size, int) and size > MAX_EAGER_ELEMENTS
        if len(types) == 1 and is_large and source.depth <= MAX_DEFERRED_DEPTH:
            results: tuple[Value, ...] = (Value(types[0], source=source),)
        else:
            results = self._computed(op, inputs)
        self._counted.update(value.source for value in results)
        return results

    def _computed(self, op: Op, inputs: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(map(constant, run_reference(op, [value.data for value in inputs], self.facts.origin)))

    def _can_afford(self, source: Deferred) -> bool:
        for value in source.inputs:
            if value.source not in self._counted:
                self._counted.add(value.source)
                self._folding_left += FOLDING_PER_ELEMENT * static([value.type.size])[0]
        if source.cost > self._folding_left:
            return False
        self._folding_left -= source.cost
        return True

    def sizes(self, elements: Sequence[Dim] | np.ndarray | Dim, dtype: np.dtype = INT64) -> Value:
        """A small tensor of sizes, such as a shape. Its `elements` stay readable while building."""
        array = np.array(elements, object)
        if is_static(array.flat):
            return constant(array.astype(dtype))
        value = self.apply(Table(_listed, tuple(array.flat), dtype, array.shape))
        value.elements = array
        return value

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        return x if tuple(shape) == x.shape else self.apply(Reshape(tuple(shape)), x)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return x if list(order) == list(range(x.rank)) else self.apply(Transpose(tuple(order)), x)

    def slice(self, x: Value, axis: int, start: Dim, size: Dim, step: int = 1) -> Value:
        if (start, size, step) == (0, x.shape[axis], 1):
            return x
        starts = replaced((0,) * x.rank, axis, start)
        steps = tuple(step if other == axis else 1 for other in range(x.rank))
        return self.apply(Slice(starts, replaced(x.shape, axis, size), steps), x)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return parts[0] if len(parts) == 1 else self.apply(Concat(axis), *parts)

    def with_rank(self, x: Value, rank: int) -> Value:
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def aligned(self, shapes: Sequence[Shape]) -> list[Shape]:
        """NumPy's broadcasting, settled: the shapes at one rank, with a literal 1 wherever one repeats."""
        rank = max(map(len, shapes))
        result = [list((1,) * (rank - len(shape)) + tuple(shape)) for shape in shapes]
        for axis in range(rank):
            sizes = list(dict.fromkeys(shape[axis] for shape in result if shape[axis] != 1))
            if all(self.facts.decide(equal(sizes[0], other), guess=True) for other in sizes[1:]):
                continue
            for shape in result:
                if self.facts.decide(equal(shape[axis], 1), guess=False):
                    shape[axis] = 1
        return [tuple(shape) for shape in result]

    def expand(self, x: Value, shape: Sequence[Dim]) -> Value:
        """Broadcasts `x` against `shape`; as in ONNX, a 1 in `shape` leaves that axis as it is."""
        own, wanted = self.aligned([x.shape, tuple(shape)])
        target = tuple(old if new == 1 else new for old, new in zip(own, wanted, strict=True))
        x = self.reshape(x, own)
        return x if target == own else self.apply(Expand(target), x)

    def pointwise(self, function: Callable[..., Term], *operands: Value) -> Value:
        """Traces `function` over the operands' elements, with NumPy's broadcasting."""
        shapes = self.aligned([operand.shape for operand in operands])
        inputs = [self.reshape(operand, shape) for operand, shape in zip(operands, shapes, strict=True)]
        try:
            formula = Formula.trace(function, [value.dtype for value in inputs])
        except TypeError as error:
            raise self.facts.error(str(error), "cast the operands to one dtype") from error
        return self.apply(Pointwise(formula), *inputs)

    def cast(self, x: Value, dtype: np.dtype) -> Value:
        return x if x.dtype == dtype else self.pointwise(functools.partial(Term.cast, dtype=dtype), x)
