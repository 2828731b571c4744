"""Moves a pointwise op ahead of the reshapes and transposes that keep it from the op that it could join."""

from __future__ import annotations

import numpy as np

from tallow.ir.graph import Graph, Node, Op, Value
from tallow.ir.sizes import Dim, Shape, is_static, product, static
from tallow.ir.types import replaced
from tallow.ops.builder import MAX_EAGER_ELEMENTS, Deferred, constant
from tallow.ops.pointwise import Pointwise
from tallow.ops.views import Reshape, Transpose
from tallow.passes.fuse_epilogues import has_fitting_dtypes, takes_epilogue
from tallow.passes.fuse_pointwise import fuse_pointwise
from tallow.passes.rewriting import Readers, axis_before, rewrite


def lift_pointwise(graph: Graph) -> None:
    """Runs between `fuse_pointwise` and `fuse_epilogues`."""
    readers = Readers(graph)
    nodes: list[Node] = []
    for node in graph.nodes:
        if isinstance(node.op, Pointwise) and not any(_is_core(x, node, readers) for x in node.inputs):
            for value in node.inputs:
                views = _views_above(value, node, readers)
                if views and (added := _lift(node, views)):
                    nodes += added
                    for later in (*added, node):
                        for x in dict.fromkeys(later.inputs):
                            readers.of[x].append(later)
                    break
        nodes.append(node)
    if len(nodes) > len(graph.nodes):
        graph.nodes = nodes
        graph.prune()
        fuse_pointwise(graph)


def _is_core(value: Value, reader: Node, readers: Readers) -> bool:
    """Whether `reader` could be the epilogue of the op that gives `value`."""
    if not value.node or not takes_epilogue(value.node.op) or readers.sole(value) is None:
        return False
    return has_fitting_dtypes(value.node.op, reader)


def _views_above(value: Value, reader: Node, readers: Readers) -> list[Node]:
    """The views, last first, that lead to `value` from a result that `reader` could be fused with."""
    views = []
    if value.shape != reader.output.shape or 0 in value.shape:
        return []
    while value.node and isinstance(value.node.op, Reshape | Transpose) and readers.sole(value):
        views.append(value.node)
        value = value.node.inputs[0]
    if value.node and isinstance(value.node.op, Pointwise) and readers.sole(value):
        # Its epilogue, if it is one, must stay in dtypes that the kernel takes.
        cores = [x.node for x in value.node.inputs if x.node and _is_core(x, value.node, readers)]
        return views if all(has_fitting_dtypes(core.op, reader) for core in cores) else []
    return views if _is_core(value, reader, readers) else []


def _lift(node: Node, views: list[Node]) -> list[Node]:
    """The nodes to put before `node`, which becomes the last view; none if an operand can't follow."""
    added: list[Node] = []

    def add(op: Op, shape: Shape, *inputs: Value, like: Value, owner: Node = node) -> Value:
        added.append(Node(op, inputs, [Value(like.type.with_shape(shape))], owner.origins))
        return added[-1].output

    def moved(x: Value, op: Op, shape: Shape) -> Value:
        if x.is_constant:
            return Value(x.type.with_shape(shape), x.name, Deferred(op, [x]))
        return add(op, shape, x, like=x)

    operands = list(node.inputs)
    for view in views:
        source = view.inputs[0]
        for index, x in enumerate(operands):
            if x is view.output:
                operands[index] = source
            elif isinstance(view.op, Transpose):
                back = tuple(view.op.order.index(axis) for axis in range(x.rank))
                operands[index] = moved(x, Transpose(back), tuple(x.shape[axis] for axis in back))
            elif found := _before_reshape(x, view):
                operands[index] = moved(found[0], Reshape(found[1]), found[1])
            else:
                return []
    shape = views[-1].inputs[0].shape
    # An epilogue reads an operand in place if that is whole, or varies along one axis at most.
    if any(x.shape != shape and sum(size != 1 for size in x.shape) > 1 for x in operands):
        return []
    result = add(node.op, shape, *operands, like=node.output)
    for view in views[:0:-1]:
        result = add(view.op, view.output.shape, result, like=result, owner=view)
    node.origins = views[0].origins
    rewrite(node, views[0].op, [result])
    return added


def _before_reshape(x: Value, view: Node) -> tuple[Value, Shape] | None:
    """An operand that broadcasts to the view's result, and the shape in which it does so to its input."""
    after, before = view.output.shape, view.inputs[0].shape
    long = [axis for axis, size in enumerate(x.shape) if size != 1]
    if x.shape == after and len(long) > 1:
        return x, before
    if len(long) == 1 and (axis := axis_before(view, long[0])) is not None:
        return x, replaced((1,) * len(before), axis, before[axis])
    ends = {product(before[:axis]): axis for axis in range(len(before) + 1)}
    if product(after) not in ends:
        ends[product(after)] = len(before)  # Equal, though the symbols don't show it.
    shape: list[Dim] = []
    filled, start = list(x.shape), 0
    # Both shapes are cut wherever their leading sizes have one product. In each block the operand must
    # be constant or whole.
    for stop in range(len(after) + 1):
        end = ends.get(product(after[:stop]))
        if end is None or (end <= len(shape) and product(after[start:stop]) == 1):
            continue
        block = before[len(shape) : end]
        if all(size == 1 for size in x.shape[start:stop]):
            block = (1,) * len(block)
        else:
            filled[start:stop] = after[start:stop]
        shape, start = [*shape, *block], stop
    shape += [1] * (len(before) - len(shape))
    if product(filled) != product(shape):
        return None
    if tuple(filled) != x.shape:
        if not x.is_constant or not is_static(filled) or np.prod(static(filled)) > MAX_EAGER_ELEMENTS:
            return None
        x = constant(np.broadcast_to(x.data, static(filled)).copy())
    return x, tuple(shape)
