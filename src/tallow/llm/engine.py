"""The thread that owns the KV cache: it takes requests from any other, and runs their steps together."""

from __future__ import annotations

import atexit
import functools
import operator
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tallow.errors import CancelledError, InputError, TallowError
from tallow.llm.decoder import MAX_PROMPT_TOKENS, Decoder
from tallow.llm.kv_cache import PAGE_SLOTS
from tallow.llm.scheduler import Scheduler, Sequence
from tallow.llm.tokenizer import ContextLengthError
from tallow.support import system

if TYPE_CHECKING:
    from tallow.timing.report import Report

NextToken = Callable[[np.ndarray], int | None]


class QueueFullError(TallowError):
    """Too many requests are waiting."""


class Stats(NamedTuple):
    queued: int
    running: int
    used_tokens: int  # In whole pages, that running sequences hold.
    capacity: int
    steps: int
    compute_seconds: float


class Request(Sequence):
    """Times are by `time.perf_counter`, and None until they come."""

    def __init__(
        self, tokens: list[int], next_token: NextToken, max_tokens: int, done: Callable[[Request], Any] | None
    ) -> None:
        super().__init__(tokens)
        self.next_token, self.max_tokens, self.done = next_token, max_tokens, done
        self.generated_tokens = 0
        self.finish: str | None = None  # "stop", "length", "cancelled" or "error".
        self.error: Exception | None = None
        self.submitted_at = time.perf_counter()
        self.started_at: float | None = None
        self.first_token_at: float | None = None
        self.finished_at: float | None = None
        self.all_logits: np.ndarray | None = None  # If given, it gets a row for every token of the prompt.
        self.reports: list[Report] | None = None  # If given, it gets one for each step after the prompt.
        self._cancelled: deque[Request] = deque()  # Its engine's.
        self._finished = threading.Event()

    def cancel(self) -> None:
        """From any thread. Its slots are freed before the next step."""
        if self.finish is None:
            self._cancelled.append(self)

    def wait(self) -> None:
        """Raises if it failed or was cancelled. Ctrl-C cancels it."""
        try:
            while not self._finished.wait(0.1):  # Windows can't interrupt an endless wait.
                pass
        finally:
            self.cancel()
        if self.error:
            raise self.error
        if self.finish == "cancelled":
            raise CancelledError("the request was cancelled, or its model was closed")


