"""The threads and working memory that calls lease. A team grows when a call finds it too small."""

from __future__ import annotations

import ctypes
import threading

import numpy as np

from tallow.driver import pool, trace
from tallow.support import settings, system
from tallow.targets.cpu.executor import array_layout, walker
from tallow.targets.cpu.executor.records import JobRange, Shared, Sleeper, Team, new_record

_NOTHING = np.empty(0, pool.BYTE)


class ThreadTeam:
    """Python's side of a `Team` record. Only the call that holds it may change it."""

    def __init__(self, shared: int, most_threads: int) -> None:
        self.words = new_record(Team.SEATS + most_threads * JobRange.SIZE)
        system.keep_forever(self.words)
        self.address = ctypes.addressof(self.words)
        self.words[Team.SHARED], self.words[Team.MAX_THREADS] = shared, most_threads
        self.words[Team.THREADS] = 1
        self.words[Team.SLEEPER + Sleeper.LOCK] = system.new_native_lock()
        self.arena = _NOTHING
        self.scratch: list[np.ndarray] = []

    def make_room(self, threads: int, arena_size: int, scratch_size: int) -> None:
        words = self.words
        with trace.span("allocation", "workspace"):
            while words[Team.THREADS] < min(threads, words[Team.MAX_THREADS]):
                self._hire(words[Team.THREADS])
            if arena_size > words[Team.ARENA_SIZE]:
                words[Team.ARENA_SIZE], self.arena = 0, _NOTHING  # The pool may hand the same block back.
                self.arena = pool.aligned_bytes(arena_size)
                words[Team.ARENA], words[Team.ARENA_SIZE] = pool.address_of(self.arena), arena_size
            if scratch_size > words[Team.SCRATCH_SIZE]:
                # One block for all, so that it can lie in huge pages.
                stride = scratch_size + -scratch_size % system.PAGE
                words[Team.SCRATCH_SIZE], self.scratch = 0, []
                block = pool.aligned_bytes(stride * words[Team.THREADS])
                self.seat_scratch(list(block.reshape(-1, stride)), stride)

    def seat_scratch(self, blocks: list[np.ndarray], size: int) -> None:
        """Every seat needs some, as a late helper may steal from a call that asked for fewer threads."""
        self.words[Team.SCRATCH_SIZE], self.scratch = 0, blocks
        for worker, block in enumerate(blocks):
            self.words[Team.SEATS + worker * JobRange.SIZE + JobRange.SCRATCH] = pool.address_of(block)
        self.words[Team.SCRATCH_SIZE] = size

    def _hire(self, worker: int) -> None:
        self.words[Team.SCRATCH_SIZE] = 0
        self.words[Team.SEATS + worker * JobRange.SIZE + JobRange.SLEEPER + Sleeper.LOCK] = (
            system.new_native_lock()
        )
        life = walker.Help().function()
        thread = threading.Thread(target=life, args=(self.address, worker), name="tallow helper", daemon=True)
        # Counted first: after a Ctrl-C here, an empty seat is harmless, but two threads on one are not.
        self.words[Team.THREADS] = worker + 1
        try:
            thread.start()
        except RuntimeError:  # The system allows no more threads.
            self.words[Team.THREADS] = self.words[Team.MAX_THREADS] = worker

    def pooled_bytes(self) -> int:
        sizes = (self.arena.size, sum(block.size for block in self.scratch))
        return sum(size for size in sizes if size >= pool.MIN_POOLED)

    def drop_memory(self) -> None:
        self.words[Team.ARENA_SIZE] = self.words[Team.SCRATCH_SIZE] = 0
        self.arena, self.scratch = _NOTHING, []


class Teams:
    """The `Shared` record and its list of teams."""

    def __init__(self) -> None:
        self.words = new_record(Shared.SIZE)
        system.keep_forever(self)
        self.address = ctypes.addressof(self.words)
        calls, layout = system.native_calls(), array_layout.find_layout()
        self.words[: len(calls)] = calls
        self.words[Shared.ARRAY_TYPE : Shared.ARRAY_TYPE + len(layout)] = layout
        self.words[Shared.WALK], self.words[Shared.START] = walker.Walk().address(), walker.Start().address()
        self.reads_arrays = bool(layout.array_type)
        self.start, self.walk = walker.Start().function(), walker.Walk().function()
        self._replace = walker.Replace().function(keep_gil=True)
        walker.Help().address()  # So that no later size has anything to compile.
        self._lock = system.fork_safe_lock()
        self._crews: list[ThreadTeam] = []
        self._forget()
        system.after_fork(self._forget)

    def _forget(self) -> None:
        """A forked child has none of the helpers."""
        self._crews = []
        self.words[Shared.FIRST_TEAM] = self.words[Shared.LEADERS] = 0
        self.words[Shared.CORES] = system.cpu_count()

    def add(self) -> None:
        """Team n is only leased while n others are, so it never needs more than its share of the cores."""
        with self._lock:
            if any(not thread_team.words[Team.OWNER] for thread_team in self._crews):
                return
            share = max(1, self.words[Shared.CORES] // (len(self._crews) + 1))
            thread_team = ThreadTeam(self.address, share if self._crews else settings.MAX_THREADS)
            last = self._crews[-1].address + 8 * Team.NEXT_TEAM if self._crews else None
            self._crews.append(thread_team)
            self._replace(last or self.address + 8 * Shared.FIRST_TEAM, 0, thread_team.address)

    def held_by(self, handle: int) -> ThreadTeam:
        return next(thread_team for thread_team in self._crews if thread_team.words[Team.OWNER] == handle)

    def release(self, handle: int) -> None:
        """Frees the team that `handle` holds, if any."""
        for thread_team in self._crews:
            self._replace(thread_team.address, handle, 0)

    def idle_bytes(self) -> int:
        return sum(
            thread_team.pooled_bytes() for thread_team in self._crews if not thread_team.words[Team.OWNER]
        )

    def release_idle(self) -> None:
        token = object()
        try:
            for thread_team in self._crews:
                if self._replace(thread_team.address, 0, id(token)):
                    thread_team.drop_memory()
            self.release(id(token))
        except BaseException:  # Not `finally`, which Ctrl-C could cut short itself.
            self.release(id(token))
            raise
