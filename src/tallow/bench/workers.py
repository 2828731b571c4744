"""A runtime in a process of its own, where it can neither crash the others nor share their thread pools."""

from __future__ import annotations

import gc
import importlib
import importlib.metadata
import importlib.util
import multiprocessing
import os
import signal
import sys
import warnings
from typing import Any

import numpy as np

from tallow.bench.peers import BenchmarkTask, Runtime
from tallow.runtime.maps import as_table
from tallow.timing.samples import Timing
from tallow.timing.timer import Subject, wait_for_idle_threads

_MAX_REASON = 300


class Failure(Exception):
    """Why a runtime has no time, in a line."""


class _Server:
    """The child's side. Each method is a request."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def load(self, task: BenchmarkTask) -> tuple[str, list[np.ndarray]]:
        """The runtime's version, and its outputs."""
        if importlib.util.find_spec(self._runtime.module) is None:
            raise Failure("not installed")
        module = importlib.import_module(self._runtime.module)
        version = getattr(module, "__version__", None) or importlib.metadata.version(self._runtime.name)
        run = self._runtime.prepare(task)
        self._subject = Subject(run, blocking=True)
        self._subject.start()
        return str(version), [array for output in run() for array in as_table(output) or [np.array(output)]]

    def warm_up(self, seconds: float) -> None:
        self._subject.warm_up(None, seconds)

    def take_turn(self, seconds: float) -> None:
        self._subject.take_turn(seconds)

    def unload(self) -> Timing:
        timing = self._subject.timing()
        del self._subject
        gc.collect()
        return timing


def _serve(runtime: Runtime, pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends us.
    # Nothing may phone home. OpenVINO does without its telemetry if that can't be imported.
    os.environ.update(runtime.environment or {}, ORT_DISABLE_TELEMETRY="1")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    warnings.simplefilter("ignore")
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    server = _Server(runtime)
    while True:
        try:
            method, arguments = pipe.recv()
        except EOFError:
            return
        try:
            reply = getattr(server, method)(*arguments)
        except Exception as error:
            reason = " ".join(str(error).split()) or type(error).__name__
            reply = Failure(
                reason[:_MAX_REASON] if isinstance(error, Failure) else f"failed: {reason[:_MAX_REASON]}"
            )
        pipe.send((reply, wait_for_idle_threads()))


class RuntimeProcess:
    """A reply only comes once the runtime's threads have stopped spinning."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.keeps_spinning = False
        self._process: Any = None

    def send(self, method: str, *arguments: Any) -> None:
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(self.runtime, theirs), daemon=True)
            process.start()
            self._process = process
            theirs.close()
        try:
            self._pipe.send((method, arguments))
        except OSError:
            return  # It has died, which `receive` reports.

    def receive(self) -> Any:
        try:
            reply, is_idle = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(1)
            status = self._process.exitcode
            self.close()
            raise Failure(f"crashed with exit status {status}") from None
        self.keeps_spinning = not is_idle
        if isinstance(reply, Failure):
            raise reply
        return reply

    def ask(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            process.join()
            self._pipe.close()
