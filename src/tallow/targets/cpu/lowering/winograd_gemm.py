"""When Winograd's inner product pays, and how its weights are laid out."""

from __future__ import annotations

import math

from tallow.ir import sizes
from tallow.ir.memory import View, dense_strides
from tallow.targets.cpu.isa import has_spare_adders
from tallow.targets.cpu.kernels.summation import MAX_FLOAT32_RUNS
from tallow.targets.cpu.kernels.winograd_gemm import pack_scaled_panels, packed_floats
from tallow.targets.cpu.kernels.winograd_loops import PAIRINGS
from tallow.targets.cpu.lowering.context import Context
from tallow.targets.cpu.lowering.splits import ceil_div, round_up
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.cpu.steps import Packed
from tallow.targets.shared.steps import is_packable

MAX_CHUNK = 384
MIN_DEPTH, MAX_DEPTH = 48, MAX_CHUNK * MAX_FLOAT32_RUNS
MIN_SAVING = 0.08


def row_cycles(depth: int, taps: int, columns: int, lanes: int) -> tuple[float, float]:
    """To multiply a row, and to scale it. A plain product of two vectors counts as one."""
    # The limit is two thirds with AVX-512 and three quarters with AVX2. Loads and other threads take a share.
    product = (taps * depth * 0.8 + 6) * round_up(columns, PAIRINGS[lanes].width) / lanes
    return product, 25 + taps * ceil_div(depth, lanes) * (8 if taps == 1 else 11)


def pays(context: Context, matrix: View, depth_axes: int) -> bool:
    """For [*batch, *taps, depth, columns]. Rows have no say, so a result is the same in any batch."""
    if not (context.winograd and has_spare_adders(context.isa) and is_packable(matrix)):
        return False
    *kernel_size, depth, columns = sizes.static(matrix.shape[-depth_axes - 1 :])
    taps, lanes = math.prod(kernel_size), context.isa.lanes
    cycles = sum(row_cycles(depth, taps, columns, lanes))
    plain = taps * depth * ceil_div(columns, lanes)
    return MIN_DEPTH <= taps * depth <= MAX_DEPTH and columns > 0 and cycles < (1 - MIN_SAVING) * plain


def scaled_panels(matrix: View, depth_axes: int, width: int) -> Arguments:
    *outer, columns = sizes.static(matrix.shape)
    size = packed_floats(math.prod(outer[-depth_axes:]), columns, width)
    strides = dense_strides((*outer[:-depth_axes], size))[:-1]
    return {"start": Packed(matrix, pack_scaled_panels, (depth_axes, width)), "strides": strides}


def chunk_depth(depth: int, lanes: int) -> int:
    return round_up(ceil_div(depth, ceil_div(depth, MAX_CHUNK)), PAIRINGS[lanes].steps)
