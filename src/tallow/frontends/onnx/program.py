"""An ONNX model as a `Program`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from tallow.errors import InputError, ShapeError
from tallow.frontends.common.slots import Slot, is_text
from tallow.frontends.common.stages import PendingSteps, carried_constants
from tallow.frontends.common.steps import Body
from tallow.frontends.onnx.files import ModelSource
from tallow.frontends.onnx.metadata import Metadata
from tallow.frontends.onnx.proto import read_model
from tallow.frontends.onnx.resolve import Resolver
from tallow.ir.guards import NeedsSizes
from tallow.ir.program import Stage, StageBuilder, TensorInfo


class OnnxProgram:
    """It is its own `entry`: it builds the first stage, for whichever initializers a call overrides."""

    def __init__(self, body: Body, metadata: Metadata, source: ModelSource) -> None:
        self.metadata = metadata
        self.source = source  # It pickles with all the weights, and `open_program` takes it.
        self.inputs = [info for info in body.inputs if info.name not in body.constants]
        self.overridable = [info for info in body.inputs if info.name in body.constants]
        self.outputs = body.outputs
        self._steps = body.steps
        self._constants = carried_constants(body.constants)
        self._overridable_names = frozenset(info.name for info in self.overridable)
        self._without_overrides = self._start(self.inputs)

    @property
    def entry(self) -> StageBuilder:
        return self

    def _start(self, fed: list[TensorInfo]) -> PendingSteps:
        slots = {
            info.name: Slot(info.name, info.shape, info.dtype, is_tensor=not info.container) for info in fed
        }
        return PendingSteps(self._steps, self._constants | slots, self.outputs)

    def structure(self, values: Mapping[str, Any]) -> Hashable:
        return self._overridable_names.intersection(values), self._without_overrides.structure(values)

    def build(self, values: Mapping[str, Any]) -> Stage:
        fed = self.inputs + [info for info in self.overridable if info.name in values]
        for info in fed:
            _check_feed(info, values)
        return self._start(fed).build(values, checked=[info.name for info in fed])

    def guess(self) -> Stage | None:
        try:
            return self._without_overrides.build({}, guessed=True, checked=[i.name for i in self.inputs])
        except NeedsSizes:
            return None


def read_program(source: ModelSource) -> OnnxProgram:
    model = read_model(source)
    resolver = Resolver(model.functions)
    body = resolver.model(model)
    resolver.raise_refusals()
    return OnnxProgram(body, model.metadata, source)


def _check_feed(info: TensorInfo, values: Mapping[str, Any]) -> None:
    if info.name not in values:
        raise InputError(f"the input {info.name!r} is missing", remedy="give an array for it")
    array = values[info.name]
    if "sequence" in info.container or info.map_keys or (array is None and info.container):
        return
    if info.dtype is not None and array.dtype != info.dtype and not (is_text(array) and info.dtype == object):
        cause = f"the input {info.name!r} is {array.dtype}, but the model takes {info.dtype}"
        raise InputError(cause, remedy=f"convert it with .astype({info.dtype.name!r})")
    if info.shape is None:
        return
    pairs = zip(info.shape, array.shape, strict=False)
    if len(info.shape) != array.ndim or any(isinstance(want, int) and want != got for want, got in pairs):
        declared = ", ".join("?" if size is None else str(size) for size in info.shape)
        cause = f"the input {info.name!r} has the shape {list(array.shape)}, but the model takes [{declared}]"
        raise ShapeError(cause, remedy="give it that shape, or export the model with those axes dynamic")
