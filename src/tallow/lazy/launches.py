"""One call of a plan: ready to start, or in a device's queue."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tallow.driver import trace
from tallow.driver.pending import on_failure
from tallow.ir.errors import TallowError
from tallow.lazy import first_pass
from tallow.lazy.plans import Route
from tallow.lazy.sites import Site, name_culprit, own_origin
from tallow.runtime.graph_runner import QueuedOutputs

Sites = Mapping[int, Site]


class Queued:
    __slots__ = ("pending", "sites")

    def __init__(self, pending: QueuedOutputs, sites: Sites) -> None:
        self.pending, self.sites = pending, sites

    def wait(self) -> None:
        try:
            self.pending.result()
        except TallowError as error:
            name_culprit(error, self.sites)
            raise


class Launch:
    __slots__ = ("_feeds", "_route", "_sites", "_writers", "started")

    def __init__(self, route: Route, feeds: list[Any], writers: Sequence[Queued], sites: Sites) -> None:
        self._route, self._feeds, self._writers, self._sites = route, feeds, writers, sites
        self.started: tuple[list[Any], Queued | None] | None = None

    def run(self) -> list[Any]:
        variant, match = self._route
        if not variant.is_on_host:  # A blocking run would bring the outputs back.
            arrays, queued = self._submit()
            queued.wait()
            return arrays
        for writer in self._writers:
            writer.wait()
        try:
            if variant.has_run and not trace.listeners:
                return variant.runner.run(*self._feeds, match=match)
            if not variant.has_run:
                variant.runner.warm()
                first_pass.prepare(match.outputs)
                variant.has_run = True
            outputs: list[Any] = self._call(variant.runner.run)
            return outputs
        except TallowError as error:
            name_culprit(error, self._sites)
            raise

    def start(self, *, wait: bool) -> tuple[list[Any], Queued | None]:
        """The outputs, and the queued call that writes them unless they were waited for."""
        if self.started is None:
            self.started = (self.run(), None) if wait else self._submit()
        return self.started

    def input_bytes(self) -> int:
        pairs = zip(self._route.variant.runner.graph.inputs, self._feeds, strict=True)
        return sum(array.nbytes for value, array in pairs if not value.frozen)

    def is_unstarted_and_single(self) -> bool:
        return self.started is None and len(self._route.match.outputs) == 1

    def _submit(self) -> tuple[list[Any], Queued]:
        variant = self._route.variant
        # Calls that read this one's outputs fail with its error, and could not tell whose line to name.
        naming = functools.partial(name_culprit, sites=self._sites) if variant.checks_data else None
        token = on_failure.set(naming)
        try:
            pending = self._call(variant.runner.submit, after=[writer.pending for writer in self._writers])
        finally:
            on_failure.reset(token)
        return pending.arrays, Queued(pending, self._sites)

    def _call(self, method: Callable[..., Any], **arguments: Any) -> Any:
        if not trace.listeners:
            return method(*self._feeds, match=self._route.match, **arguments)
        token = trace.tag.set(trace.Renaming(functools.partial(own_origin, self._sites)))
        try:
            return method(*self._feeds, match=self._route.match, **arguments)
        finally:
            trace.tag.reset(token)
