"""`enable_profiling`: a trace of a session's calls, in the form that onnxruntime's tools read."""

from __future__ import annotations

import datetime
import json
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from tallow.support.atomic_files import replacing
from tallow.timing.report import explained

MAX_EVENTS = 1_000_000


class Profiler:
    def __init__(self, prefix: str) -> None:
        self.path = f"{prefix}_{datetime.datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self.start_ns = time.time_ns()
        self._destination = os.path.abspath(self.path)
        self._events: list[dict[str, Any]] = []

    def run(self, call: Callable[[], dict[str, Any]], provider: str) -> dict[str, Any]:
        if len(self._events) >= MAX_EVENTS:
            return call()
        at = (time.time_ns() - self.start_ns) / 1e9
        report = explained(call, (), None)
        self._add("Session", "model_run", at, report.wall)
        for step in report.steps:  # Each is summed over its runs, so they are laid end to end.
            op = step.origins[0].kind if step.origins else step.algorithm
            details = {"op_name": op, "provider": provider, "fused": [each.name for each in step.origins[1:]]}
            self._add("Node", f"{step.name}_kernel_time", at, step.seconds, **details)
            at += step.seconds
        assert report.outputs is not None
        return report.outputs

    def _add(self, category: str, name: str, at: float, seconds: float, **details: Any) -> None:
        where = {"pid": os.getpid(), "tid": threading.get_native_id()}
        when = {"ph": "X", "ts": round(at * 1e6), "dur": round(seconds * 1e6)}
        self._events.append({"cat": category, "name": name, **where, **when, "args": details})

    def write(self) -> str:
        with replacing(self._destination) as partial:
            partial.write_text(json.dumps(self._events) + "\n", encoding="utf-8")
        return self.path
