"""The records that Python and the generated executor share. Each is an array of 64-bit words.

Words that different threads write lie on different cache lines, 16 words apart.
"""

from __future__ import annotations

import ctypes
from typing import Any

from tallow.support.system import NativeCalls
from tallow.targets.cpu.kernel import FIRST_BASE

LINE = 16
# In a call's `bases`: its arena, then its arrays.
ARENA_BASE, FIRST_ARRAY_BASE = FIRST_BASE, FIRST_BASE + 1
# When a walk comes back to Python for Ctrl-C: between steps, and later within one, which idles the team.
SLICE_NANOSECONDS, PATIENCE_NANOSECONDS = 100_000_000, 1_000_000_000
FOREVER = 1 << 62


class Status:
    """Why a walk came back. After any but DONE and NO_TEAM the call still holds its team."""

    DONE, PAUSED, HOST_STEP, NEEDS_ROOM, NOT_DENSE, FAULT, CANCELLED, NO_TEAM, NEEDS_PYTHON = range(9)


class Shared:
    """One for the process. It starts with the fields of `NativeCalls`."""

    NEW_LOCK, FREE_LOCK, ACQUIRE, RELEASE, GIVE_WAY, CLOCK, CLOCK_ID, CLOCK_FREQUENCY = range(
        len(NativeCalls._fields)
    )
    CORES, FIRST_TEAM, WALK, START = range(8, 12)
    # The fields of `ArrayLayout`.
    ARRAY_TYPE, TYPE_OFFSET, ITEMS_OFFSET, DATA_OFFSET, FLAGS_OFFSET = range(LINE, LINE + 5)
    LEADERS = 2 * LINE  # How many walks are in progress.
    SIZE = 3 * LINE


class TableRecord:
    """A binding: this header, a `StepRecord` for each step, and then their arguments."""

    SHARED, STEPS, ARRAYS, THREADS, ARENA_SIZE, SCRATCH_SIZE, SIZE = range(7)


class StepRecord:
    FUNCTION, ARGUMENTS, JOBS, SIZE = range(4)  # No function: a host step. Arguments: a word of the table.


class Controls:
    """What few calls have: the addresses of a cancel flag and a trace buffer, and when to pause."""

    CANCEL, TRACE, SLICE, PATIENCE, SIZE = range(5)


class Team:
    """Threads and memory that one call at a time leases. Its seats follow; the leader has the first."""

    OWNER = 0  # The handle of the call's arrays, or 0.
    TABLE, NEXT_STEP = 1, 2
    JOBS_LEFT = 3  # Of a step that was paused half way; each seat has its own as LEFT.
    CANCEL, TRACE, SLICE, PATIENCE = range(4, 4 + Controls.SIZE)
    SHARED, NEXT_TEAM, THREADS, MAX_THREADS, ARENA, ARENA_SIZE, SCRATCH_SIZE = range(LINE, LINE + 7)
    FINISHED = 2 * LINE  # Jobs that helpers have finished, ever.
    SLEEPER = 2 * LINE + 1  # The leader, when it waits for them.
    SEATS = 3 * LINE


class Sleeper:
    ASLEEP, LOCK = range(2)


class JobRange:
    """A worker's share of the present step. The other words are only valid to one who has claimed a job."""

    RANGE = 0  # The next job in the low half, and the end in the high half.
    FUNCTION, ARGUMENTS, BASES, WIDTH, TRACE_ROW, SLEEPER = range(1, 7)
    SCRATCH, LEFT = 8, 9
    SIZE = LINE


class Ring:
    """The queue. The addresses of its entries follow."""

    SHARED, CAPACITY = range(2)
    POSTED, SLEEPER = LINE, LINE + 1
    SERVED = 2 * LINE
    ENTRIES = 3 * LINE


class QueueEntry:
    """A queued call. It starts with its `Controls`; with no table it is Python's to run."""

    TABLE, ARRAYS, BEGAN, WAITER, SIZE = range(Controls.SIZE, Controls.SIZE + 5)
    FINISHED = 1  # WAITER is 0, then perhaps a lock to release, and at last this.


def trace_row_size(threads: Any) -> Any:
    """A step's row in a trace buffer: its begin, its end and how often it ran, then each worker's times.

    Each further run moves the begin forward, so that the two lie as far apart as all the runs took.
    """
    return 3 + 2 * threads


def new_record(size: int) -> Any:
    """Zeroed words that start a cache line."""
    spare = (ctypes.c_int64 * (size + LINE))()
    return (ctypes.c_int64 * size).from_buffer(spare, -ctypes.addressof(spare) % (8 * LINE))
