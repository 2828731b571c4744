"""When Winograd's inner product pays, and how its weights are laid out."""

from __future__ import annotations

import math

from tallow.ir import sizes
from tallow.ir.memory import View, dense_strides
from tallow.targets.cpu.isa import has_spare_adders
from tallow.targets.cpu.kernels.summation import MAX_FLOAT32_RUNS
from tallow.targets.cpu.kernels.winograd_gemm import (
    TRIPLE,
    VECTORS,
    pack_scaled_panels,
    packed_floats,
)
from tallow.targets.cpu.lowering.context import Context
from tallow.targets.cpu.lowering.splits import ceil_div, round_up
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.cpu.steps import Packed
from tallow.targets.shared.steps import is_packable

CHUNK_TRIPLES = 128
MIN_DEPTH, MAX_DEPTH = 48, TRIPLE * CHUNK_TRIPLES * MAX_FLOAT32_RUNS
MIN_SAVING = 0.08
_LANES = 16
_WIDTH = VECTORS * _LANES


def row_cycles(depth: int, taps: int, columns: int) -> tuple[float, float]:
    """To multiply a row, and to scale it."""
    # Two thirds is the limit, but another thread on the same core takes some of that gain.
    product = (taps * depth * 0.8 + 6) * round_up(columns, _WIDTH) / _LANES
    return product, 25 + taps * ceil_div(depth, _LANES) * (8 if taps == 1 else 11)


def pays(context: Context, matrix: View, depth_axes: int) -> bool:
    """For [*batch, *taps, depth, columns]. Rows have no say, so a result is the same in any batch."""
    if not (context.winograd and has_spare_adders(context.isa) and is_packable(matrix)):
        return False
    *kernel_size, depth, columns = sizes.static(matrix.shape[-depth_axes - 1 :])
    taps = math.prod(kernel_size)
    cycles = sum(row_cycles(depth, taps, columns))
    plain = taps * depth * ceil_div(columns, _LANES)
    return MIN_DEPTH <= taps * depth <= MAX_DEPTH and columns > 0 and cycles < (1 - MIN_SAVING) * plain


def scaled_panels(matrix: View, depth_axes: int) -> Arguments:
    *outer, columns = sizes.static(matrix.shape)
    size = packed_floats(math.prod(outer[-depth_axes:]), columns, _WIDTH)
    strides = dense_strides((*outer[:-depth_axes], size))[:-1]
    return {"start": Packed(matrix, pack_scaled_panels, (depth_axes, _WIDTH)), "strides": strides}


def chunk_depth(depth: int) -> int:
    triples = ceil_div(depth, TRIPLE)
    return TRIPLE * ceil_div(triples, ceil_div(triples, CHUNK_TRIPLES))
