"""When Winograd's method pays, with which tile, and how it is split."""

from __future__ import annotations

import math
from typing import NamedTuple

from tallow.ir import sizes
from tallow.ir.sizes import Dim
from tallow.ops.windows import Conv
from tallow.support import system
from tallow.targets.cpu.kernels.block import LINE
from tallow.targets.cpu.kernels.summation import Summation
from tallow.targets.cpu.kernels.winograd import STEP, Winograd, block_unit, scratch_bytes, tile_quantum
from tallow.targets.cpu.kernels.winograd_tilings import UPSAMPLED, Tile, pack_filters
from tallow.targets.cpu.lowering.context import Context, Task, strided
from tallow.targets.cpu.lowering.epilogues import arranged_input, destination, fits
from tallow.targets.cpu.lowering.images import pair, picture, pixel_rows
from tallow.targets.cpu.lowering.matmul import best_block, uses_bfloat
from tallow.targets.cpu.lowering.splits import (
    MEMORY_BYTES_PER_CYCLE,
    ceil_div,
    decide,
    expected_lag,
    job_count,
    round_up,
)
from tallow.targets.cpu.steps import Packed, Zeros
from tallow.targets.shared import strides
from tallow.targets.shared.winograd import Tiling

MIN_INPUTS, WIDEST_WINDOW = 12, 7
# Up to this many pairs of channels the 4x4 tile's weights stay in cache, and it always wins.
CACHED_CHANNEL_PAIRS = 128 * 128
MAX_INPUTS = 4096  # The transforms magnify the error of the sum over them.
BLOCK_TILES = 12
TRANSFORM_CYCLES = 8  # For each vector that a transform writes or reads.
# An input up to this size is in some cache, and fetching it ahead costs more than it saves.
NEAR_BYTES = 4 << 20


