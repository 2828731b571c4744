"""When Winograd's method pays, with which tile, and how it is split."""

from __future__ import annotations

from typing import NamedTuple

from tallow.driver import system
from tallow.ir import sizes
from tallow.ir.sizes import Dim
from tallow.ops.windows import Conv
from tallow.passes import strides
from tallow.targets.cpu.kernels.winograd import STEP, Winograd, scratch_bytes, tile_quantum
from tallow.targets.cpu.kernels.winograd_tilings import TILINGS, pack_filters
from tallow.targets.cpu.lowering.context import Context, Task, strided
from tallow.targets.cpu.lowering.epilogues import arranged_input, destination
from tallow.targets.cpu.lowering.images import picture
from tallow.targets.cpu.lowering.matmul import best_block, uses_bfloat
from tallow.targets.cpu.lowering.splits import MEMORY_BYTES_PER_CYCLE, ceil_div, decide, job_count, round_up
from tallow.targets.cpu.steps import Packed, Zeros

FEWEST_INPUTS = 12
# Up to this many pairs of channels the 4x4 tile's weights stay in cache, and it always wins.
CACHED_CHANNEL_PAIRS = 128 * 128
BLOCK_TILES = 12
# An input up to this size is in some cache, and fetching it ahead costs more than it saves.
NEAR_BYTES = 4 << 20


class Layer(NamedTuple):
    """Groups too narrow for a vector are `merged` into wider ones, which the other fields describe."""

    groups: int
    merged: int
    depth: int
    outputs: int

    @staticmethod
    def of(context: Context, task: Task, op: Conv) -> Layer:
        outputs, depth = sizes.static(task.inputs[1].shape[:2])
        outputs //= op.groups
        most = min(op.groups, max(context.isa.lanes // max(outputs, 1), 1))
        merged = next(count for count in range(most, 0, -1) if op.groups % count == 0)
        return Layer(op.groups // merged, merged, depth * merged, outputs * merged)

    @property
    def always_wins(self) -> bool:
        return self.outputs * self.depth * self.groups <= CACHED_CHANNEL_PAIRS


def obstacle(context: Context, task: Task, op: Conv) -> str | None:
    weight, layer = task.inputs[1], Layer.of(context, task, op)
    if weight.shape[2:] != (3, 3) or set(op.strides + op.dilations) != {1}:
        return "it needs a 3x3 window, stride 1 and no dilation"
    if not context.winograd:
        return "the model was loaded with winograd=False"
    if not (weight.is_constant or weight.frozen):
        return "the weights may change from call to call"
    fewest = FEWEST_INPUTS if op.groups == 1 else context.isa.lanes // 2
    return "there are too few channels" if layer.depth < fewest or not layer.outputs else None


def _choose(
    images: int, height: int, width: int, layer: Layer, quantum: int, paired: bool
) -> tuple[int, ...]:
    """Flags for the 4x4 tile, the 2x2 tile and the direct sum.

    The thread count has no say, since the three round differently. Costs are for 16 output channels.
    """

    def cycles(side: int, products: float) -> float:
        tiles = round_up(images * ceil_div(height, side) * ceil_div(width, side), quantum if side > 1 else 1)
        transforms = 0 if side == 1 else 5 * products * (1 + layer.depth / layer.outputs)
        arithmetic = tiles * (products * layer.depth + transforms)
        memory = 64 * products * layer.depth / MEMORY_BYTES_PER_CYCLE
        return max(arithmetic, memory) + min(arithmetic, memory) / 4

    costs = [cycles(4, 36), cycles(2, 16), cycles(1, 4.5 if paired else 9)]
    return tuple(int(index == costs.index(min(costs))) for index in range(3))


def _split(tiles: int, layer: Layer, kernel: Winograd, lanes: int, threads: int) -> tuple[int, ...]:
    """Tile blocks, panel blocks, whether to fetch the input ahead, and scratch bytes."""
    if not tiles:
        return 0, 0, 0, 0
    (groups, _, depth, outputs), tiling, width = layer, TILINGS[kernel.tiling], kernel.vectors * lanes
    points, quantum = tiling.points**2, tile_quantum(kernel.rows)
    quanta, panels = ceil_div(tiles, quantum), ceil_div(outputs, width)
    # Every block reads all the weights. Unless they stay in L2, blocks must be tall enough to wait for them.
    is_small = 4 * points * (depth * outputs + BLOCK_TILES * (depth + width)) < system.cache_sizes().l2
    tile_blocks = ceil_div(quanta, BLOCK_TILES * (1 if is_small else 2) // quantum)
    cycles = groups * tiles * points * panels * width * (depth + 16) // lanes
    sharers = ceil_div(min(threads, job_count(cycles, threads)), groups)
    # Splitting the panels repeats the input transform; splitting the tiles repeats reading the weights.
    by_panels = tiles < 2 * BLOCK_TILES * sharers and outputs > 2 * tiles
    panel_blocks = min(panels, sharers) if by_panels else 1
    tile_blocks = min(quanta, round_up(tile_blocks, ceil_div(sharers, panel_blocks)))
    is_far = groups == 1 and 4 * tiles * tiling.outputs**2 * depth > NEAR_BYTES
    slots = ceil_div(quanta, tile_blocks) * quantum
    scratch = scratch_bytes(kernel.tiling, slots, depth, width, len(kernel.epilogue.modes))
    return tile_blocks, panel_blocks, int(is_far), scratch


def lower_winograd(context: Context, task: Task, op: Conv) -> Dim:
    """Adds a step for each tile that may win. Returns 1 at sizes where the direct sum does, else 0."""
    (x, weight), isa, layer = task.inputs, context.isa, Layer.of(context, task, op)
    images, _, height, width = task.node.output.shape
    block_rows, vectors = best_block(isa.packed_blocks, layer.outputs, isa.lanes)
    choices: dict[str, Dim] = {"4x4 upsampled" if task.upsampled else "4x4": 1}
    direct: Dim = 0
    if not layer.always_wins:
        paired = op.groups == 1 and uses_bfloat(context, context.layout[weight])[0]
        flags = decide(_choose, 3, images, height, width, layer, tile_quantum(block_rows), paired)
        choices["4x4"], choices["2x2"], direct = flags

    order = strides.channels_last(4)
    image = arranged_input(context, context.layout[x], order, picture)
    output = destination(context, task, order, picture)
    ragged = layer.depth % isa.lanes != 0, layer.outputs % isa.lanes != 0
    for tiling, chosen in choices.items():
        side = TILINGS[tiling].outputs
        tiles = images * sizes.ceil_div(height, side) * sizes.ceil_div(width, side)
        kernel = Winograd(tiling, block_rows, vectors, output.epilogue, *ragged, task.pooled)
        *split, scratch = decide(_split, 4, tiles, layer, kernel, isa.lanes, context.threads)
        packing = tiling, vectors * isa.lanes, STEP, layer.groups, layer.merged
        arguments = [
            *(Zeros(4 * layer.depth), *strided(image, -1), *x.shape[2:], height, width, *op.before),
            *(layer.depth, layer.outputs, tiles, *split, layer.groups),
            Packed(context.layout[weight], pack_filters, packing),
            *output.arguments,
        ]
        algorithm = f"winograd {tiling}" + (" + max pool" if task.pooled else "")
        jobs = split[0] * split[1] * layer.groups * chosen
        context.step(algorithm, kernel, arguments, jobs, scratch=scratch)
    return direct
