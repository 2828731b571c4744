"""A call with its arrays: ready to start, or in a device's queue."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tallow.driver import trace
from tallow.driver.pending import Pending, on_failure
from tallow.errors import TallowError
from tallow.lazy.sites import Site, name_culprit, own_origin
from tallow.runtime.calls import Call

Sites = Mapping[int, Site]


class Queued(Pending[Any]):
    """A call whose outputs exist already. Until it is done, only later calls may read them."""

    wait = Pending.result


class Evaluation:
    __slots__ = ("_call", "_feeds", "_sites", "_writers", "started")

    def __init__(self, call: Call, feeds: list[Any], writers: Sequence[Queued], sites: Sites) -> None:
        self._call, self._feeds, self._writers, self._sites = call, feeds, writers, sites
        self.started: tuple[Sequence[Any], Queued | None] | None = None

    def run(self) -> Sequence[Any]:
        call = self._call
        if call.device.name != "cpu":  # A blocking run would bring the outputs back.
            arrays, queued = self._submit()
            queued.wait()
            return arrays
        for writer in self._writers:
            writer.wait()
        try:
            return self._traced(call.run) if trace.listeners else call.run(self._feeds)
        except TallowError as error:
            name_culprit(error, self._sites)
            raise

    def start(self, *, wait: bool) -> tuple[Sequence[Any], Queued | None]:
        """The outputs, and the queued call that writes them unless they were waited for."""
        if self.started is None:
            self.started = (self.run(), None) if wait else self._submit()
        return self.started

    def input_bytes(self) -> int:
        pairs = zip(self._call.variant.stage.graph.inputs, self._feeds, strict=True)
        return sum(array.nbytes for value, array in pairs if not value.is_weight)

    def is_unstarted_and_single(self) -> bool:
        return self.started is None and len(self._call.output_types()) == 1

    def _submit(self) -> tuple[list[Any], Queued]:
        call = self._call
        outputs = [call.device.empty(shape, dtype) for shape, dtype in call.output_types()]
        after = [writer._ticket for writer in self._writers]
        # Calls that read this one's outputs fail with its error, and could not tell whose line to name.
        token = on_failure.set(functools.partial(name_culprit, sites=self._sites))
        try:
            return outputs, Queued(self._traced(call.submit, outputs, after), list)
        finally:
            on_failure.reset(token)

    def _traced(self, method: Callable[..., Any], *arguments: Any) -> Any:
        if not trace.listeners:
            return method(self._feeds, *arguments)
        token = trace.tag.set(trace.Renaming(functools.partial(own_origin, self._sites)))
        try:
            return method(self._feeds, *arguments)
        finally:
            trace.tag.reset(token)
