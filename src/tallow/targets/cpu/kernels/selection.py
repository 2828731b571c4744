"""Kernels that choose elements. They scan in vectors, and turn to single lanes only for what passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tallow.ops.selection import MASK_BLOCK
from tallow.targets.cpu.codegen.builder import BIT, I32, I64, U8, Builder, Operand, Type, Val
from tallow.targets.cpu.codegen.formulas import extreme
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.operands import each_unit, grid_parameters, unravel
from tallow.targets.cpu.parameters import SIZE, Address, Parameters, named_sizes

_U32, _U64 = Type("u", 32), Type("u", 64)


def _bits(mask: Val) -> Val:
    return mask.bits_as(Type("u", mask.type.lanes)).to(_U64)


def _each_lane(mask: Val, body: Callable[..., list[Val]], carried: Sequence[Val]) -> list[Val]:
    """`body(lane, *carried)` for the lanes that are on, in order."""
    k, bits = mask.k, _bits(mask)
    with k.when(bits.differs(0), carried) as some:
        with k.loop(0, k.intrinsic("ctpop", bits).to(I64), 1, [bits, *carried], nonempty=True) as each:
            left, *rest = each.carried
            lane = k.intrinsic("cttz", left, k.lift(1, BIT)).to(I64)
            each.carried = [left & (left - 1), *body(lane, *rest)]
        some.carried = each.carried[1:]
    return some.carried


def _rank(x: Val, *, nan_wins: bool = True) -> Val:
    """An unsigned integer of at least 32 bits that sorts as `x` does."""
    k, unsigned = x.k, Type("u", max(x.type.bits, 32))
    sign = 1 << (unsigned.bits - 1)
    if x.type.kind != "f":
        return x.to(unsigned) ^ sign if x.type.kind == "i" else x.to(unsigned)
    bits = x.bits_as(unsigned.times(x.type.lanes))
    magnitude = bits & (sign - 1)
    ordered = k.select(bits < sign, magnitude + sign, sign - magnitude)  # Both zeros meet.
    return k.select(x.differs(x), -nan_wins, ordered)


def _entry(rank: Val, position: Val) -> Val:
    """One integer that sorts by rank, and then by earliness."""
    wide = Type("u", 2 * rank.type.bits)
    return (rank.to(wide) << 32) | (~position.to(_U32)).to(wide)


def _position(entry: Val) -> Val:
    return (~entry.to(_U32)).to(I64)


class _Heap:
    """A binary heap in memory, with its least entry first."""

    def __init__(self, k: Builder, entries: Val) -> None:
        self.k, self.entries = k, entries

    def place(self, entry: Val, hole: Operand, size: Val) -> None:
        """Fills the `hole`. Following lesser children to the bottom and climbing back mispredicts least."""
        k, entries = self.k, self.entries

        def descend(at: Val) -> Val:
            left, right = 2 * at + 1, k.min(2 * at + 2, size - 1)
            child = left + (entries[right] < entries[left]).to(I64)
            entries[at] = entries[child]
            return child

        def climb(at: Val) -> Val:
            entries[at] = entries[parent := (at - 1) >> 1]
            return parent

        bottom = k.repeat(k.lift(hole), lambda at: 2 * at + 1 < size, descend)
        at = k.repeat(bottom, lambda at: (at > hole) & (entry < entries[k.max(at - 1, 0) >> 1]), climb)
        entries[at] = entry

    def arrange(self, size: Val) -> None:
        with self.k.loop(0, size >> 1) as each:
            at = (size >> 1) - 1 - each.index
            self.place(self.entries[at], at, size)

    def pop(self, size: Val) -> Val:
        least = self.entries[0]
        self.place(self.entries[size - 1], 0, size - 1)
        return least


class SelectTop(Kernel):
    """Along the rows of a dense [rows, length]. Scratch is a heap of the `count` best so far."""

    dtype: np.dtype
    largest: bool

    def parameters(self) -> Parameters:
        item = Address(Type.of(self.dtype))
        tensors = {"source": item, "values": item, "positions": Address(I64)}
        return {**tensors, **named_sizes("length", "count"), "grid": grid_parameters(1)}

    def emit(self, job: Job) -> None:
        k, a, bits = job.k, job.arguments, 8 * max(self.dtype.itemsize, 4)
        length, count, lanes = a.length, a.count, 32 * job.isa.lanes // bits
        heap = _Heap(k, job.scratch.pointing_to(Type("u", 2 * bits)))

        def rank(x: Val) -> Val:
            return _rank(x) if self.largest else ~_rank(x)

        def offer(at: Val) -> list[Val]:
            with k.when((entry := _entry(rank(line[at]), at)) > heap.entries[0]):
                heap.place(entry, 0, count)
            return [line[_position(heap.entries[0])]]

        def scan(at: Val, mask: Val | None, worst: Val) -> list[Val]:
            x = (line + at).load(lanes, mask)
            may_win = ~(x <= worst) if self.largest else ~(x >= worst)  # NaN is left to the ranks.
            return _each_lane(
                may_win if mask is None else may_win & mask, lambda lane, _: offer(at + lane), [worst]
            )

        with each_unit(job) as (row,):
            line = a.source + row * length
            with k.loop(0, count) as each:
                heap.entries[each.index] = _entry(rank(line[each.index]), each.index)
            heap.arrange(count)
            k.sweep(count, length, lanes, scan, [line[_position(heap.entries[0])]])
            values, positions = a.values + row * count, a.positions + row * count
            with k.loop(0, count) as each:
                at, left = _position(heap.pop(count - each.index)), count - 1 - each.index
                values[left], positions[left] = line[at], at


def _mask_block(job: Job, block: Val, body: Callable[..., list[Val]], first: Val) -> Val:
    """`body(position, true lanes, carried)` over one block of the argument `mask`."""
    k, mask, lanes = job.k, job.arguments.mask, 4 * job.isa.lanes

    def vector(at: Val, inside: Val | None, carried: Val) -> list[Val]:
        return body(at, (mask + at).load(lanes, inside).differs(0), carried)

    start = block * MASK_BLOCK
    return k.sweep(start, k.min(start + MASK_BLOCK, job.arguments.size), lanes, vector, [first])[0]


class CountBlocks(Kernel):
    def parameters(self) -> Parameters:
        return {"mask": Address(U8), "size": SIZE, "result": Address(I64), "grid": grid_parameters(1)}

    def emit(self, job: Job) -> None:
        def add(at: Val, true: Val, total: Val) -> list[Val]:
            return [total + job.k.intrinsic("ctpop", _bits(true)).to(I64)]

        with each_unit(job) as (block,):
            job.arguments.result[block] = _mask_block(job, block, add, job.k.lift(0))


class ListTrue(Kernel):
    """Scratch holds a block's flat positions, which then become coordinates."""

    rank: int

    def parameters(self) -> Parameters:
        tensors = {"mask": Address(U8), "totals": Address(I64), "result": Address(I64)}
        return {
            **tensors,
            **named_sizes("size", "count"),
            "shape": [SIZE] * self.rank,
            "grid": grid_parameters(1),
        }

    def emit(self, job: Job) -> None:
        k, a, found = job.k, job.arguments, job.scratch.pointing_to(I64)
        count, shape, result = a.count, a.shape, a.result

        def note(at: Val, true: Val, used: Val) -> list[Val]:
            def one(lane: Val, used: Val) -> list[Val]:
                found[used] = at + lane
                return [used + 1]

            return _each_lane(true, one, [used])

        with each_unit(job) as (block,):
            used = _mask_block(job, block, note, k.lift(0))
            # The totals are data, so they are kept within the result.
            first = k.min(k.max(a.totals[block] - used, 0), count)
            row = [k.lift(0)] * self.rank  # Where the present row starts, and its outer coordinates.
            with k.loop(0, k.min(used, count - first), 1, row) as each:
                flat = found[each.index]
                with k.when(flat - each.carried[0] >= shape[-1], each.carried) as moved:
                    *outer, column = unravel(flat, shape)
                    moved.carried = [flat - column, *outer]
                start, *outer = each.carried = moved.carried
                for axis, coordinate in enumerate([*outer, flat - start]):
                    result[axis * count + first + each.index] = coordinate


