"""One thread runs the model. When it is free, it takes the oldest request and those that can join it."""

from __future__ import annotations

import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tallow.driver.interrupt import Interrupt
from tallow.errors import InputError, TallowError
from tallow.model.model import Model
from tallow.samples.batching import agree, unlike
from tallow.server.app import log
from tallow.server.metrics import Metrics
from tallow.support.forks import fork_safe_lock

Results = dict[str, Any]


@dataclasses.dataclass(eq=False)
class Job:
    feeds: dict[str, Any]
    outputs: Sequence[str] | None
    result: Any = None  # The outputs, or an exception.
    is_cancelled: bool = False
    queued_at: float = dataclasses.field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        shapes = {name: getattr(value, "shape", ()) for name, value in self.feeds.items()}
        rows = {shape[0] if shape else 0 for shape in shapes.values()}
        self.rows = rows.pop() if len(rows) == 1 else 0  # 0 for one that must run alone.
        layouts = self.rows and {(name, shape[1:], self.feeds[name].dtype) for name, shape in shapes.items()}
        self.kind = (layouts, self.outputs)  # Jobs of one kind can share a batch.


class Batcher:
    def __init__(
        self, model: Model, max_rows: int, metrics: Metrics, deliver: Callable[[list[Job]], None]
    ) -> None:
        """`deliver` gets finished jobs, on the model's thread."""
        for info in model.inputs if max_rows > 1 else ():
            if info.container or info.shape == () or (info.shape and isinstance(info.shape[0], int)):
                raise InputError(
                    f"requests can't be batched, as the input {info.name!r} has no open first axis",
                    remedy="leave out --max-batch, or export the model with a dynamic batch axis",
                )
        self._model, self._max_rows, self._metrics, self._deliver = model, max_rows, metrics, deliver
        self._is_static, self._is_tried = model.warm(weights=False), False
        self._queue: dict[Job, None] = {}
        self._changed = threading.Condition(fork_safe_lock(threading.Lock))
        self._running: list[Job] = []
        self._interrupt, self._is_closed = Interrupt(), False
        self._sizes = metrics.histogram(
            "batch_size", "Requests in one call", [2**power for power in range(9)]
        )
        metrics.gauge("requests_queued", "Requests that wait", lambda: len(self._queue))
        metrics.gauge("requests_running", "Requests in the model", lambda: len(self._running))
        self._thread = threading.Thread(target=self._work, name="tallow-batcher", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._changed:
            self._queue[job] = None
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        """A batch that has begun goes on while any of its jobs is wanted."""
        with self._changed:
            job.is_cancelled = True
            self._queue.pop(job, None)
            if all(each.is_cancelled for each in self._running):
                self._interrupt.cancel()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while batch := self._take():
            began = time.perf_counter()
            self._run(batch)
            seconds, self._running = time.perf_counter() - began, []
            for job in batch:
                self._metrics.queue_seconds.add(began - job.queued_at)
                self._metrics.compute_seconds.add(seconds)
            self._deliver(batch)
            del batch, job  # Their arrays, before the wait.

    def _take(self) -> list[Job]:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._is_closed)
            if self._is_closed:
                return []
            waiting = iter(self._queue)
            batch = [first := next(waiting)]
            room = self._max_rows - first.rows
            for job in waiting if first.rows and room > 0 else ():
                if job.rows <= room and job.kind == first.kind:
                    batch.append(job)
                    room -= job.rows
            for job in batch:
                del self._queue[job]
            self._running, self._interrupt = batch, Interrupt()
            return batch

    def _run(self, batch: list[Job]) -> None:
        """A batch that fails is halved, until the request at fault is alone."""
        try:
            if len(batch) == 1:
                results = [self._model.run(batch[0].feeds, batch[0].outputs, timeout=self._interrupt)]
            else:
                self._try_batching(batch[0])
                results = self._run_joined([job.feeds for job in batch], batch[0].outputs)
        except Exception as error:
            if len(batch) > 1:
                self._run(batch[: len(batch) // 2])
                self._run(batch[len(batch) // 2 :])
                return
            results = [error]  # type: ignore[list-item]
        self._sizes.add(len(batch))
        for job, result in zip(batch, results, strict=True):
            job.result = result

    def _run_joined(self, batch: list[dict[str, Any]], outputs: Sequence[str] | None) -> list[Results]:
        if self._max_rows == 1:
            raise TallowError("batching is off")
        joined = {name: np.concatenate([feeds[name] for feeds in batch]) for name in batch[0]}
        ends = np.cumsum([0, *(len(next(iter(feeds.values()))) for feeds in batch)]).tolist()
        results = self._model.run(joined, outputs, timeout=self._interrupt)
        for name, value in results.items():
            if not self._has_batch_axis(name, value, ends[-1]):
                raise self._give_up(f"the output {name!r} does not have a row for each row of the inputs")
        return [
            {name: value[start:end] for name, value in results.items()}
            for start, end in itertools.pairwise(ends)
        ]

    def _has_batch_axis(self, name: str, value: Any, rows: int) -> bool:
        if isinstance(value, list):  # A classifier gives a map for each row.
            return len(value) == rows and isinstance(value[0], dict)
        # Where data decides a shape, as in a list of detections, a first axis may only look like the batch.
        batch_names = {info.shape[0] for info in self._model.inputs if info.shape} - {None}
        declared = next(info.shape for info in self._model.outputs if info.name == name)
        is_declared = bool(declared and declared[0] in batch_names)
        return np.shape(value)[:1] == (rows,) and (self._is_static or is_declared)

    def _try_batching(self, job: Job) -> None:
        """Tries, once, whether a request's answer stays the same beside a larger one and a smaller one."""
        if self._is_tried:
            return
        alone = self._model.run(job.feeds, timeout=self._interrupt)
        for sign in (1, -1):
            other = {name: unlike(value, sign) for name, value in job.feeds.items()}
            try:
                together = self._run_joined([job.feeds, other], None)[0]
            except InputError:  # The model refuses the made-up values.
                together = self._run_joined([job.feeds, job.feeds], None)[0]
            for name, value in alone.items():
                pairs = (
                    zip(value, together[name], strict=False)
                    if isinstance(value, list)
                    else [(value, together[name])]
                )
                if not all(agree(*pair) for pair in pairs):
                    raise self._give_up(
                        f"the output {name!r} of one request depends on the others in its batch"
                    )
        self._is_tried = True

    def _give_up(self, reason: str) -> TallowError:
        log.warning("requests will not be batched: %s", reason)
        self._max_rows, self._is_tried = 1, True
        return TallowError(reason)
