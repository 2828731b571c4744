"""Finds positions in a paged KV cache, and writes rows there."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tallow.ops.kv_cache import PADDING
from tallow.targets.cpu.codegen import halves
from tallow.targets.cpu.codegen.builder import F32, I32, I64, Type, Val
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.operands import Strided, each_unit, grid_parameters
from tallow.targets.cpu.parameters import Address, Parameters, named_sizes

SLOTS_IN_A_COPY = 256


def item_type(is_half: bool) -> Type:
    return halves.U16 if is_half else F32


def check_index(job: Job, index: Val, limit: Val) -> None:
    """Ends the job, and so the call, if the index is negative or not below the limit."""
    with job.k.when(~index.below(limit)):
        job.report_bad_index(index, limit)
        job.k.leave()


class PageTable:
    """The argument `paging`. `slots`, if given, is the length of a page that the kernel is made for."""

    @staticmethod
    def parameters() -> Parameters:
        sizes = named_sizes("rows", "columns", "pages", "slots")
        return {"table": Address(I32), "sequences": Address(I32), **sizes}

    def __init__(self, job: Job, slots: int | None = None) -> None:
        a = job.arguments.paging
        self.table, self.sequences, self.rows, self.columns = a.table, a.sequences, a.rows, a.columns
        self.pages, self.slots = a.pages, a.slots if slots is None else slots
        self.capacity = self.columns * self.slots

    def sequence_of(self, token: Val) -> Val:
        return self.sequences[token].to(I64)

    def place(self, sequence: Val, position: Val) -> tuple[Val, Val]:
        """The page, which is still to be checked, and the slot, for a checked sequence and position."""
        return self.table[sequence * self.columns + position // self.slots].to(I64), position % self.slots


class CopySlots(Kernel):
    """`KeepSlots`, on pages whose heads are dense."""

    is_half: bool

    def parameters(self) -> Parameters:
        return {
            **dict.fromkeys(("past", "result"), Strided.parameters(2, item_type(self.is_half))),
            "counts": Address(I32),
            **named_sizes("held", "length", "size"),
            "grid": grid_parameters(3),  # Pages, heads, and parts of the slots.
        }

    def emit(self, job: Job) -> None:
        k, a, lanes = job.k, job.arguments, job.isa.lanes * (2 if self.is_half else 1)
        with each_unit(job) as (page, head, part):
            check_index(job, count := a.counts[page].to(I64), a.held + 1)
            source, target = Strided(a.past).at(page, head), Strided(a.result).at(page, head)
            start, stop = (k.min(each * SLOTS_IN_A_COPY, a.length) * a.size for each in (part, part + 1))
            kept, zeros = k.max(k.min(count * a.size, stop), start), k.lift(0, target.pointee.times(lanes))
            k.sweep(
                start,
                kept,
                lanes,
                lambda at, mask: (target + at).store((source + at).load(lanes, mask), mask),
            )
            k.sweep(kept, stop, lanes, lambda at, mask: (target + at).store(zeros, mask))


class StoreTokens(Kernel):
    """`WriteCache`. Jobs split heads, as two tokens may have one place, and each checks all places first."""

    is_half: bool
    turned: bool

    def parameters(self) -> Parameters:
        return {
            "cache": Strided.parameters(
                3, item_type(self.is_half)
            ),  # Pages, heads, and the outer of the rest.
            "rows": Strided.parameters(2),
            "paging": PageTable.parameters(),
            "positions": Address(I32),
            **named_sizes("tokens", "size"),
            "grid": grid_parameters(1),
        }

    def emit(self, job: Job) -> None:
        k, a, paging = job.k, job.arguments, PageTable(job)
        cache, rows, positions, tokens, size = (
            Strided(a.cache),
            Strided(a.rows),
            a.positions,
            a.tokens,
            a.size,
        )

        @contextmanager
        def each_token() -> Iterator[tuple[Val, Val, Val]]:
            with k.loop(0, tokens) as token:
                sequence = paging.sequence_of(token.index)
                with k.when(sequence.differs(PADDING)):
                    yield token.index, sequence, positions[token.index].to(I64)

        with each_token() as (_, sequence, position):
            check_index(job, sequence, paging.rows)
            check_index(job, position, paging.capacity)
            check_index(job, paging.place(sequence, position)[0], paging.pages)

        with each_unit(job) as (head,), each_token() as (token, sequence, position):
            page, slot = paging.place(sequence, position)
            row = rows.at(token, head)
            target = (
                job.scratch.pointing_to(cache.start.pointee) if self.turned else cache.at(page, head, slot)
            )

            def convert(at: Val, mask: Val | None) -> None:
                x = (row + at).load(job.isa.lanes, mask)
                (target + at).store(halves.narrow(x, job.isa) if self.is_half else x, mask)

            k.sweep(0, size, job.isa.lanes, convert)
            if self.turned:
                column = cache.at(page, head) + slot
                with k.loop(0, size) as feature:
                    column[feature.index * cache.strides[2]] = target[feature.index]