class Engine:
    """Its thread lasts only while there is work."""

    def __init__(self, decoder: Decoder) -> None:
        self.max_queued = 256
        self.max_tokens, self.vocabulary_size = decoder.max_tokens, decoder.vocabulary_size
        self._decoder: Decoder | None = decoder
        self._scheduler = Scheduler[Request](decoder.pages, decoder.page_table, MAX_PROMPT_TOKENS)
        self._arrived: deque[Request] = deque()
        self._cancelled: deque[Request] = deque()
        self._lock = system.fork_safe_lock()
        self._thread: threading.Thread | None = None
        self._steps, self._compute_seconds = 0, 0.0

    def submit(
        self,
        prompt: Iterable[int],
        next_token: NextToken,
        max_tokens: int | None = None,
        done: Callable[[Request], Any] | None = None,
    ) -> Request:
        """Queues a request and returns at once. Both functions are called on the engine's thread.

        `next_token` is lent the logits, and gives the token to go on with, or None to stop. It is called at
        most `max_tokens` times. `done` is called once, when the request's slots have been freed.
        """
        return self.enqueue(self.request(prompt, next_token, max_tokens, done))

    def request(
        self,
        prompt: Iterable[int],
        next_token: NextToken,
        max_tokens: int | None = None,
        done: Callable[[Request], Any] | None = None,
    ) -> Request:
        """The first half of `submit`: a checked request, for `enqueue`."""
        tokens = self.checked(prompt, spare=1)
        room = self.max_tokens - len(tokens)
        if max_tokens is not None and (not isinstance(max_tokens, int | np.integer) or max_tokens < 0):
            raise InputError(f"max_tokens is {max_tokens!r}", remedy="give a whole number from 0 up")
        return Request(tokens, next_token, room if max_tokens is None else min(max_tokens, room), done)

    def checked(self, prompt: Iterable[int], spare: int = 0) -> list[int]:
        """Tokens that leave `spare` slots of the context."""
        try:
            tokens = list(map(operator.index, prompt))
        except TypeError:
            raise InputError("the tokens are not a list of whole numbers", remedy="give token ids") from None
        if not tokens:
            raise InputError("the prompt is empty", remedy="give at least one token")
        if len(tokens) + spare > self.max_tokens:
            raise ContextLengthError(
                f"the prompt has {len(tokens):,} tokens, and the context holds {self.max_tokens:,}"
                + " with the answer" * bool(spare),
                remedy="shorten it, or load the model with a larger context if it was made for one",
            )
        for token in (min(tokens), max(tokens)):
            self._check_token(token)
        return tokens

    def _check_token(self, token: int) -> None:
        if not 0 <= token < self.vocabulary_size:
            remedy = f"give ids from 0 to {self.vocabulary_size - 1}"
            raise InputError(f"the token id {token} is not in the model's vocabulary", remedy=remedy)

    def enqueue(self, request: Request) -> Request:
        with self._lock:
            if self._decoder is None:
                raise InputError("this model has been closed", remedy="load it again")
            if self._queued() >= self.max_queued + self._scheduler.free_rows:
                raise QueueFullError(f"{self._queued():,} requests are waiting", remedy="try again later")
            if self._thread and not self._thread.is_alive():
                self._forget_parent(self._decoder)
            if not self._thread:
                self._thread = threading.Thread(target=self._work, name="tallow engine", daemon=True)
                self._thread.start()
            self._arrived.append(request)
            request._cancelled, request.submitted_at = self._cancelled, time.perf_counter()
        return request

    def _forget_parent(self, decoder: Decoder) -> None:
        """The process forked in the middle of a step. The requests were its parent's."""
        self._scheduler = Scheduler[Request](decoder.pages, decoder.page_table, MAX_PROMPT_TOKENS)
        self._arrived, self._cancelled, self._thread = deque(), deque(), None

    def _queued(self) -> int:
        return len(self._arrived) + len(self._scheduler.waiting)

    def stats(self) -> Stats:
        pages, running = self._scheduler.pages, len(self._scheduler.running)
        used, capacity = (pages.count - pages.available) * PAGE_SLOTS, pages.count * PAGE_SLOTS
        return Stats(self._queued(), running, used, capacity, self._steps, self._compute_seconds)

    def close(self) -> None:
        """Cancels every request, and waits for the step in progress."""
        with self._lock:
            self._decoder, thread = None, self._thread
        if thread and thread is not threading.current_thread():
            thread.join()

    def _work(self) -> None:
        # Python must not free the weights under a step as it exits.
        at_exit = atexit.register(functools.partial(self.close))
        while decoder := self._take_requests():
            try:
                if step := self._scheduler.next_step():
                    self._run(decoder, step)
            except Exception as error:  # The device failed, or memory ran out. Nobody may be left waiting.
                for request in list(self._scheduler.running or self._scheduler.waiting):
                    self._finish(request, "error", error)
        atexit.unregister(at_exit)

    def _take_requests(self) -> Decoder | None:
        """None once there is nothing left to do."""
        scheduler = self._scheduler
        while True:
            with self._lock:
                decoder, arrived = self._decoder, list(self._arrived)
                scheduler.waiting += arrived
                self._arrived.clear()
                cancelled = [self._cancelled.popleft() for _ in range(len(self._cancelled))]
                if not (scheduler.waiting or scheduler.running):
                    self._thread = None
                    return None
            for request in cancelled if decoder else [*scheduler.running, *scheduler.waiting]:
                self._finish(request, "cancelled")
            for request in arrived:
                if not request.max_tokens:
                    self._finish(request, "length")
            if decoder:
                return decoder

    def _run(self, decoder: Decoder, step: list[tuple[Request, int]]) -> None:
        began, reports = time.perf_counter(), []
        tokens: list[int] = []
        positions: list[int] = []
        sequences: list[int] = []
        outputs: list[int] = []
        for request, count in step:
            start, end = request.computed, request.computed + count
            request.started_at = request.started_at or began
            if request.all_logits is not None:
                outputs += range(len(tokens), len(tokens) + count)
            elif count == request.pending:
                outputs.append(len(tokens) + count - 1)
            if request.reports is not None and request.generated_tokens:
                reports.append(request.reports)
            tokens += request.tokens[start:end]
            positions += range(start, end)
            sequences += [request.row] * count
        size = len(tokens)
        decoder.tokens[:size], decoder.positions[:size] = tokens, positions
        decoder.sequences[:size], decoder.outputs[: len(outputs)] = sequences, outputs
        if reports:
            logits = _explained(decoder, size, len(outputs), reports)
        else:
            logits = decoder.run(size, len(outputs))
        self._steps += 1
        self._compute_seconds += time.perf_counter() - began
        self._hand_out(step, logits)

    def _hand_out(self, step: list[tuple[Request, int]], logits: np.ndarray) -> None:
        end = 0
        for request, count in step:
            self._scheduler.advance(request, count)
            if request.all_logits is not None:
                rows = logits[end : (end := end + count)]
                request.all_logits[request.computed - count : request.computed] = rows
            elif not request.pending:
                end += 1
            if not request.pending:
                self._continue(request, logits[end - 1])

    def _continue(self, request: Request, logits: np.ndarray) -> None:
        request.first_token_at = request.first_token_at or time.perf_counter()
        request.generated_tokens += 1
        try:
            token = request.next_token(logits)
            if token is not None:
                self._check_token(token := operator.index(token))
        except Exception as error:
            self._finish(request, "error", error)
            return
        if token is None or request.generated_tokens == request.max_tokens:
            self._finish(request, "stop" if token is None else "length")
        else:
            request.tokens.append(token)

    def _finish(self, request: Request, finish: str, error: Exception | None = None) -> None:
        if request.finish:
            return
        self._scheduler.remove(request)
        request.finish, request.error, request.finished_at = finish, error, time.perf_counter()
        request.started_at = request.started_at or request.finished_at
        try:
            if request.done:
                request.done(request)
        except Exception:
            import logging

            logging.getLogger(__name__).exception("a request's done function failed")
        request._finished.set()


def _explained(decoder: Decoder, tokens: int, outputs: int, reports: list[list[Report]]) -> np.ndarray:
    from tallow.timing.report import explained

    report = explained(lambda: {"logits": decoder.run(tokens, outputs)}, (), None)
    assert report.outputs is not None
    logits: np.ndarray = report.outputs.pop("logits")
    report.title = "one step"
    for each in reports:
        each.append(report)
    return logits
