"""When Winograd's method pays, with which tile, and how it is split."""

from __future__ import annotations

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
from tallow.targets.cpu.lowering.matmul import best_block
from tallow.targets.cpu.lowering.splits import MEMORY_BYTES_PER_CYCLE, ceil_div, decide, job_count, round_up
from tallow.targets.cpu.steps import Packed, Zeros

FEWEST_INPUTS = 12
# Up to this many pairs of channels the 4x4 tile's weights stay in cache, and it always wins.
CACHED_CHANNEL_PAIRS = 128 * 128
BLOCK_TILES = 12
NEAR_BYTES = (
    4 << 20
)  # An input up to this size is in some cache, and fetching it ahead costs more than it saves.


def obstacle(context: Context, task: Task, op: Conv) -> str | None:
    weight = task.inputs[1]
    outputs, depth, *window = sizes.static(weight.shape)
    if window != [3, 3] or set(op.strides + op.dilations) != {1} or op.groups != 1:
        return "it needs a 3x3 window, stride 1, no dilation and one group"
    if not context.winograd:
        return "the model was loaded with winograd=False"
    if not (weight.is_constant or weight.frozen):
        return "the weights may change from call to call"
    return "there are too few channels" if depth < FEWEST_INPUTS or not outputs else None


def wins_at_all_sizes(task: Task) -> bool:
    outputs, depth = sizes.static(task.inputs[1].shape[:2])
    return outputs * depth <= CACHED_CHANNEL_PAIRS


def _choose(images: int, height: int, width: int, depth: int, outputs: int, quantum: int) -> tuple[int, ...]:
    """Flags for the 4x4 tile, the 2x2 tile and the direct sum.

    The thread count has no say, since the three round differently. Costs are for 16 output channels.
    """

    def cycles(side: int, products: int) -> float:
        tiles = round_up(images * ceil_div(height, side) * ceil_div(width, side), quantum if side > 1 else 1)
        transforms = 0 if side == 1 else 5 * products * (1 + depth / outputs)
        arithmetic, memory = (
            tiles * (products * depth + transforms),
            64 * products * depth / MEMORY_BYTES_PER_CYCLE,
        )
        return max(arithmetic, memory) + min(arithmetic, memory) / 4

    costs = [cycles(4, 36), cycles(2, 16), cycles(1, 9)]
    return tuple(int(index == costs.index(min(costs))) for index in range(3))


def _split(
    tiling: str,
    tiles: int,
    depth: int,
    outputs: int,
    block_rows: int,
    width: int,
    lanes: int,
    operands: int,
    threads: int,
) -> tuple[int, ...]:
    """Tile blocks, panel blocks, whether to fetch the input ahead, and scratch bytes."""
    if not tiles:
        return 0, 0, 0, 0
    points, quantum = TILINGS[tiling].points ** 2, tile_quantum(block_rows)
    quanta, panels = ceil_div(tiles, quantum), ceil_div(outputs, width)
    # Every block reads all the weights. Unless they stay in L2, blocks must be tall enough to wait for them.
    is_small = 4 * points * (depth * outputs + BLOCK_TILES * (depth + width)) < system.cache_sizes().l2
    most = BLOCK_TILES * (1 if is_small else 2) // quantum
    sharers = min(threads, job_count(tiles * points * panels * width * (depth + 16) // lanes, threads))
    tile_blocks = ceil_div(quanta, most)
    # Splitting the panels repeats the input transform; splitting the tiles repeats reading the weights.
    by_panels = tiles < 2 * BLOCK_TILES * sharers and outputs > 2 * tiles
    panel_blocks = min(panels, sharers) if by_panels else 1
    tile_blocks = min(quanta, round_up(tile_blocks, ceil_div(sharers, panel_blocks)))
    slots = ceil_div(quanta, tile_blocks) * quantum
    is_far = 4 * tiles * TILINGS[tiling].outputs ** 2 * depth > NEAR_BYTES
    return tile_blocks, panel_blocks, int(is_far), scratch_bytes(tiling, slots, depth, width, operands)


def lower_winograd(context: Context, task: Task, op: Conv) -> Dim:
    """Adds a step for each tile that may win. Returns 1 at sizes where the direct sum does, else 0."""
    (x, weight), isa = task.inputs, context.isa
    outputs, depth = sizes.static(weight.shape[:2])
    images, _, height, width = task.node.output.shape
    block_rows, vectors = best_block(isa.packed_blocks, outputs, isa.lanes)
    choices: dict[str, Dim] = {"4x4 upsampled" if task.upsampled else "4x4": 1}
    direct: Dim = 0
    if not wins_at_all_sizes(task):
        flags = decide(_choose, 3, images, height, width, depth, outputs, tile_quantum(block_rows))
        choices["4x4"], choices["2x2"], direct = flags

    order, panel = strides.channels_last(4), vectors * isa.lanes
    image = arranged_input(context, context.layout[x], order, picture)
    output = destination(context, task, order, picture)
    for tiling, chosen in choices.items():
        side = TILINGS[tiling].outputs
        tiles = images * sizes.ceil_div(height, side) * sizes.ceil_div(width, side)
        split = decide(
            _split,
            4,
            tiling,
            tiles,
            depth,
            outputs,
            block_rows,
            panel,
            isa.lanes,
            len(task.operands),
            context.threads,
        )
        tile_blocks, panel_blocks, is_far, scratch = split
        ragged = depth % isa.lanes != 0, outputs % isa.lanes != 0
        kernel = Winograd(tiling, block_rows, vectors, output.epilogue, *ragged, task.pooled)
        arguments = [
            *(Zeros(4 * depth), *strided(image, -1), *x.shape[2:], height, width, *op.before),
            *(depth, outputs, tiles, tile_blocks, panel_blocks, is_far),
            Packed(context.layout[weight], pack_filters, (tiling, panel, STEP)),
            *output.arguments,
        ]
        algorithm = f"winograd {tiling}" + (" + max pool" if task.pooled else "")
        context.step(algorithm, kernel, arguments, tile_blocks * panel_blocks * chosen, scratch=scratch)
    return direct
