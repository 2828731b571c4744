"""Convolution and pooling. Images are channels last wherever we choose their layout."""

from __future__ import annotations

from tallow.ir import sizes
from tallow.ir.memory import View
from tallow.ir.sizes import Dim, product, static
from tallow.ir.types import FLOAT32, TensorType, replaced
from tallow.ops.movement import Repeat
from tallow.ops.windows import Conv, Pool, WindowOp
from tallow.targets.gpu.codegen.tensors import Output
from tallow.targets.gpu.kernels import channelwise, winograd
from tallow.targets.gpu.kernels.gemm import Product
from tallow.targets.gpu.kernels.patches import PatchGeometry
from tallow.targets.gpu.lowering.context import Context
from tallow.targets.gpu.lowering.products import choice_for, multiply
from tallow.targets.gpu.profiles import Profile
from tallow.targets.shared import strides
from tallow.targets.shared.layout import temporary
from tallow.targets.shared.lowering import Task, core_of
from tallow.targets.shared.steps import is_packable

_POINTS = winograd.POINTS**2
_WINOGRAD_MARGIN = 1.15  # It is less exact and needs scratch memory, so a tie goes to the direct method.
_MIN_WINOGRAD_CHANNELS = 16


def absorb_upsampling(context: Context, tasks: list[Task]) -> list[Task]:
    """A convolution reads the image before its pixels were doubled."""
    absorbed = set()
    for task in tasks:
        if not isinstance(core_of(task.node.op), Conv) or not (before := (x := task.inputs[0]).node):
            continue
        if before.op == Repeat((1, 1, 2, 2)) and context.readers.sole(x) and task.node.inputs.count(x) == 1:
            task.inputs, task.upsampled = (before.inputs[0], task.inputs[1]), True
            task.origins = before.origins + task.origins
            absorbed.add(before)
    return [task for task in tasks if task.node not in absorbed]


def _window(task: Task, op: WindowOp, shape: tuple[int, ...]) -> PatchGeometry:
    return PatchGeometry(shape, op.strides, op.dilations, op.before, task.output.shape[2:], task.upsampled)


def lower_pool(context: Context, task: Task, op: Pool) -> None:
    order = strides.channels_last(task.output.rank)
    x, output = context.layout[task.inputs[0]].permuted(order), context.output(task, order)
    context.step(
        f"{op.kind} pool", channelwise.pool(op.kind, x, _window(task, op, op.kernel_size), op.counted, output)
    )


def _in_groups(view: View, axis: int, groups: int, each: int) -> View:
    """Splits an axis, and puts the groups in front."""
    shape, steps = (groups, *replaced(view.shape, axis, each)), (view.strides[axis] * each, *view.strides)
    return strides.with_axes(view, shape, steps)


def lower_conv(context: Context, task: Task, op: Conv) -> None:
    x, weight = (context.layout[value] for value in task.inputs)
    outputs, depth, *taps = static(weight.shape)
    rank, window = len(x.shape), _window(task, op, tuple(taps))
    order, space = strides.channels_last(rank), list(range(2, rank))
    x = x._replace(shape=replaced(x.shape, 1, depth * op.groups)).permuted(order)
    if depth == 1 and outputs == op.groups:
        factors = context.in_whole_vec4s(weight.permuted((1, *space, 0)), 1)
        flat = strides.reshaped(factors, (window.taps, factors.shape[-1]))
        assert flat is not None
        context.step("depthwise", channelwise.depthwise(x, window, flat, context.output(task, order)))
        return

    each, rows = outputs // op.groups, product((task.output.shape[0], *window.space))
    output = context.output(
        task, order, lambda view: _in_groups(view.permuted(order), rank - 1, op.groups, each)
    )
    obstacle, by_winograd = _winograd_obstacle(context, op, weight), 0
    if not obstacle:
        tiles = product(winograd.tile_grid(x.shape[:1], window))
        by_winograd = sizes.call(_winograd_wins, context.profile, rows, tiles, depth, outputs)
        _lower_winograd(context, task, x, window, by_winograd)
        obstacle = "it is slower at this size, or its scratch memory does not fit in one binding"
    if by_winograd == 1:
        return

    filters = _in_groups(weight, 0, op.groups, each).permuted((0, *(axis + 1 for axis in space), 2, 1))
    filters = context.in_whole_vec4s(filters, 2)
    right = strides.reshaped(filters, (op.groups, product(filters.shape[1:-1]), filters.shape[-1]))
    assert right is not None
    left = _in_groups(x, rank - 1, op.groups, depth)
    if (
        window.taps == 1
        and set(op.strides) == {1}
        and set(op.before + op.after) == {0}
        and not task.upsampled
    ):
        window = PatchGeometry()
    multiply(
        context,
        "implicit gemm" if window.sizes else "matmul",
        Product(left, window, right, output, rows),
        when=1 - by_winograd,
        declined=[f"not Winograd: {obstacle}"] if taps == [3, 3] else [],
    )


def _winograd_obstacle(context: Context, op: Conv, weight: View) -> str | None:
    outputs, depth, *taps = static(weight.shape)
    if not context.winograd:
        return "it is switched off"
    if taps != [3, 3] or set(op.strides + op.dilations) != {1} or op.groups != 1:
        return "it needs a 3x3 window without strides, dilation or groups"
    if min(outputs, depth) < _MIN_WINOGRAD_CHANNELS or outputs % 4 or depth % 4:
        return "the channels are too few, or not a multiple of 4"
    if not is_packable(weight):
        return "the weights change from call to call"
    roomy = context.profile._replace(limits=context.profile.limits._replace(binding_bytes=1 << 62))
    if not _winograd_wins(roomy, 1 << 24, 1 << 20, depth, outputs):
        return "with so few channels its transforms cost more than it saves"
    return None


def _winograd_wins(profile: Profile, rows: int, tiles: int, depth: int, outputs: int) -> int:
    if 4 * _POINTS * max(tiles * depth, tiles * outputs, depth * outputs) > profile.limits.binding_bytes:
        return 0
    direct = choice_for(profile, 1, rows, outputs, 9 * depth)[1].seconds
    transforms = sum(profile.seconds(0, 4 * (rows + _POINTS * tiles) * size) for size in (depth, outputs))
    seconds = transforms + choice_for(profile, _POINTS, tiles, outputs, depth)[1].seconds
    return int(seconds * _WINOGRAD_MARGIN < direct)


def _lower_winograd(context: Context, task: Task, x: View, window: PatchGeometry, when: Dim) -> None:
    if when == 0:
        return
    weight = context.layout[task.inputs[1]]
    outputs, depth = weight.shape[:2]
    tiles = product(winograd.tile_grid(x.shape[:1], window))
    seen, summed = (temporary(TensorType(FLOAT32, (_POINTS, tiles, size))) for size in (depth, outputs))
    filters = context.packed(weight, (_POINTS, depth, outputs), winograd.transform_filters)
    output = context.output(task, strides.channels_last(4))
    kernel = context.built(winograd.transform_input, x, window, seen)
    context.step("winograd input", kernel, when=when, touches=[x, seen])
    work = Product(seen, PatchGeometry(), filters, Output.plain(summed), tiles)
    multiply(context, "winograd products", work, when=when)
    kernel = context.built(winograd.transform_output, summed, window, output)
    context.step("winograd output", kernel, when=when, touches=[summed, *output.views])
