"""Top-k, the true elements of a mask, non-maximum suppression, and regions of interest."""

from __future__ import annotations

from tallow.ir import sizes
from tallow.ir.memory import View
from tallow.ir.types import FLOAT32
from tallow.ops.builder import constant
from tallow.ops.regions import RoiAlign
from tallow.ops.selection import MASK_BLOCK, CountTrue, NonMaxSuppression, NonZero, TopK
from tallow.targets.cpu.kernels.block import LINE
from tallow.targets.cpu.kernels.regions import AlignRegions
from tallow.targets.cpu.kernels.selection import CountBlocks, ListTrue, SelectTop, Suppress
from tallow.targets.cpu.lowering.context import Context, Task, require_dtype, strided
from tallow.targets.cpu.lowering.epilogues import arranged_input, dense_result, fits
from tallow.targets.cpu.lowering.images import pixels_last
from tallow.targets.cpu.lowering.reductions import NUMBERS
from tallow.targets.cpu.lowering.splits import grid
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.shared import strides
from tallow.targets.shared.layout import constant_view
from tallow.targets.shared.lowering import dense

_HEAP_CYCLES = 150  # For each element that enters or leaves a heap.


def _dense_inputs(context: Context, task: Task, first: int = 0) -> list[View]:
    return [dense(context, context.layout[value], range(value.rank)) for value in task.inputs[first:]]


def _dense_results(context: Context, task: Task) -> list[View]:
    return [dense_result(context, value, range(value.rank)) for value in task.node.outputs]


def lower_top_k(context: Context, task: Task, op: TopK) -> None:
    require_dtype(task.output.dtype, NUMBERS)
    x = context.layout[task.inputs[0]]
    order = [*(axis for axis in strides.memory_order(x) if axis != op.axis), op.axis]
    values, positions = (dense_result(context, value, order) for value in task.node.outputs)
    length, rows = x.shape[op.axis], sizes.product(x.shape[axis] for axis in order[:-1])
    cycles = (length // 4 + 3 * op.count * _HEAP_CYCLES) * sizes.minimum(op.count, 1)
    jobs, units = grid([rows], cycles, context.threads)
    arguments: Arguments = {"source": dense(context, x, order), "values": values, "positions": positions}
    arguments |= {"length": length, "count": op.count, "grid": units}
    context.step("top k", SelectTop(x.dtype, op.largest), arguments, jobs, scratch=16 * op.count)


def lower_count_true(context: Context, task: Task, op: CountTrue) -> None:
    (mask,), (result,) = _dense_inputs(context, task), _dense_results(context, task)
    jobs, units = grid(result.shape, MASK_BLOCK // context.isa.lanes, context.threads)
    arguments = {"mask": mask, "size": task.inputs[0].type.size, "result": result, "grid": units}
    context.step("count", CountBlocks(), arguments, jobs)


def lower_non_zero(context: Context, task: Task, op: NonZero) -> None:
    (mask, totals), (result,) = _dense_inputs(context, task), _dense_results(context, task)
    cycles = MASK_BLOCK // context.isa.lanes + 10 * op.count // totals.shape[0]
    jobs, units = grid(totals.shape, cycles, context.threads)
    arguments: Arguments = {"mask": mask, "totals": totals, "result": result, "shape": mask.shape}
    arguments |= {"size": task.inputs[0].type.size, "count": op.count, "grid": units}
    context.step("nonzero", ListTrue(len(mask.shape)), arguments, jobs, scratch=8 * MASK_BLOCK)


def lower_suppression(context: Context, task: Task, op: NonMaxSuppression) -> None:
    require_dtype(task.inputs[0].dtype)
    (boxes, scores, most, overlap, *floor), (kept, counts) = (
        _dense_inputs(context, task),
        _dense_results(context, task),
    )
    count, pitch = scores.shape[2], op.capacity // LINE * LINE + 2 * LINE
    jobs, units = grid(
        counts.shape, 10 * count + op.capacity * (_HEAP_CYCLES + op.capacity) + 1, context.threads
    )
    arguments: Arguments = {"boxes": boxes, "scores": scores, "most": most, "overlap": overlap}
    arguments |= {"floor": floor[0] if floor else None, "kept": kept, "counts": counts}
    arguments |= {"count": count, "capacity": op.capacity, "pitch": pitch, "grid": units}
    context.step(
        "suppression", Suppress(op.centered, bool(floor)), arguments, jobs, scratch=20 * pitch + 8 * count
    )


def lower_roi_align(context: Context, task: Task, op: RoiAlign) -> None:
    require_dtype(task.output.dtype)
    order, (regions, owners) = strides.channels_last(4), _dense_inputs(context, task, 1)
    image = arranged_input(context, context.layout[task.inputs[0]], order, pixels_last)
    result = pixels_last(context.layout.place(task.output, order, lambda view: fits(pixels_last, view)))
    assert result is not None
    (images, height, width, channels), (rows, columns) = image.shape, op.bins
    samples = op.ratio**2 if op.ratio > 0 else 4
    jobs, units = grid([owners.shape[0], rows], columns * samples * (30 + channels // 2), context.threads)
    arguments: Arguments = {"image": strided(image, 3), "result": strided(result, 3), "regions": regions}
    arguments |= {"owners": owners, "scale": constant_view(constant(op.scale, FLOAT32)), "images": images}
    arguments |= {"height": height, "width": width, "channels": channels, "columns": columns}
    arguments |= {"ratio": op.ratio, "grid": units}
    context.step(
        "RoI align", AlignRegions(op.kind, op.centered), arguments, jobs, scratch=4 * (channels + LINE)
    )
