"""A few rows times packed weights, which is bound by reading each weight once."""

from __future__ import annotations

from tallow.ir.memory import View
from tallow.ir.sizes import ceil_div, product
from tallow.targets.gpu.codegen.builder import Builder, Kernel
from tallow.targets.gpu.codegen.tensors import LANES, Output, Vec4s, Writer
from tallow.targets.gpu.codegen.types import U32, VEC4
from tallow.targets.gpu.codegen.unpacking import CHUNK, PackedRows, unpack

THREADS = 32  # One subgroup on most GPUs.


def gemv(x: View, weights: PackedRows, output: Output, rows_at_once: int, has_subgroups: bool) -> Kernel:
    """A workgroup makes four columns. Neighbouring threads read neighbouring chunks."""
    k = Builder(f"gemv_{weights.format.name}", THREADS)
    grid = [ceil_div(weights.rows, 4), ceil_div(output.rows, rows_at_once)]
    k.groups, k.iterations = product(grid), ceil_div(weights.depth, CHUNK * THREADS) + THREADS
    across, down = k.unravel(k.group, grid)
    column, top, rows = across * 4, down * rows_at_once, k.size(output.rows)
    own = [k.min(column + lane, k.size(weights.rows - 1)) for lane in LANES]
    source = Vec4s(k, x)
    starts = [
        source.address(k.unravel(k.min(top + more, rows - 1), x.shape[:-1])) for more in range(rows_at_once)
    ]
    sums = [k.variable(0, VEC4) for _ in starts]
    with k.loop(k.size(weights.depth), k.thread * CHUNK, THREADS * CHUNK) as first:
        chunks = [unpack(k, weights, row, first, CHUNK) for row in own]
        for at in range(0, CHUNK, 4):
            if weights.depth % CHUNK:
                factors = [source.load_or_zero(start, first + at, top < rows) for start in starts]
            else:
                factors = [source.load(start, first + at) for start in starts]
            for lane in LANES:
                four = k.vec4([chunk(at + lane) for chunk in chunks])
                for total, factor in zip(sums, factors, strict=True):
                    total.value = k.fma(factor[lane], four, total.value)

    room = k.shared(VEC4, rows_at_once * THREADS)
    place, count = (
        (k.emit("subgroup", U32), k.emit("subgroups", U32)) if has_subgroups else (k.thread, THREADS)
    )
    for row, total in enumerate(sums):
        if has_subgroups:
            part = k.emit("subgroup sum", VEC4, total.value)
            with k.when(k.emit("subgroup lane", U32).equals(0)):
                room[place + row * THREADS] = part
        else:
            room[place + row * THREADS] = total.value
    k.barrier()
    with k.when((k.thread < rows_at_once) & (top + k.thread < rows)):
        whole = k.variable(0, VEC4)
        with k.loop(count) as other:
            whole.value += room[k.thread * THREADS + other]
        Writer(k, output).write(top + k.thread, column, whole.value)
    return k.finish()
