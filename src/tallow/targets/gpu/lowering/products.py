"""Matrix products and attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tallow.ir import sizes
from tallow.ir.graph import Value
from tallow.ir.memory import View
from tallow.ir.sizes import Dim, ceil_div, product
from tallow.ir.types import FLOAT32, TensorType
from tallow.ops.attention import Attention
from tallow.ops.linear import MatMul
from tallow.targets.gpu import costs
from tallow.targets.gpu.codegen.tensors import Output, is_aligned
from tallow.targets.gpu.kernels import attention, gemm
from tallow.targets.gpu.kernels.patches import PatchGeometry
from tallow.targets.gpu.lowering.context import Context
from tallow.targets.gpu.profiles import Limits, Profile
from tallow.targets.shared import strides
from tallow.targets.shared.layout import temporary
from tallow.targets.shared.lowering import Task
from tallow.targets.shared.steps import is_packable


def _is_chosen(choice: costs.MatMulChoice, method: costs.MatMulMethod) -> int:
    return int(choice.method == method)


def _parts(choice: costs.MatMulChoice) -> int:
    return choice.parts


def choice_for(
    profile: Profile, *extents: Dim, min_rows: int = 1
) -> tuple[tuple[costs.MatMulMethod, ...], Any]:
    """The methods for a matmul of these `costs.Extents`, and the choice among them as a size."""
    known = (size if isinstance(size, int) else None for size in extents)
    methods = costs.shortlist(profile, *known, min_rows=min_rows)
    return methods, sizes.call(costs.choose, profile, methods, *extents)


def multiply(
    context: Context,
    name: str,
    work: gemm.Product,
    *,
    when: Dim = 1,
    declined: Sequence[str] = (),
    min_rows: int = 1,
) -> None:
    """Adds steps for each method that may be the best. The sizes choose one."""
    output, label = work.output, name.replace(" ", "_")
    methods, choice = choice_for(
        context.profile, work.batches, work.rows, output.columns, work.depth, min_rows=min_rows
    )
    parts, is_cut, columns = sizes.call(_parts, choice), 0, sizes.round_up(output.columns, 4)
    partial = temporary(TensorType(FLOAT32, (parts, output.rows, columns)))
    for method in methods:
        if (chosen := when * sizes.call(_is_chosen, choice, method)) == 0:
            continue
        tile, algorithm = method.tile, f"{name} {method.tile.rows}x{method.tile.columns}"
        if method.is_cut:
            kernel = context.built(
                gemm.matmul, label, work._replace(output=Output.plain(partial)), tile, parts
            )
            algorithm, is_cut = f"{algorithm} in parts", is_cut + chosen
        else:
            kernel = context.built(gemm.matmul, label, work, tile)
        context.step(algorithm, kernel, when=chosen, declined=declined)
    if is_cut != 0:
        kernel = context.built(gemm.add_parts, partial, output)
        context.step("add parts", kernel, when=is_cut, touches=[partial, *output.views])


def lower_matmul(context: Context, task: Task, op: MatMul) -> None:
    shape, rank = task.output.shape, task.output.rank
    a, b = (context.layout[value] for value in task.inputs)
    a = strides.broadcast(a, (*shape[:-1], a.shape[-1]))
    output = context.output(task, range(rank))
    if not context.is_oversized(b):
        return _lower_matmul(context, a, b, output)
    (column_size,) = sizes.static([product(b.shape[:-1])])
    for first, piece in context.in_pieces(b, rank - 1, 4 * column_size):
        (columns,) = sizes.static(piece.shape[-1:])
        with context.share(columns, b.shape[-1]):
            _lower_matmul(context, a, context.in_whole_vec4s(piece, 1), output.narrowed(first, columns))


def _lower_matmul(context: Context, a: View, b: View, output: Output) -> None:
    shape, rank = output.views[0].shape, len(a.shape)
    if is_packable(b) and not is_aligned(b) and 0 not in b.strides[-2:]:
        b = context.in_whole_vec4s(b, 1)
    # Batch axes that the right side does not have are just more rows.
    batch = max((axis + 1 for axis in range(rank - 2) if b.shape[axis] != 1), default=0)
    b = strides.broadcast(b, (*shape[:batch], *b.shape[batch:]))
    right = strides.grouped(b, [*strides.joint_groups([b], range(batch)), [rank - 2], [rank - 1]])
    assert right is not None
    work = gemm.Product(a, PatchGeometry(), right, output, product(shape[batch:-1]))
    multiply(context, "matmul", work)


def attention_block(inputs: Sequence[Value], limits: Limits) -> attention.QueryBlock | None:
    """None if the head's size varies, or is too large for workgroup memory."""
    depth, width = (ceil_div(value.shape[-1], 4) for value in (inputs[0], inputs[2]))
    if not (isinstance(depth, int) and isinstance(width, int) and depth and width):
        return None
    blocks = [attention.QueryBlock(teams * attention.HIGH, depth, width) for teams in (2, 1)]
    return next((block for block in blocks if block.shared_bytes <= limits.shared_bytes), None)


def lower_attention(context: Context, task: Task, op: Attention) -> None:
    block, batch = attention_block(task.inputs, context.profile.limits), task.output.shape[:-2]
    assert block is not None
    views = [context.layout[value] for value in task.inputs]
    plane = views[0].shape[-2], views[1].shape[-2]
    inputs = tuple(
        strides.broadcast(view, (*batch, *(view.shape[-2:] if index < 3 else plane)))
        for index, view in enumerate(views)
    )
    output = context.output(task, range(task.output.rank))
    context.step("fused attention", context.built(attention.attention, op, block, inputs, output))
