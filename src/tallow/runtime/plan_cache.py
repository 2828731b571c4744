"""Keeps a model's first graph and its plan on disk, so that the next process need not import or plan it.

An entry is found by a hash of the model's file, of tallow's source and of the options, and names the hashes
of the external files, so nothing stale can be met. It holds no weights, only where they lie in those files.
"""

from __future__ import annotations

import functools
import hashlib
import pickle
import sys
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tallow.driver import kernel_cache, snapshots, trace
from tallow.driver.device import Device, Executable, PlanOptions
from tallow.ir.program import Program, Stage, StageBuilder, TensorInfo
from tallow.runtime import plan_pickling
from tallow.support import fingerprints

MIN_NODES = 32  # A smaller graph is planned as quickly as it is read back.


class ModelFiles(Protocol):
    @property
    def data(self) -> memoryview: ...
    @property
    def label(self) -> str: ...
    @property
    def external(self) -> Mapping[str, memoryview]:
        """By location. They are all there once the model has been opened."""

    def external_file(self, location: str) -> memoryview: ...


class _Entry(NamedTuple):
    stage: Stage
    plan: Any
    inputs: Sequence[TensorInfo]
    overridable: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    metadata: Any


class SavedProgram:
    """Stands in for a program, which is only opened if a call needs a graph other than the saved one."""

    def __init__(self, saved: _Entry, open_program: Callable[[], Program]) -> None:
        self.inputs, self.overridable, self.outputs = saved.inputs, saved.overridable, saved.outputs
        self.metadata, self._stage = saved.metadata, saved.stage
        self._opened = functools.cache(open_program)

    @property
    def entry(self) -> StageBuilder:
        return self

    def guess(self) -> Stage:
        return self._stage

    def structure(self, values: Mapping[str, Any]) -> Hashable:
        return self._opened().entry.structure(values)

    def build(self, values: Mapping[str, Any]) -> Stage:
        return self._opened().entry.build(values)


class PlanSlot:
    """A model's place in the cache."""

    def __init__(self, files: ModelFiles, device: Device, options: PlanOptions) -> None:
        self._files, self._description = files, f"the plan of {files.label}"
        self._key: str | None = None
        self.plan: Any = None  # What `Device.restore` takes, once `read` has found it.
        self._identify = functools.partial(device.plan_identity, options)
        self._identity = identity = self._identify()
        if identity is not None and (code := fingerprints.package_digest()):
            parts = (snapshots.digest_of(files.data), code, identity, options, sys.version, np.__version__)
            self._key = hashlib.sha256(repr(parts).encode()).hexdigest()[:40]

    def read(self, open_program: Callable[[], Program]) -> Program | None:
        if self._key is None:
            return None
        began = time.perf_counter()
        try:
            with trace.span("cache load", "plan"):
                digests, content = pickle.loads(kernel_cache.read(self._key, kernel_cache.PLAN))
                external = [self._files.external_file(location) for location in digests]
                if list(map(snapshots.digest_of, external)) != list(digests.values()):
                    return None
                saved = plan_pickling.loads(content, [self._files.data, *external])
        except kernel_cache.Miss:
            return None
        except Exception as error:
            kernel_cache.log("did not load", self._description, time.perf_counter() - began, repr(error))
            return None
        kernel_cache.log("loaded", self._description, time.perf_counter() - began, "saved by an earlier load")
        self.plan = saved.plan
        return SavedProgram(saved, open_program)

    def write(self, program: Program, stage: Stage, executable: Executable) -> None:
        if self._key is None or stage.host or stage.following or len(stage.graph.nodes) < MIN_NODES:
            return
        began = time.perf_counter()
        if not fingerprints.is_package_unchanged() or self._identify() != self._identity:
            return  # What made this plan is no longer what the key stands for.
        declared = program.inputs, program.overridable, program.outputs, getattr(program, "metadata", None)
        try:
            entry = _Entry(stage, executable.saved_form(), *declared)
            external = self._files.external
            digests = {location: snapshots.digest_of(data) for location, data in external.items()}
            pickled = plan_pickling.dumps(entry, [self._files.data, *external.values()])
            content = pickle.dumps((digests, pickled))
        except Exception as error:
            kernel_cache.log("did not store", self._description, time.perf_counter() - began, repr(error))
        else:
            kernel_cache.write(self._key, self._description, content, kernel_cache.PLAN)
