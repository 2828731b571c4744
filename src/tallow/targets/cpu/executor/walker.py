"""The generated code that runs a binding's steps on a team of threads.

The calling thread leads. For a step of several jobs it gives each seat a contiguous range, so a
thread meets the same region in one step after another. Owners claim jobs from the front and thieves
from the back. The leader waits for jobs and never for threads, so a helper that is asleep or has lost
its core holds nothing up unless it has claimed a job.

Only the leader visits every seat. A helper gives up after a few empty ones, so a step's traffic between
cores is linear in its threads and jobs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tallow.targets.cpu.codegen.builder import I32, I64, Operand, Val
from tallow.targets.cpu.executor.array_layout import DENSE_FLAGS
from tallow.targets.cpu.executor.records import (
    ARENA_BASE,
    FIRST_ARRAY_BASE,
    PATIENCE_NANOSECONDS,
    SLICE_NANOSECONDS,
    Controls,
    JobRange,
    Shared,
    Status,
    StepRecord,
    TableRecord,
    Team,
    trace_row_size,
)
from tallow.targets.cpu.executor.routine import Native, Routine, record
from tallow.targets.cpu.kernel import FAULT, JUMP, NO_BASE, NO_JOB

_LOW_HALF = (1 << 32) - 1
# Nanoseconds of spinning before sleep. The leader never gives way: beside a busy process, that would
# cost it a whole time slice at every step.
IDLE_BUSY, IDLE_POLITE, _LEADER_BUSY = 50_000, 950_000, 500_000
EMPTY_VISITS = 3  # A helper's, beyond one for each job that it has run.
# A prime above any width, so that steps of it reach every seat. Slow cores tend to have neighbouring
# seats, and its remainders take a thief far from its own at the usual widths.
_VISIT_STEP = 2957
_FANOUT = 4  # Waking takes a system call, so the threads wake each other as a tree.


def _seat(team: Val, worker: Operand) -> Val:
    return team + Team.SEATS + worker * JobRange.SIZE


def _has_jobs(jobs: Val) -> Val:
    return (jobs & _LOW_HALF) < (jobs >> 32)


def _job_count(jobs: Val) -> Val:
    return (jobs >> 32) - (jobs & _LOW_HALF)


def _withdraw(k: Native, team: Val, width: Val) -> None:
    """Takes back the jobs that nobody has claimed, to be handed out again when the walk goes on."""
    with k.loop(0, width, nonempty=True) as each:
        seat = _seat(team, each.index)
        seat[JobRange.LEFT] = left = k.swap(seat + JobRange.RANGE, 0)
        team[Team.JOBS_LEFT] = team[Team.JOBS_LEFT] + _job_count(left)


def _wake_children(k: Native, team: Val, worker: Operand, width: Val) -> None:
    first = k.lift(worker) * _FANOUT + 1
    with k.loop(first, k.min(first + _FANOUT, width)) as child:
        k.wake(_seat(team, child.index) + JobRange.SLEEPER)


def _work(k: Native, team: Val, worker: Val, must_pause: Callable[[], Val] | None = None) -> Val:
    """Runs the jobs of the worker's own seat, then what is left on the others.

    The leader is the one who asks whether it `must_pause`, and who may use the result: how many it ran.
    """
    own = _seat(team, worker)
    width, tired = k.max(k.read(own + JobRange.WIDTH), worker + 1), k.new_label()
    _wake_children(k, team, worker, width)
    with k.loop(0, width, 1, [k.lift(0)]) as visit:
        if not must_pause:
            k.exit_if(visit.index > visit.carried[0] + EMPTY_VISITS, tired)
        seat = _seat(team, (worker + visit.index * _VISIT_STEP) % width)
        is_own, drained = visit.index.equals(0), k.new_label()
        # The step can't end before this thread counts these jobs as finished, so they are all of one step.
        with k.forever([k.lift(0), k.lift(NO_JOB)]) as claims:
            ran, previous = claims.carried
            jobs = k.read(seat + JobRange.RANGE)
            k.exit_if(~_has_jobs(jobs), drained)
            rest = k.select(is_own, jobs + 1, jobs - (1 << 32))
            with k.when(k.replace(seat + JobRange.RANGE, jobs, rest), claims.carried) as claimed:
                with k.when(_has_jobs(rest)):  # The owner's parent in the tree may never have come.
                    k.wake(seat + JobRange.SLEEPER)
                job = k.select(is_own, jobs & _LOW_HALF, rest >> 32)
                _run_job(k, seat, own, worker, job, previous)
                if must_pause:
                    with k.when(must_pause()):
                        _withdraw(k, team, width)
                claimed.carried = [ran + 1, job]
            claims.carried = claimed.carried
        k.line("unreachable")
        k.place(drained)
        if not must_pause:
            with k.when(ran > 0):
                k.add(team + Team.FINISHED, ran)
                k.wake(team + Team.SLEEPER)
        visit.carried = [visit.carried[0] + ran]
    if not must_pause:
        k.end_at(tired)
    return visit.carried[0]


def _run_job(k: Native, seat: Val, own: Val, worker: Val, job: Val, previous: Val) -> None:
    row = seat[JobRange.TRACE_ROW]
    # A helper that is late from a wider step has no place in the row.
    traced, times = row.differs(0) & (worker < seat[JobRange.WIDTH]), record(row) + trace_row_size(worker)
    with k.when(traced):
        with k.when(times[0].equals(0)):
            times[0] = k.now()
    function, arguments, bases = seat[JobRange.FUNCTION], seat[JobRange.ARGUMENTS], seat[JobRange.BASES]
    k.invoke(function, arguments, bases, job, own[JobRange.SCRATCH], previous)
    with k.when(traced):
        times[1] = k.now()


def _run_step(
    k: Native, team: Val, table: Val, step: Val, threads: Val, row: Val, must_pause: Callable[[], Val]
) -> None:
    function, bases, own = step[StepRecord.FUNCTION], team[Team.ARENA], _seat(team, 0)
    arguments = (table + step[StepRecord.ARGUMENTS]).to(I64)
    resumes = team[Team.JOBS_LEFT] > 0
    jobs = k.select(resumes, team[Team.JOBS_LEFT], step[StepRecord.JOBS])
    team[Team.JOBS_LEFT] = 0
    # Calls that run side by side divide the cores between them, step by step.
    leaders = k.read(k.shared + Shared.LEADERS)
    fair_share = k.select(leaders > 1, k.shared[Shared.CORES] // leaders, threads)
    width = k.select(resumes, own[JobRange.WIDTH], k.min(k.min(threads, fair_share), jobs))

    def alone() -> None:
        end, done = step[StepRecord.JOBS], k.new_label()
        with k.loop(end - jobs, end, 1, [k.lift(NO_JOB)], nonempty=True) as job:
            k.invoke(function, arguments, bases, job.index, own[JobRange.SCRATCH], *job.carried)
            job.carried = [job.index]
            left = end - job.index - 1
            k.exit_if(left.equals(0), done)
            paused = must_pause()
            with k.when(paused):
                team[Team.JOBS_LEFT], own[JobRange.WIDTH] = left, 1
            k.exit_if(paused, done)
        k.end_at(done)

    def together() -> None:
        before = k.read(team + Team.FINISHED)
        with k.loop(0, width, nonempty=True) as each:
            worker = width - 1 - each.index  # Children have their jobs before a parent wakes them.
            seat = _seat(team, worker)
            seat[JobRange.FUNCTION], seat[JobRange.ARGUMENTS], seat[JobRange.BASES] = (
                function,
                arguments,
                bases,
            )
            seat[JobRange.WIDTH], seat[JobRange.TRACE_ROW] = width, row
            start, end = jobs * worker // width, jobs * (worker + 1) // width
            k.publish(seat + JobRange.RANGE, k.select(resumes, seat[JobRange.LEFT], start | (end << 32)))
        k.fence()
        ran = _work(k, team, k.lift(0), must_pause)
        target, finished = before + jobs - ran - team[Team.JOBS_LEFT], k.new_label()

        def ready() -> Val:
            return k.read(team + Team.FINISHED).equals(target)

        with k.forever():
            k.spin(ready, finished, _LEADER_BUSY)
            k.sleep(team + Team.SLEEPER, ready)
        k.end_at(finished)

    with k.when(row.differs(0) & ~resumes):
        times = record(row)
        times[0], times[2] = k.now() - (times[1] - times[0]), times[2] + 1
    k.either(width > 1, together, alone)
    with k.when(row.differs(0)):
        record(row)[1] = k.now()


class Help(Routine):
    """A helper's whole life."""

    arity = 2

    def body(self, k: Native, *parameters: Any) -> Operand:
        team, worker = record(parameters[0]), parameters[1]
        k.shared, own = record(team[Team.SHARED]), _seat(team, worker)
        k.flush_denormals()

        def ready() -> Val:
            return _has_jobs(k.read(own + JobRange.RANGE))

        with k.forever():
            called = k.new_label()
            k.spin(ready, called, IDLE_BUSY, IDLE_POLITE)
            k.sleep(own + JobRange.SLEEPER, ready)
            k.end_at(called)
            _work(k, team, worker)
        return 0