class Layer(NamedTuple):
    """Groups too narrow for a vector are `merged` into wider ones, which the other fields describe."""

    groups: int
    merged: int
    depth: int
    outputs: int
    kernel_size: tuple[int, int]
    dilations: tuple[int, int]

    @staticmethod
    def of(context: Context, task: Task, op: Conv) -> Layer:
        outputs, depth, *kernel_size = sizes.static(task.inputs[1].shape)
        outputs //= op.groups
        most = min(op.groups, max(context.isa.lanes // max(outputs, 1), 1))
        merged = next(count for count in range(most, 0, -1) if op.groups % count == 0)
        return Layer(
            op.groups // merged,
            merged,
            depth * merged,
            outputs * merged,
            pair(kernel_size, 1),
            pair(op.dilations, 1),
        )

    @property
    def is_plain_3x3(self) -> bool:
        return self.kernel_size == (3, 3) and self.dilations == (1, 1)

    @property
    def always_wins(self) -> bool:
        return self.is_plain_3x3 and self.outputs * self.depth * self.groups <= CACHED_CHANNEL_PAIRS

    @property
    def tiles(self) -> list[Tile]:
        """Those worth compiling. More points save products, and cost rounding error and cache."""
        counts = [
            (8 if size > 4 else 6) if 1 not in self.kernel_size else 10 if size > 5 else 8
            for size in self.kernel_size
        ]
        down, across = (
            Tiling(n if size > 1 else 1, size) for n, size in zip(counts, self.kernel_size, strict=True)
        )
        smaller = [(Tiling(4, 3), Tiling(4, 3))] if self.is_plain_3x3 and not self.always_wins else []
        return [(down, across), *smaller]

    def tile_count(self, tile: Tile, images: Dim, *size: Dim) -> Dim:
        axes = zip(size, tile, self.dilations, strict=True)
        return images * sizes.product(
            sizes.ceil_div(n, tiling.outputs * step) * step for n, tiling, step in axes
        )


def could_apply(task: Task, op: Conv) -> bool:
    kernel_size = sizes.static(task.inputs[1].shape[2:])
    return (
        len(kernel_size) <= 2
        and max(kernel_size) <= WIDEST_WINDOW
        and math.prod(kernel_size) > 1
        and set(op.strides) == {1}
    )


def obstacle(context: Context, task: Task, op: Conv) -> str | None:
    weight, layer = task.inputs[1], Layer.of(context, task, op)
    if not could_apply(task, op):
        return f"it needs stride 1 and a window of up to {WIDEST_WINDOW} on one or two axes"
    if not context.winograd:
        return "the model was loaded with winograd=False"
    if not (weight.is_constant or weight.is_weight):
        return "the weights may change from call to call"
    if layer.depth > MAX_INPUTS:
        return "a direct sum over so many channels is more accurate"
    fewest = MIN_INPUTS if op.groups == 1 else context.isa.lanes // 2
    return "there are too few channels" if layer.depth < fewest or not layer.outputs else None


def _choose(
    images: int, height: int, width: int, layer: Layer, quantum: int, is_bfloat16: bool
) -> tuple[int, ...]:
    """A flag for the direct sum, and one for each of the layer's tiles.

    The thread count has no say, since they round differently. Costs are for 16 output channels.
    """

    def cycles(tiles: int, products: float, transform: int) -> float:
        arithmetic = tiles * products * (layer.depth + transform * (1 + layer.depth / layer.outputs))
        memory = 64 * products * layer.depth / MEMORY_BYTES_PER_CYCLE
        return max(arithmetic, memory) + min(arithmetic, memory) / 4

    costs = [cycles(images * height * width, math.prod(layer.kernel_size) / (2 if is_bfloat16 else 1), 0)]
    for tile in layer.tiles:
        (tiles,) = sizes.static([layer.tile_count(tile, images, height, width)])
        costs.append(cycles(round_up(tiles, quantum), tile[0].points * tile[1].points, TRANSFORM_CYCLES))
    best = costs.index(min(costs))
    return tuple(int(index == best) for index in range(len(costs)))


def _split(tiles: int, layer: Layer, kernel: Winograd, lanes: int, threads: int) -> tuple[int, ...]:
    """Tile blocks, their unit, panel blocks, whether to fetch the input ahead, and scratch bytes."""
    if not tiles:
        return 0, 1, 0, 0, 0
    groups, depth, outputs, width = layer.groups, layer.depth, layer.outputs, kernel.vectors * lanes
    points, unit = kernel.points, block_unit(tiles, kernel.rows, threads)
    units, panels = ceil_div(tiles, unit), ceil_div(outputs, width)
    # Every block reads all the weights. Unless they stay in L2, blocks must be tall enough to wait for them.
    is_small = 4 * points * (depth * outputs + BLOCK_TILES * (depth + width)) < system.cache_sizes().l2
    tallness = (1 if is_small else 2) * max(24 // points, 1)
    tile_blocks = ceil_div(units, BLOCK_TILES * tallness // unit)
    cycles = groups * tiles * points * panels * width * (depth + 16) // lanes
    # With one job each, all would wait for a weak core. More cost the repeated work that is named below.
    sharers = ceil_div(
        min(threads * (1 + int(2 * expected_lag(threads))), job_count(cycles, threads)), groups
    )
    # Splitting the panels repeats the input transform; splitting the tiles repeats reading the weights.
    by_panels = tiles < 2 * BLOCK_TILES * sharers and outputs > 2 * tiles
    panel_blocks = min(panels, sharers) if by_panels else 1
    tile_blocks = min(units, round_up(tile_blocks, ceil_div(sharers, panel_blocks)))
    is_far = groups == 1 and 4 * tiles * kernel.tile[0].outputs * kernel.tile[1].outputs * depth > NEAR_BYTES
    slots = ceil_div(units, tile_blocks) * unit
    scratch = scratch_bytes(points, slots, depth, width, len(kernel.epilogue.modes))
    return tile_blocks, unit, panel_blocks, int(is_far), scratch


def lower_winograd(context: Context, task: Task, op: Conv) -> Dim:
    """Adds a step for each tile that may win. Returns 1 at sizes where the direct sum does, else 0."""
    (x, weight), isa, layer = task.inputs, context.isa, Layer.of(context, task, op)
    images, size = x.shape[0], pair(task.node.output.shape[2:], 1)
    block_rows, vectors = best_block(isa.packed_blocks, layer.outputs, isa.lanes)
    candidates = [(UPSAMPLED, UPSAMPLED)] if task.upsampled else layer.tiles
    flags: list[Dim] = [0, 1]
    if not layer.always_wins:
        is_bfloat16 = op.groups == 1 and uses_bfloat(context, context.layout[weight])[0]
        flags = decide(
            _choose, 1 + len(candidates), images, *size, layer, tile_quantum(block_rows), is_bfloat16
        )
    if flags[0] == 1:
        return 1

    order = strides.channels_last(x.rank)
    if flags[0] != 0:  # The direct sum writes to the same place, and is more particular about it.
        context.layout.place(task.output, order, lambda view: fits(pixel_rows, view))
    image = arranged_input(context, context.layout[x], order, picture)
    output = destination(context, task, order, picture)
    ragged = layer.depth % isa.lanes != 0, layer.outputs % isa.lanes != 0
    summation = Summation.of(ceil_div(layer.depth, LINE), LINE)
    for tile, chosen in zip(candidates, flags[1:], strict=True):
        tiles = layer.tile_count(tile, images, *size)
        kernel = Winograd(tile, block_rows, vectors, output.epilogue, *ragged, summation, task.pooled)
        split = decide(_split, 5, tiles, layer, kernel, isa.lanes, context.threads)
        tile_blocks, unit, panel_blocks, is_far, scratch = split
        packing = tile, vectors * isa.lanes, STEP, layer.groups, layer.merged
        arguments = {
            "zeros": Zeros(4 * layer.depth),
            "image": strided(image, -1),
            "input_size": image.shape[1:3],
            "output_size": size,
            "before": pair(op.before, 0),
            "dilations": layer.dilations,
            "depth": layer.depth,
            "columns": layer.outputs,
            "tiles": tiles,
            "tile_blocks": tile_blocks,
            "unit": unit,
            "panel_blocks": panel_blocks,
            "is_far": is_far,
            "groups": layer.groups,
            "filters": Packed(context.layout[weight], pack_filters, packing),
            "output": output.arguments,
            "shared": None,
        }
        algorithm = f"winograd {tile[0].outputs}x{tile[1].outputs}"
        algorithm += " upsampled" * task.upsampled + " + max pool" * task.pooled
        jobs = tile_blocks * panel_blocks * layer.groups * chosen
        draft = context.step(algorithm, kernel, arguments, jobs, scratch=scratch)
        if layer.always_wins and layer.groups == 1 and draft:
            pixels = image._replace(shape=image.shape[:3])
            context.transformed[pixels, op.before, size, tile, block_rows].append(draft)
    return flags[0]
