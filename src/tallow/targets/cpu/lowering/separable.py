"""Joins a depthwise convolution with its 1x1 neighbours, at the sizes where they would spill out of L2.

The three are drafted on their own first. The joined step takes over their kernels and weights, and
each binding runs either it or them.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from tallow.ir import sizes
from tallow.ir.graph import Node, Value
from tallow.ir.memory import View
from tallow.ops.windows import Conv
from tallow.support import system
from tallow.targets.cpu.kernels.block import LINE
from tallow.targets.cpu.kernels.channelwise import Channelwise
from tallow.targets.cpu.kernels.gemm import PARTIAL_FLOATS, Gemm
from tallow.targets.cpu.kernels.separable import Separable
from tallow.targets.cpu.kernels.winograd_gemm import WinogradGemm, row_floats
from tallow.targets.cpu.kernels.winograd_loops import MAX_ROWS
from tallow.targets.cpu.lowering import channelwise, few_inputs, winograd_gemm
from tallow.targets.cpu.lowering.context import Context, Draft, Task, core_of, strided
from tallow.targets.cpu.lowering.convolution import has_few_outputs, is_matmul
from tallow.targets.cpu.lowering.epilogues import fits
from tallow.targets.cpu.lowering.gemm_split import chunk_size
from tallow.targets.cpu.lowering.images import is_by_channel, picture, pixel_rows
from tallow.targets.cpu.lowering.splits import JOBS_PER_THREAD, ceil_div, decide, round_up
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.cpu.steps import Packed, Work
from tallow.targets.shared import strides

KERNEL_SCRATCH_FLOATS = 512 * PARTIAL_FLOATS  # Room for a product's register block.


class Chain(NamedTuple):
    expand: Task | None
    depthwise: Task
    project: Task | None

    @property
    def tasks(self) -> list[Task]:
        return [task for task in self if task]


def find_chains(context: Context, tasks: list[Task]) -> dict[Node, Chain]:
    """Each under the node of its last task."""
    free = {task.node: task for task in tasks if _is_thin_product(context, task)}
    chains = {}
    for task in tasks:
        op = core_of(task.node.op)
        if not (isinstance(op, Conv) and task.output.rank == 4 and channelwise.suits_depthwise(task, op)):
            continue
        x, reader = task.inputs[0], context.readers.sole(task.output)
        expand = free.get(x.node) if x.node and context.readers.sole(x) else None
        project = free.get(reader) if reader else None
        chain = Chain(
            expand if expand and is_by_channel(expand) and x not in task.operands else None,
            task,
            project if project and is_by_channel(task) and task.output not in project.operands else None,
        )
        if len(chain.tasks) > 1:
            chains[chain.tasks[-1].node] = chain
            for joined in chain.tasks:
                free.pop(joined.node, None)
    return chains


def _is_thin_product(context: Context, task: Task) -> bool:
    """A 1x1 convolution whose weights can stay in L2 beside the rows."""
    op = core_of(task.node.op)
    if not isinstance(op, Conv) or op.groups != 1 or not is_matmul(task, op) or task.pooled:
        return False
    (weights,) = sizes.static([task.inputs[1].type.size])
    is_special = few_inputs.suits(task, op) or has_few_outputs(context, task, op)
    return 0 < 4 * weights <= system.cache_sizes().l2 // 4 and not is_special


class _Shape(NamedTuple):
    pitch: int
    stride: int
    span: int
    expands: bool
    projects: bool
    fixed_floats: int  # Scratch for the inner kernels.
    partial_floats: int  # What they need for each pixel, if a product has several chunks or scales its rows.


def _split(
    images: int, height: int, width: int, output_height: int, output_width: int, shape: _Shape, threads: int
) -> tuple[int, ...]:
    """1 if joining pays, bands per image, a stride's rows, two offsets in scratch, and its bytes."""
    l2, overlap = system.cache_sizes().l2, max(shape.span - shape.stride, 0)
    line, output_line = shape.pitch * width * shape.expands, shape.pitch * output_width * shape.projects
    between = 4 * images * (height * line + output_height * output_line)
    if between <= threads * l2 // 2 or not output_height * output_width * height * width:
        return 0, 0, 0, 0, 0, 0
    # A band expands the rows that it shares with the one above once more.
    repeated = overlap * shape.expands
    most_bands = max(output_height * shape.stride // (10 * repeated), 1) if repeated else output_height
    jobs = threads * max(min(images * most_bands // threads, JOBS_PER_THREAD if threads > 1 else 1), 1)
    bands = min(ceil_div(jobs, images), output_height)
    if bands > 2 * most_bands:
        return 0, 0, 0, 0, 0, 0
    fitting = (l2 * 3 // 8 - 4 * overlap * line) // (4 * (shape.stride * line + output_line))
    band_rows = ceil_div(output_height, bands)
    step = ceil_div(band_rows, ceil_div(band_rows, min(max(fitting, 1), channelwise.BAND_ROWS)))
    lines = (step - 1) * shape.stride + shape.span
    pixels = max(lines * width, step * output_width)
    expanded = shape.fixed_floats + round_up(pixels * shape.partial_floats, LINE)
    filtered = expanded + lines * line
    return 1, bands, step, expanded, filtered, 4 * (filtered + step * output_line)


def _operands(context: Context, task: Task) -> list[View]:
    return [strides.broadcast(context.layout[value], task.output.shape) for value in task.operands]


def _is_in_place(context: Context, chain: Chain) -> bool:
    """Whether the stages read and write the tensors as they lie, and not rearranged copies."""
    for task in chain.tasks:
        arrange = picture if task is chain.depthwise else pixel_rows
        operands = [arrange(view) for view in _operands(context, task)]
        if not all(fits(arrange, context.layout[value]) for value in (task.inputs[0], task.output)):
            return False
        if any(view is None or view.strides[-1] not in (0, 1) for view in operands):
            return False
    return True


def _picture(view: View) -> Arguments:
    return strided(picture(view) or view, -1)


def _weights(draft: Draft) -> Packed | None:
    arguments = draft.arguments
    weights = arguments["panels"]["start"] if isinstance(draft.kernel, Gemm) else arguments.get("filters")
    return weights if isinstance(weights, Packed) else None


def join(context: Context, chain: Chain, lowered: dict[Node, list[Any]]) -> None:
    """`lowered` holds the steps that each task became."""
    steps = [step for task in chain.tasks for step in lowered[task.node]]
    if len(steps) != len(chain.tasks) or not all(isinstance(step, Draft) for step in steps):
        return
    weights = list(map(_weights, steps))
    is_bfloat16 = any(isinstance(step.kernel, Gemm) and step.kernel.is_bfloat16 for step in steps)
    if None in weights or is_bfloat16 or not _is_in_place(context, chain):
        return
    kernel = _kernel(chain, [step.kernel for step in steps])
    x, weight = chain.depthwise.inputs
    op, output = core_of(chain.depthwise.node.op), chain.depthwise.output
    assert isinstance(op, Conv)
    channels, _, kernel_size, _ = sizes.static(weight.shape)
    pitch, span = round_up(channels, LINE), (kernel_size - 1) * op.dilations[0] + 1
    fixed = round_up(KERNEL_SCRATCH_FLOATS + kernel.depthwise.scratch_floats(kernel_size) + pitch, LINE)
    partial = max(
        _pixel_floats(task, product, context.isa.lanes)
        for task, product in ((chain.expand, kernel.expand), (chain.project, kernel.project))
        if task and product
    )
    fixed += round_up(MAX_ROWS * partial, LINE)
    shape = _Shape(pitch, op.strides[0], span, bool(chain.expand), bool(chain.project), fixed, partial)
    split = decide(_split, 6, x.shape[0], *x.shape[2:], *output.shape[2:], shape, context.threads)
    chosen, bands, step_rows, expanded, filtered, scratch = split
    if chosen == 0:
        return

    source, result = context.layout[chain.tasks[0].inputs[0]], context.layout[chain.tasks[-1].output]
    arguments: Arguments = {
        "source": _picture(source),
        "height": x.shape[2],
        "width": x.shape[3],
        "channels": channels,
        "output_height": output.shape[2],
        "output_width": output.shape[3],
        "kernel_height": kernel_size,
        "stride": op.strides[0],
        "dilation": op.dilations[0],
        "above": op.before[0],
        "before": op.before[1],
        "step_rows": step_rows,
        "slab_channels": channelwise.slab_channels(kernel.depthwise, kernel_size),
        "bands": bands,
        "pitch": pitch,
        "expanded": expanded,
        "filtered": filtered,
        "result": _picture(result),
        "expand": None,
        "project": None,
    }
    for task, step, packed in zip(chain.tasks, steps, weights, strict=True):
        name = "depthwise" if task is chain.depthwise else "expand" if task is chain.expand else "project"
        arguments[name] = {"weights": packed, "operands": list(map(_picture, _operands(context, task)))}
        if task is not chain.depthwise:
            outer = task.inputs[1].shape[1 if task is chain.expand else 0]
            chunk_depth = _chunk_depth(task, step.kernel, context.isa.lanes)
            arguments[name] |= {"outer_channels": outer, "chunk_depth": chunk_depth}
    work = Work(
        " + ".join("depthwise" if task is chain.depthwise else "1x1" for task in chain.tasks),
        tuple(origin for step in steps for origin in step.work.origins),
        sum(step.work.flops for step in steps),
        sum(step.work.traffic for step in steps) - 2 * sum(4 * x.type.size for x in _between(chain)),
    )
    for step in steps:
        step.jobs = step.jobs * (1 - chosen)
    for value in _between(chain):
        context.layout[value].buffer.size *= 1 - chosen
    context.steps.append(Draft(kernel, arguments, x.shape[0] * bands, work, scratch))


def _chunk_depth(task: Task, product: Gemm, lanes: int) -> int:
    depth = sizes.static(task.inputs[1].shape)[1]
    is_paired = isinstance(product, WinogradGemm)
    return winograd_gemm.chunk_depth(depth, lanes) if is_paired else chunk_size(depth)[1]


def _pixel_floats(task: Task, product: Gemm, lanes: int) -> int:
    depth, partials = sizes.static(task.inputs[1].shape)[1], PARTIAL_FLOATS * product.vectors * lanes
    if isinstance(product, WinogradGemm):
        return partials + row_floats(depth, lanes)
    return partials * (_chunk_depth(task, product, lanes) != depth)


def _between(chain: Chain) -> list[Value]:
    return [task.output for task in chain.tasks[:-1]]


def _kernel(chain: Chain, kernels: list[Any]) -> Separable:
    """Scratch is in L2 already, so nothing prefetches it."""
    expand: Gemm | None = replace(kernels.pop(0), prefetches_output=False) if chain.expand else None
    depthwise: Channelwise = replace(kernels.pop(0), prefetches=not chain.expand)
    return Separable(expand, depthwise, replace(kernels[0], prefetches_left=False) if chain.project else None)