class Walk(Routine):
    """Goes on with the call that holds a team, from its next step. Returns a Status."""

    arity = 1

    def body(self, k: Native, *parameters: Any) -> Operand:
        team = record(parameters[0])
        k.shared, table = record(team[Team.SHARED]), record(team[Team.TABLE])
        threads = k.min(table[TableRecord.THREADS], team[Team.MAX_THREADS])
        cramped = (
            (table[TableRecord.ARENA_SIZE] > team[Team.ARENA_SIZE])
            | (table[TableRecord.SCRATCH_SIZE] > team[Team.SCRATCH_SIZE])
            | (threads > team[Team.THREADS])
        )
        k.leave_if(cramped, Status.NEEDS_ROOM)
        bases = record(team[Team.ARENA])  # Every arena starts with room for them.
        self._fill_bases(k, bases, team[Team.OWNER], table[TableRecord.ARRAYS])

        k.add(k.shared + Shared.LEADERS, 1)
        restore = k.flush_denormals()

        def stop_if(condition: Val, status: int) -> None:
            with k.when(condition):
                restore()
                k.add(k.shared + Shared.LEADERS, -1)
                k.leave(status)

        def is_cancelled() -> Val:
            with k.when(team[Team.CANCEL].differs(0), [k.lift(0)]) as flag:
                flag.carried = [k.read(record(team[Team.CANCEL]))]
            return flag.carried[0].differs(0)

        def must_pause() -> Val:
            return is_cancelled() | (k.now() - began >= team[Team.PATIENCE])

        began, done = k.now(), k.new_label()
        with k.forever([team[Team.NEXT_STEP], k.lift(0)]) as walk:
            index, has_run = walk.carried
            k.exit_if(index >= table[TableRecord.STEPS], done)
            step = table + TableRecord.SIZE + index * StepRecord.SIZE
            with k.when(step[StepRecord.JOBS] > 0, [index + 1, has_run]) as ran:
                team[Team.NEXT_STEP] = index
                stop_if(is_cancelled(), Status.CANCELLED)
                stop_if(step[StepRecord.FUNCTION].equals(0), Status.HOST_STEP)
                with k.when(has_run.differs(0)):
                    stop_if(k.now() - began >= team[Team.SLICE], Status.PAUSED)
                offset = index * trace_row_size(table[TableRecord.THREADS]) * 8
                row = k.select(team[Team.TRACE].equals(0), 0, team[Team.TRACE] + offset)
                _run_step(k, team, table, step, threads, row, must_pause)
                stop_if(bases[FAULT].differs(0), Status.FAULT)
                stop_if(team[Team.JOBS_LEFT] > 0, Status.PAUSED)
                ran.carried = [index + 1 + bases[JUMP], k.lift(1)]
                with k.when(bases[JUMP].differs(0)):  # Helpers read this line, so it is left clean.
                    bases[JUMP] = 0
            walk.carried = ran.carried
        k.end_at(done)
        restore()
        k.add(k.shared + Shared.LEADERS, -1)
        return Status.DONE

    def _fill_bases(self, k: Native, bases: Val, arrays: Val, count: Val) -> None:
        shared = k.shared
        bases[FAULT], bases[JUMP], bases[NO_BASE], bases[ARENA_BASE] = 0, 0, 0, bases.to(I64)
        with k.loop(0, count) as each:
            item = record(arrays + shared[Shared.ITEMS_OFFSET])[each.index]
            with k.when(shared[Shared.ARRAY_TYPE].differs(0), [item]) as unwrapped:
                type_ = record(item + shared[Shared.TYPE_OFFSET])[0]
                k.leave_if(type_.differs(shared[Shared.ARRAY_TYPE]), Status.NOT_DENSE)
                flags = record(item + shared[Shared.FLAGS_OFFSET]).pointing_to(I32)[0]
                k.leave_if((flags & DENSE_FLAGS).differs(DENSE_FLAGS), Status.NOT_DENSE)
                unwrapped.carried = [record(item + shared[Shared.DATA_OFFSET])[0]]
            bases[each.index + FIRST_ARRAY_BASE] = unwrapped.carried[0]


