"""Lays a matrix out as panels: once if it is a weight, and otherwise in each call."""

from __future__ import annotations

from tallow.ir import sizes
from tallow.ir.memory import View
from tallow.ir.types import TensorType
from tallow.targets.cpu.kernels.gemm import pack_panels
from tallow.targets.cpu.lowering.context import Context, strided
from tallow.targets.cpu.parameters import Arguments
from tallow.targets.cpu.steps import Packed
from tallow.targets.shared import strides
from tallow.targets.shared.layout import temporary
from tallow.targets.shared.lowering import copy
from tallow.targets.shared.steps import is_packable


def panels(context: Context, matrix: View, depth_axes: int, width: int) -> Arguments:
    """[*batch, *depth, columns] as panels: the arguments of a `Strided` over the batch."""
    batch, columns = len(matrix.shape) - depth_axes - 1, matrix.shape[-1]
    shape = (*matrix.shape[:batch], sizes.ceil_div(columns, width), *matrix.shape[batch:-1], width)
    packed = temporary(TensorType(matrix.dtype, shape))
    if is_packable(matrix):
        return {"start": Packed(matrix, pack_panels, (depth_axes, width)), "strides": packed.strides[:batch]}
    # The lanes past the last column stay undefined; their products are never stored.
    whole, step = columns // width, matrix.strides[-1]
    source_strides = (*matrix.strides[:batch], step * width, *matrix.strides[batch:])
    rest = columns % width
    for first, count, lanes in ((0, whole, width), (whole, 1, rest)):
        target = strides.narrowed(strides.narrowed(packed, batch, first, count), len(shape) - 1, 0, lanes)
        copy(context, strides.with_axes(matrix, target.shape, source_strides, first * width * step), target)
    return strided(packed, batch)
