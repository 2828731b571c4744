"""The project's one timer."""

from __future__ import annotations

import math
import numbers
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tallow.driver import counters, registry, trace
from tallow.errors import InputError
from tallow.timing import waiting
from tallow.timing.samples import MIN_ROUNDS, ROUNDS, Comparison, Timing, in_rounds
from tallow.timing.wording import counted

Player = TypeVar("Player")

_MAX_CALLS = 120_000
_SECONDS = 0.5
# Times have settled once a stretch of calls is no longer this much quicker than the one before.
_SETTLED, _STRETCH_SECONDS = 0.97, 0.02
_NAP_SECONDS, _IDLE_SHARE = 0.005, 0.2

_ALREADY_EVALUATED = (
    "The function did no work: its result was already evaluated, so this is the time to fetch it. "
    "Build the expression inside the function."
)
_NEVER_EVALUATED = (
    "The function did no work: it recorded operations that were never evaluated, so this is the time to "
    "record them. Return the tensors, alone or in a tuple, list or dict; to time a view, call its .numpy()."
)


class Subject:
    """A function being timed. With `blocking`, it is known to return only when its work is done."""

    def __init__(self, function: Callable[[], Any], *, blocking: bool = False) -> None:
        if not callable(function):
            cause = f"an object of type {type(function).__name__} can't be called"
            raise InputError(cause, remedy="pass a function of no arguments, like lambda: model.run(feeds)")
        self._function, self._finish = function, None if blocking else waiting.finish
        self.first, self.warmed = 0.0, 0
        self.rounds: list[list[float]] = []
        self._compiled = self._planned = 0
        self._idleness = ""
        # Until the second call: whether the first ran kernels, and the lazy arrays that it returned.
        self._precedent: tuple[bool, list[Any]] | None = None

    def _call(self) -> tuple[float, Any]:
        function, finish, clock = self._function, self._finish, time.perf_counter_ns
        begin = clock()
        result = function()
        end = finish(result, clock) if finish else clock()
        return max(end - begin, 1) * 1e-9, result

    def _watched_call(self) -> tuple[float, set[str], list[Any]]:
        with trace.Recording() as recording:
            seconds, result = self._call()
        lazy = list(filter(waiting.is_lazy, waiting.unfinished_in(result)))
        return seconds, {span.phase for span in recording.spans()}, lazy

    def start(self) -> None:
        waiting.synchronize()  # Earlier work is not this function's.
        self.first, phases, lazy = self._watched_call()
        self._precedent = "kernels" in phases, lazy

    def _second_call(self, first_worked: bool, first_results: list[Any]) -> float:
        recorded = registry.recorded_ops()
        seconds, phases, lazy = self._watched_call()
        if phases & {"kernels", "host steps", "load"}:
            return seconds
        repeated = {id(each) for each in lazy} <= {id(each) for each in first_results}
        is_suspect = first_worked or bool(phases & {"dispatch", "readback"} or (lazy and repeated))
        if registry.recorded_ops() > recorded:
            self._idleness = _NEVER_EVALUATED
        elif "upload" not in phases and (is_suspect or any(map(waiting.is_tensor, lazy))):
            self._idleness = _ALREADY_EVALUATED
        return seconds

    def _stretch(self, seconds: float, fewest: int = 1, most: int = _MAX_CALLS) -> list[float]:
        samples, deadline = [], time.perf_counter() + seconds
        if self._precedent:
            precedent, self._precedent = self._precedent, None
            samples.append(self._second_call(*precedent))
        while len(samples) < fewest or (len(samples) < most and time.perf_counter() < deadline):
            samples.append(self._call()[0])
        return samples

    def warm_up(self, calls: int | None, most_seconds: float) -> None:
        if calls is not None:
            self.warmed = len(self._stretch(0, calls)) if calls else 0
            return
        previous, deadline = math.inf, time.perf_counter() + most_seconds
        while True:
            before = counters.stats()
            samples = self._stretch(_STRETCH_SECONDS)
            self.warmed += len(samples)
            median = statistics.median(samples)
            is_settled = median > _SETTLED * previous and counters.stats().plans == before.plans
            if is_settled or time.perf_counter() > deadline:
                return
            previous = median

    def take_turn(self, seconds: float, fewest: int = 1, most: int = _MAX_CALLS // ROUNDS) -> None:
        before = counters.stats()
        self.rounds.append(self._stretch(seconds, fewest, most))
        after = counters.stats()
        self._compiled += after.kernels_compiled - before.kernels_compiled
        self._planned += after.plans - before.plans

    def timing(self) -> Timing:
        faults = []
        if self._compiled:
            faults.append(
                f"{counted(self._compiled, 'kernel')} compiled during the timed calls, which that slowed. "
                "Warm up for longer, or look for what differs from call to call."
            )
        elif self._planned:
            faults.append(
                f"{counted(self._planned, 'graph')} had to be planned and compiled from cached kernels "
                "during the timed calls. Warm up for longer, and load models outside the function."
            )
        if self._idleness:
            faults.append(self._idleness)
        return Timing(self.first, self.rounds, self.warmed, faults)


def wait_for_idle_threads(most_seconds: float = 0.5) -> bool:
    """Runtimes' workers spin for a while after a call, and would slow whatever is timed next."""
    deadline = time.perf_counter() + most_seconds
    while (begin := time.perf_counter()) < deadline:
        spent = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - spent < _IDLE_SHARE * (time.perf_counter() - begin):
            return True
    return False


def turns(players: Sequence[Player], rounds: int) -> Iterator[tuple[int, Player]]:
    """Every other round is played backwards, so that a steady drift favours nobody."""
    for number in range(rounds):
        for player in reversed(players) if number % 2 else players:
            yield number, player


def _check(warmup: int | None, repeat: int | None, seconds: float) -> None:
    for name, count, least in (("warmup", warmup, 0), ("repeat", repeat, 1)):
        if count is not None and not (isinstance(count, numbers.Integral) and count >= least):
            raise InputError(f"{name} is {count!r}", remedy=f"give a whole number of at least {least}")
    if not (isinstance(seconds, numbers.Real) and 0 < seconds < math.inf):
        raise InputError(f"seconds is {seconds!r}", remedy="give a positive number")
    if warmup is not None and repeat is not None and seconds != _SECONDS:
        warnings.warn("seconds has no effect when warmup and repeat are both given", stacklevel=3)


def timeit(
    fn: Callable[[], Any], *, warmup: int | None = None, repeat: int | None = None, seconds: float = _SECONDS
) -> Timing:
    """Times `fn()` to the end of the work that it starts: lazy results are forced, and queues drained.

    After a first call it warms up until times settle, and then times calls for about `seconds`.
    `warmup` and `repeat` fix the two counts.
    """
    _check(warmup, repeat, seconds)
    subject = Subject(fn)
    subject.start()
    subject.warm_up(warmup, seconds)
    subject.take_turn(0 if repeat else seconds, repeat or MIN_ROUNDS, _MAX_CALLS)
    subject.rounds = in_rounds(subject.rounds[0])
    return subject.timing()


def compare(
    functions: Mapping[str, Callable[[], Any]],
    *,
    warmup: int | None = None,
    repeat: int | None = None,
    seconds: float = _SECONDS,
) -> Comparison:
    """Times several functions as `timeit` does, in turns, and says whether their differences are real."""
    _check(warmup, repeat, seconds)
    if not isinstance(functions, Mapping) or not functions:
        raise InputError("there is nothing to compare", remedy='pass a dict like {"old": f, "new": g}')
    subjects = {name: Subject(function) for name, function in functions.items()}
    for subject in subjects.values():
        subject.start()
        subject.warm_up(warmup, seconds)
    counts = list(map(len, in_rounds(range(repeat or ROUNDS))))
    can_idle = True
    for number, subject in turns(list(subjects.values()), len(counts)):
        can_idle = can_idle and wait_for_idle_threads()  # The program may have busy threads of its own.
        subject.take_turn(0 if repeat else seconds / ROUNDS, counts[number])
    return Comparison({name: subject.timing() for name, subject in subjects.items()})