class Suppress(Kernel):
    """A unit is a class of an image. Scratch holds the kept boxes' sides and areas, then a heap."""

    centered: bool
    has_floor: bool

    def parameters(self) -> Parameters:
        return {
            "boxes": Address(),
            "scores": Address(),
            "most": Address(I64),
            "overlap": Address(),
            "floor": Address() if self.has_floor else None,
            "kept": Address(I32),
            "counts": Address(I64),
            **named_sizes("count", "capacity"),
            "pitch": SIZE,  # The capacity, in whole vectors.
            "grid": grid_parameters(2),  # Images and classes.
        }

    def _box(self, numbers: Val) -> list[Val]:
        """Both low ends, both high ends, and the area."""
        pairs = [(numbers[axis], numbers[axis + 2]) for axis in (0, 1)]
        if self.centered:
            pairs = [(middle - size * 0.5, middle + size * 0.5) for middle, size in pairs]
        low, high = ([extreme(kind, *pair) for pair in pairs] for kind in ("min", "max"))
        return [*low, *high, (high[0] - low[0]) * (high[1] - low[1])]

    def emit(self, job: Job) -> None:
        k, a, lanes = job.k, job.arguments, job.isa.lanes
        count, overlap, most = a.count, a.overlap.load(), k.min(a.most.load(), a.capacity)
        columns = [job.scratch + a.pitch * part for part in range(5)]
        heap = _Heap(k, (job.scratch + a.pitch * 5).pointing_to(_U64))

        def gather(at: Val, mask: Val | None, size: Val) -> list[Val]:
            def one(lane: Val, size: Val) -> list[Val]:
                heap.entries[size] = ~_entry(_rank(scores[at + lane], nan_wins=False), at + lane)
                return [size + 1]

            passes = k.first_lanes(lanes, lanes) if mask is None else mask
            if self.has_floor:
                passes = passes & ((scores + at).load(lanes, mask) > a.floor.load())
            return _each_lane(passes, one, [size])

        def stands_apart(box: list[Val], start: Val, kept: Val) -> Val:
            other = [(column + start).load(lanes) for column in columns]
            sides = [k.max(k.min(box[i + 2], other[i + 2]) - k.max(box[i], other[i]), 0.0) for i in (0, 1)]
            shared = sides[0] * sides[1]
            covered = shared / (other[4] + box[4] - shared) > overlap
            return (start < kept) & _bits(covered & k.first_lanes(kept - start, lanes)).equals(0)

        with each_unit(job) as (image, kind):
            row = image * a.grid.sizes[1] + kind
            scores, result, done = a.scores + row * count, a.kept + row * a.capacity, a.counts + row
            (size,) = k.sweep(0, count, lanes, gather, [k.lift(0)])
            heap.arrange(size)
            done.store(0)

            def consider(left: Val) -> Val:
                at, kept = _position(~heap.pop(left)), done.load()
                box = self._box(a.boxes + (image * count + at) * 4)
                passed = k.repeat(
                    k.lift(0), lambda start: stands_apart(box, start, kept), lambda start: start + lanes
                )
                with k.when(passed >= kept):
                    for column, number in zip(columns, box, strict=True):
                        column[kept] = number
                    result[kept] = at.to(I32)
                    done.store(kept + 1)
                return left - 1

            k.repeat(size, lambda left: (left > 0) & (done.load() < most), consider)
