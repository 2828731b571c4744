"""The register block at the heart of every product: rows of accumulators, each some vectors wide."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tallow.targets.cpu.codegen.builder import F32, U8, Builder, Operand, Val
from tallow.targets.cpu.codegen.halves import load_floats
from tallow.targets.cpu.kernel import Job
from tallow.targets.cpu.kernels.operands import Output

LINE, LINE_BYTES = 16, 64  # Of the cache, in floats and in bytes.
# So few rows read weights fast enough for the CPU's own prefetcher. It has more lines under way than software
# can, but requests for lines further ahead than this switch it off.
MAX_STREAMING_ROWS, NEAR_BYTES = 2, 1024


def zeros(job: Job, count: int) -> list[Val]:
    return [job.k.lift(0, F32.times(job.isa.lanes))] * count


def accumulate(
    job: Job,
    totals: Sequence[Val],
    scalars: Sequence[Val],
    vectors: Sequence[Val],
    product: Callable[[Val, Val, Val], Val] | None = None,
) -> list[Val]:
    """One step of depth: `totals[row][j] += *scalars[row] * *vectors[j]`, with `totals` flat."""
    k, lanes, width = job.k, job.isa.lanes, len(vectors)
    loaded = [load_floats(pointer, lanes, job.isa) for pointer in vectors]
    following = []
    for row, pointer in enumerate(scalars):
        factor = k.splat(pointer.load(), lanes)
        following += [(product or k.fma)(factor, loaded[j], totals[row * width + j]) for j in range(width)]
    return following


def side_by_side(job: Job, start: Val, count: int) -> list[Val]:
    return [start + j * job.isa.lanes for j in range(count)]


def joined(vectors: Sequence[Val]) -> Val:
    """End to end. Their number is a power of two."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.k.shuffle(a, b, range(2 * a.type.lanes)) for a, b in pairs]
    return vectors[0]


def sum_each(vectors: list[Val]) -> Val:
    """A vector whose lane i is the sum of the lanes of vectors[i]. Their number is a power of two."""
    k, count = vectors[0].k, len(vectors)
    run = vectors[0].type.lanes  # Lanes that belong to one sum.
    while run > 1:
        lanes, half = vectors[0].type.lanes * min(len(vectors), 2), run // 2
        low = [lane for lane in range(lanes) if lane % run < half]
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [k.shuffle(a, b, low) + k.shuffle(a, b, [lane + half for lane in low]) for a, b in pairs]
        run = half
    assert vectors[0].type.lanes == count
    return vectors[0]


def prefetch_ahead(cursor: Val, step: Val, times: int = 1) -> Val:
    """Draws weights from memory into L2 a little at a time, under the arithmetic. `step` is in bytes."""
    for _ in range(times):
        cursor.prefetch(level=2)
        cursor = cursor.pointing_to(U8) + step
    return cursor


def halved_heights(rows: int) -> list[int]:
    """A whole block, half of one, and a single row."""
    return sorted({rows, (rows + 1) // 2, 1}, reverse=True)


def by_height(k: Builder, left: Val, heights: Sequence[int], emit: Callable[[int], None]) -> None:
    """Runs the lowest block that covers `left` rows, or else the highest. `heights` descend."""
    if len(heights) == 1:
        emit(heights[0])
    else:
        k.either(left > heights[1], lambda: emit(heights[0]), lambda: by_height(k, left, heights[1:], emit))


def spill(job: Job, totals: Sequence[Val], target: Val) -> None:
    for pointer, total in zip(side_by_side(job, target, len(totals)), totals, strict=True):
        pointer.store(total)


def fills_block(job: Job, columns_left: Val, vectors: int) -> Val:
    """Whether `write_block` can store a block that has only so many columns."""
    lanes = job.isa.lanes
    return columns_left > (vectors - 1) * lanes if job.isa.cheap_masks else columns_left >= vectors * lanes


def _row_writer(
    job: Job, output: Output, vectors: int, column: Val, columns_left: Val
) -> Callable[[Sequence[Val], list[Val]], None]:
    """A function that stores one row of a block, with the operands that rows share already loaded."""
    lanes = job.isa.lanes
    last = job.k.first_lanes(columns_left - (vectors - 1) * lanes, lanes) if job.isa.cheap_masks else None
    masks = [None] * (vectors - 1) + [last]
    columns = [column + j * lanes for j in range(vectors)]
    shared = [output.shared(at, mask) for at, mask in zip(columns, masks, strict=True)]
    # Scalars are the same for every column, and would otherwise take a register for each.
    for index, mode in enumerate(output.epilogue.modes):
        for loaded in shared if mode == "scalar" else ():
            loaded[index] = shared[0][index]

    def write(values: Sequence[Val], row: list[Val]) -> None:
        for j, value in enumerate(values):
            output.write(value, row, columns[j], masks[j], shared[j])

    return write


def write_block(
    job: Job,
    output: Output,
    totals: Sequence[Val],
    vectors: int,
    row: list[Val],
    column: Val,
    columns_left: Val,
) -> None:
    """Stores whole rows straight from registers."""
    write = _row_writer(job, output, vectors, column, columns_left)
    for first in range(0, len(totals), vectors):
        write(totals[first : first + vectors], row)
        row = output.moved(row, 1)


def write_spilled_block(
    job: Job, output: Output, source: Val, vectors: int, rows: Val, row: list[Val], column: Val, columns: Val
) -> None:
    """Stores a spilled register block. A costly epilogue, which always goes this way, takes a row at once."""
    k, width = job.k, vectors * job.isa.lanes

    def by_rows() -> None:
        write = _row_writer(job, output, vectors, column, columns)
        with k.loop(0, rows, 1, row, nonempty=True) as each:
            pointers = side_by_side(job, source + each.index * width, vectors)
            write([pointer.load(job.isa.lanes) for pointer in pointers], each.carried)
            each.carried = output.moved(each.carried, 1)

    def by_vectors() -> None:
        write_spilled(job, output, source, width, rows, row, column, columns)

    if output.epilogue.is_light:
        by_vectors()
    else:
        k.either(fills_block(job, columns, vectors), by_rows, by_vectors)


def prefetch_block(job: Job, output: Output, row: list[Val], rows: int, column: Val, width: int) -> None:
    """Asks for the lines that storing a block touches."""
    with job.k.loop(0, rows, 1, row) as each:
        for pointer, mode in zip(each.carried, ["full", *output.epilogue.modes], strict=True):
            for at in range(0, width if mode == "full" else 0, LINE):
                (pointer + column + at).prefetch(level=2)
        each.carried = output.moved(each.carried, 1)


def write_spilled(
    job: Job,
    output: Output,
    source: Val,
    width: Operand,
    rows: Operand,
    row: list[Val],
    column: Val,
    columns: Val,
) -> None:
    """Stores `rows` by `columns` results that were spilled `width` apart."""
    k, lanes = job.k, job.isa.lanes
    with k.loop(0, rows) as each:
        line, pointers = source + each.index * width, output.moved(row, each.index)
        k.sweep(
            0,
            columns,
            lanes,
            lambda at, mask: output.write((line + at).load(lanes), pointers, column + at, mask),
        )


def store_up_to(job: Job, target: Val, vector: Val, count: Val) -> None:
    """Stores the first `count` lanes, without a mask where that is slow and not needed."""
    k, lanes = job.k, vector.type.lanes
    if job.isa.cheap_masks:
        target.store(vector, k.first_lanes(count, lanes))
    else:
        k.either(
            count < lanes,
            lambda: target.store(vector, k.first_lanes(count, lanes)),
            lambda: target.store(vector),
        )
