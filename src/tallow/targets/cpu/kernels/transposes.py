"""Transposition in registers, of tiles that are as large as the matrix allows."""

from __future__ import annotations

from collections.abc import Callable

from tallow.targets.cpu.codegen.builder import Operand, Val
from tallow.targets.cpu.kernels.block import joined


def transpose_square(vectors: list[Val]) -> list[Val]:
    """Transposes by swapping ever larger blocks. Where lanes outnumber vectors, each square is on its own."""
    k, lanes, size = vectors[0].k, vectors[0].type.lanes, 1
    vectors = list(vectors)
    while size < len(vectors):
        low = [lane + (lanes - size if lane & size else 0) for lane in range(lanes)]
        for first in (index for index in range(len(vectors)) if not index & size):
            a, b = vectors[first], vectors[first + size]
            vectors[first], vectors[first + size] = (
                k.shuffle(a, b, low),
                k.shuffle(a, b, [p + size for p in low]),
            )
        size *= 2
    return vectors


def transpose_tile(reads: list[Val], writes: list[Val]) -> None:
    """From the lines at `reads` to those at `writes`. Both numbers are powers of two."""
    height, width = len(writes), len(reads)
    side, lines = min(height, width), [pointer.load(height) for pointer in reads]
    vectors = transpose_square([joined(lines[first::side]) for first in range(side)])
    for row, pointer in enumerate(writes):
        vector, start = vectors[row % side], row // side * width
        pointer.store(vector.k.shuffle(vector, vector, range(start, start + width)))


def each_tile(start: Operand, stop: Val, lanes: int, tile: Callable[[Val, int], None]) -> None:
    """Calls `tile(first, size)` until the range is covered.

    The last may reach back over others, even before `start`, which is quicker than a mask.
    """
    k, sizes = stop.k, [lanes, *(size for size in (8, 4, 1) if size < lanes)]

    def advance(at: Val, size: int, *smaller: int) -> Val:
        def take() -> list[Val]:
            tile(k.min(at, stop - size), size)
            return [at + size]

        if not smaller:
            return take()[0]
        is_best = (stop - at > smaller[0]) & (stop >= size)
        return k.either(is_best, take, lambda: [advance(at, *smaller)])[0]

    k.repeat(k.lift(start), lambda at: at < stop, lambda at: advance(at, *sizes))


def spaced(first: Val, step: Operand, count: int) -> list[Val]:
    return [first + step * index for index in range(count)]
