"""Attends to one call whenever its walk comes back to Python before the end."""

from __future__ import annotations

import ctypes
import functools
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from tallow.driver import pool, trace
from tallow.driver.interrupt import Interrupt, cancelled_error
from tallow.support import system
from tallow.support.checkpoints import checking
from tallow.targets.cpu.executor.bound_steps import BoundSteps
from tallow.targets.cpu.executor.records import (
    FOREVER,
    PATIENCE_NANOSECONDS,
    SLICE_NANOSECONDS,
    Controls,
    Status,
    TableRecord,
    Team,
    trace_row_size,
)
from tallow.targets.cpu.executor.teams import ThreadTeam
from tallow.targets.cpu.kernel import FAULT_INDEX, FAULT_LIMIT
from tallow.targets.cpu.steps import KernelStep

_Controls = ctypes.c_int64 * Controls.SIZE
_cpu_count = functools.cache(system.cpu_count)


class NativeCall:
    def __init__(
        self, binding: BoundSteps, arrays: tuple[np.ndarray, ...], interrupt: Interrupt | None = None
    ) -> None:
        self.binding, self.arrays, self.interrupt = binding, arrays, interrupt
        self.handle = id(arrays)
        if not binding.plan.teams.reads_arrays:
            self._addresses = np.array([pool.address_of(array) for array in arrays], np.uint64)
            self.handle = pool.address_of(self._addresses)
        self._times: Any = None

    def begin_trace(self) -> int:
        """The address of a trace buffer, or 0 if nobody listens."""
        if not trace.listeners:
            return 0
        # Not NumPy: the last call's kernels have pushed its code out of the caches.
        if self.binding.trace_buffer is None:
            steps, threads = self.binding.layout.words[[TableRecord.STEPS, TableRecord.THREADS]].tolist()
            self.binding.trace_buffer = ctypes.c_int64 * trace_row_size(threads) * steps
        self._times = self.binding.trace_buffer()
        return ctypes.addressof(self._times)

    def run(self) -> None:
        """From start to end, for arrays that are dense."""
        teams = self.binding.plan.teams
        cancel = ctypes.addressof(self.interrupt.flag) if self.interrupt else 0
        controls = _Controls(cancel, self.begin_trace(), *self._pauses())
        try:
            while True:
                if self.binding.plan.guarded:
                    teams.release_idle()  # So that the walk comes back before its first step.
                status = teams.start(self.binding.address, self.handle, controls)
                if self.resume(status):
                    break
                assert status != Status.NOT_DENSE
        finally:
            teams.release(self.handle)
            self.report(threading.get_ident(), trace.call_tag())

    def resume(self, status: int) -> bool:
        """Finishes a walk that gave `status`, and frees its team. False if the call must start afresh."""
        teams, words = self.binding.plan.teams, self.binding.layout.words
        if status == Status.DONE:
            return True
        if status == Status.NO_TEAM:
            teams.add()
            return False
        try:
            thread_team = teams.held_by(self.handle)
            while status != Status.DONE:
                if status == Status.NOT_DENSE:
                    return False
                if status == Status.NEEDS_ROOM:
                    thread_team.make_room(
                        *words[
                            [TableRecord.THREADS, TableRecord.ARENA_SIZE, TableRecord.SCRATCH_SIZE]
                        ].tolist()
                    )
                elif status == Status.HOST_STEP:
                    self._run_host_step(thread_team)
                elif status == Status.FAULT:
                    raise self._fault(thread_team)
                elif status == Status.CANCELLED:
                    raise cancelled_error()
                thread_team.words[Team.SLICE], thread_team.words[Team.PATIENCE] = self._pauses()
                if self.binding.plan.guarded:
                    self._guard_scratch(thread_team)
                status = teams.walk(thread_team.address)
        finally:
            # A team keeps its arena for the next call, but no more of one than the pool would.
            is_oversized = words[TableRecord.ARENA_SIZE] > max(pool.host_pool.limit, pool.MIN_POOLED)
            if is_oversized or self.binding.plan.guarded:
                teams.held_by(self.handle).drop_memory()
            teams.release(self.handle)
        return True

    def _pauses(self) -> tuple[int, int]:
        """Nanoseconds until the walk should pause between steps, and within one.

        It only does for Ctrl-C or a timeout, as it then needs the GIL.
        """
        left = FOREVER
        if self.interrupt:
            self.interrupt.check()
            left = int(min(left, (self.interrupt.deadline - time.monotonic()) * 1e9))
        if self.binding.plan.guarded:
            return 0, min(left, PATIENCE_NANOSECONDS)
        if threading.current_thread() is threading.main_thread():
            return min(left, SLICE_NANOSECONDS), min(left, PATIENCE_NANOSECONDS)
        return left, left

    def _guard_scratch(self, thread_team: ThreadTeam) -> None:
        layout, allocate = self.binding.layout, self.binding.plan.guarded
        first = thread_team.words[Team.NEXT_STEP]
        coming = layout.scratch_sizes[first:][layout.jobs[first:] > 0]
        size = int(coming[0]) if len(coming) else 0
        assert allocate is not None
        blocks = [allocate(size + -size % pool.ALIGNMENT) for _ in range(thread_team.words[Team.THREADS])]
        thread_team.seat_scratch(blocks, int(layout.words[TableRecord.SCRATCH_SIZE]))

    def _run_host_step(self, thread_team: ThreadTeam) -> None:
        index, began = thread_team.words[Team.NEXT_STEP], time.perf_counter_ns()
        with checking(self.interrupt.check if self.interrupt else None):
            self.binding.run_host_step(index, self.arrays, thread_team.arena)
        if self._times is not None:
            begin, end, runs = self._times[index][:3]
            self._times[index][:3] = began - (end - begin), time.perf_counter_ns(), runs + 1
        thread_team.words[Team.NEXT_STEP] = index + 1

    def _fault(self, thread_team: ThreadTeam) -> Exception:
        bases = thread_team.arena[: pool.ALIGNMENT].view(np.int64)
        step = self.binding.plan.schedule.steps[thread_team.words[Team.NEXT_STEP]]
        assert isinstance(step, KernelStep)
        error = step.kernel.fault(int(bases[FAULT_INDEX]), int(bases[FAULT_LIMIT]))
        error.origin = next(iter(step.work.origins), None)
        return error

    def report(self, thread: int, tag: object) -> None:
        """Hands the listeners a span for each step that ran."""
        if self._times is not None:
            trace.report_later(_step_spans, self.binding, self._times, thread, tag)


def _step_spans(binding: BoundSteps, times: Any, thread: int, tag: object) -> Iterator[trace.Span]:
    """A loop's steps get one span each, for all their runs, and these are laid end to end."""
    team = min(int(binding.layout.words[TableRecord.THREADS]), _cpu_count())
    loops, loop_end, previous_end = binding.plan.schedule.loops, -1, 0
    for (phase, name, detail), (begin, end, runs, *rest) in zip(binding.step_reports(), times, strict=True):
        if not end:
            continue
        pairs = enumerate(zip(rest[::2], rest[1::2], strict=True))
        workers = tuple([(worker, *pair) for worker, pair in pairs if pair[1]]) or ((0, begin, end),)
        if detail.position <= loop_end:
            begin, end = previous_end, end if detail.position == loop_end else previous_end + end - begin
            workers = tuple([(worker, begin, end) for worker, _, _ in workers])
            detail = detail._replace(flops=detail.flops * runs, traffic=detail.traffic * runs)
        loop_end, previous_end = max(loop_end, loops.get(detail.position, -1)), end
        step = detail._replace(workers=workers, threads=min(team, detail.jobs))
        yield trace.Span(phase, name, begin, end, thread, tag, step)
