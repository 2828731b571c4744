"""Matrix products and attention."""

from __future__ import annotations

from collections.abc import Sequence

from tallow.ir import sizes
from tallow.ir.graph import Value
from tallow.ir.memory import View
from tallow.ir.sizes import Dim, ceil_div, product
from tallow.ops.attention import Attention
from tallow.ops.linear import MatMul
from tallow.passes import strides
from tallow.targets.shared.lowering import Task
from tallow.targets.shared.steps import is_packable
from tallow.targets.wgpu.lowering.context import Context
from tallow.targets.wgpu.profiles import SMALL_TILE, Limits
from tallow.targets.wgpu.shaders import attention, gemm
from tallow.targets.wgpu.shaders.patches import Window
from tallow.targets.wgpu.wgsl.tensors import is_aligned

MOST_THIN_ROWS = 4


def _less(a: int, b: int) -> int:
    return int(a < b)


def multiply(
    context: Context,
    name: str,
    work: gemm.Product,
    *,
    may_be_thin: bool,
    when: Dim = 1,
    declined: Sequence[str] = (),
) -> None:
    """Adds a step for each shape of workgroup that may be the best. The sizes choose one."""
    profile, columns, label = context.profile, work.output.columns, name.replace(" ", "_")
    if may_be_thin and (thin := when * sizes.call(_less, work.rows, MOST_THIN_ROWS + 1)) != 0:
        context.step(f"thin {name}", gemm.thin_product(f"thin_{label}", work), when=thin, declined=declined)
        when = when - thin
    tile = profile.tile_for(columns if isinstance(columns, int) else None)
    choices = [(tile, when)]
    if profile.busy_groups and tile.columns >= SMALL_TILE.columns:
        small = when * sizes.call(_less, product(work.tiles(tile)), profile.busy_groups)
        choices = [(tile, when - small), (SMALL_TILE, small)]
    for tile, chosen in choices:
        if chosen != 0:
            shader = gemm.tiled_product(label, work, tile)
            context.step(f"{name} {tile.rows}x{tile.columns}", shader, when=chosen, declined=declined)


def lower_matmul(context: Context, task: Task, op: MatMul) -> None:
    shape, rank = task.output.shape, task.output.rank
    a, b = (context.layout[value] for value in task.inputs)
    a = strides.broadcast(a, (*shape[:-1], a.shape[-1]))
    if is_packable(b) and not is_aligned(b) and 0 not in b.strides[-2:]:
        b = context.in_whole_quads(b, 1)
    # Batch axes that the right side does not have are just more rows.
    batch = max((axis + 1 for axis in range(rank - 2) if b.shape[axis] != 1), default=0)
    b = strides.broadcast(b, (*shape[:batch], *b.shape[batch:]))
    right = strides.grouped(b, [*strides.joint_groups([b], range(batch)), [rank - 2], [rank - 1]])
    assert right is not None
    work = gemm.Product(a, Window(), right, context.output(task, range(rank)), product(shape[batch:-1]))
    multiply(context, "matmul", work, may_be_thin=True)


def attention_block(inputs: Sequence[Value], limits: Limits) -> attention.Block | None:
    """None if the head's size varies, or is too large for workgroup memory."""
    depth, width = (ceil_div(value.shape[-1], 4) for value in (inputs[0], inputs[2]))
    if not (isinstance(depth, int) and isinstance(width, int) and depth and width):
        return None
    blocks = [attention.Block(teams * attention.HIGH, depth, width) for teams in (2, 1)]
    return next((block for block in blocks if block.shared_bytes <= limits.shared_bytes), None)


def lower_attention(context: Context, task: Task, op: Attention) -> None:
    block, batch = attention_block(task.inputs, context.profile.limits), task.output.shape[:-2]
    assert block is not None
    views = [context.layout[value] for value in task.inputs]
    plane = views[0].shape[-2], views[1].shape[-2]
    inputs: list[View] = [
        strides.broadcast(view, (*batch, *(view.shape[-2:] if index < 3 else plane)))
        for index, view in enumerate(views)
    ]
    output = context.output(task, range(task.output.rank))
    context.step("fused attention", attention.attention(op, block, inputs, output))
