"""Matmuls and gathers whose weights stay in their storage format."""

from __future__ import annotations

from collections.abc import Iterator

from tallow.ir import sizes
from tallow.ir.memory import View
from tallow.ir.storage import Format
from tallow.ops.packed import PackedGather, PackedMatMul
from tallow.targets.gpu.codegen import unpacking
from tallow.targets.gpu.codegen.types import UINT32
from tallow.targets.gpu.codegen.unpacking import PackedRows
from tallow.targets.gpu.kernels import gemm, gemv, lookup
from tallow.targets.gpu.kernels.patches import PatchGeometry
from tallow.targets.gpu.lowering.context import Context
from tallow.targets.gpu.lowering.products import multiply
from tallow.targets.shared import strides
from tallow.targets.shared.lowering import Task

_ROWS_AT_ONCE = 4
_MAX_GEMV_ROWS = 12  # Beyond that, a tile shares the unpacking among more rows.


def _pieces(context: Context, weights: View, stored: Format, depth: int) -> Iterator[tuple[int, PackedRows]]:
    """As many as it takes for each to fit one binding, with their first rows."""
    codes, rest = unpacking.row_bytes(stored, depth)
    for first, piece in context.in_pieces(weights, 0, max(codes, rest)):
        (rows,) = sizes.static(piece.shape[:1])
        of_codes, of_rest = (
            context.packed(piece, (-(-rows * size // 4),), pack, stored, dtype=UINT32) if size else None
            for size, pack in ((codes, unpacking.pack_codes), (rest, unpacking.pack_rest))
        )
        assert of_codes is not None
        yield first, PackedRows(stored, rows, depth, of_codes, of_rest)


def _rows_at_once(rows: int) -> int:
    """0 for too many."""
    return 0 if rows > _MAX_GEMV_ROWS else _ROWS_AT_ONCE if rows > 1 else 1


def _is_taken(rows: int, at_once: int) -> int:
    return int(_rows_at_once(rows) == at_once)


def lower_packed_matmul(context: Context, task: Task, op: PackedMatMul) -> None:
    x, stored = (context.layout[value] for value in task.inputs)
    whole, name = context.output(task, range(task.output.rank)), op.format.name
    for first, weights in _pieces(context, stored, op.format, *sizes.static(x.shape[-1:])):
        output = whole.narrowed(first, weights.rows)
        with context.share(weights.rows, stored.shape[0]):
            for at_once in (1, _ROWS_AT_ONCE):
                if (when := sizes.call(_is_taken, output.rows, at_once)) != 0:
                    subgroups = context.profile.limits.has_subgroups
                    kernel = context.built(gemv.gemv, x, weights, output, at_once, subgroups)
                    context.step(f"{name} matrix-vector", kernel, when=when)
            work = gemm.Product(x, PatchGeometry(), weights, output, output.rows)
            when = sizes.call(_is_taken, output.rows, 0)
            multiply(context, f"{name} matmul", work, when=when, min_rows=_MAX_GEMV_ROWS)


def lower_packed_gather(context: Context, task: Task, op: PackedGather) -> None:
    stored, indices = (context.layout[value] for value in task.inputs)
    result = context.layout.place(task.output, range(task.output.rank))
    guide = strides.with_axes(indices, result.shape, (*indices.strides, 0))
    for first, weights in _pieces(context, stored, op.format, op.depth):
        kernel = lookup.packed_gather(result, weights, first, guide, stored.shape[0], context.faults)
        context.step(f"{op.format.name} gather", kernel, touches=[indices, result])