class Start(Routine):
    """A whole call: (table, handle to arrays, Controls or 0) leases the first free team and walks.

    The handle marks the team as this call's, so Python finds it even if Ctrl-C loses the status.
    """

    arity = 3

    def body(self, k: Native, *parameters: Any) -> Operand:
        table, arrays, controls = parameters
        k.shared, leased = record(record(table)[TableRecord.SHARED]), k.new_label()
        with k.forever([k.read(k.shared + Shared.FIRST_TEAM)]) as search:
            k.leave_if(search.carried[0].equals(0), Status.NO_TEAM)
            team = record(search.carried[0])
            k.exit_if(k.replace(team + Team.OWNER, 0, arrays), leased)
            search.carried = [k.read(team + Team.NEXT_TEAM)]
        k.line("unreachable")
        k.place(leased)
        team[Team.TABLE], team[Team.NEXT_STEP], team[Team.JOBS_LEFT] = table, 0, 0
        team[Team.CANCEL], team[Team.TRACE] = 0, 0
        team[Team.SLICE], team[Team.PATIENCE] = SLICE_NANOSECONDS, PATIENCE_NANOSECONDS
        with k.when(controls.differs(0)):
            for word in range(Controls.SIZE):
                team[Team.CANCEL + word] = record(controls)[word]
        status = k.invoke(k.shared[Shared.WALK], team)
        with k.when(status.equals(Status.DONE)):
            k.swap(team + Team.OWNER, 0)
        return status


class Replace(Routine):
    """Compare-and-swap for Python: (address, old, new) gives 1 if it swapped."""

    arity = 3

    def body(self, k: Native, *parameters: Any) -> Operand:
        word, old, new = parameters
        return k.replace(record(word), old, new).to(I64)
