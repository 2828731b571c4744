"""An ATen model as a `Program`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from tallow.errors import ModelError, Origin
from tallow.frontends.common.slots import Constant, Slot, StageValue
from tallow.frontends.common.stages import PendingSteps
from tallow.frontends.common.steps import alias
from tallow.frontends.onnx.metadata import Metadata
from tallow.frontends.pytorch.aten import AtenModel, Node, walk
from tallow.frontends.pytorch.registry import REWRITE
from tallow.frontends.pytorch.steps import importer_for, steps_of
from tallow.ir.guards import NeedsSizes
from tallow.ir.program import Stage, StageBuilder, TensorInfo
from tallow.ops.builder import constant


def lacking(model: AtenModel) -> list[Node]:
    """The nodes that only PyTorch can run."""
    return [node for node in walk(model.nodes) if importer_for(node, model.metas) is None]


class AtenProgram:
    overridable: Sequence[TensorInfo] = ()

    def __init__(self, model: AtenModel, metadata: Metadata | None = None) -> None:
        self.metadata = metadata
        if not model.has_torch and (nodes := lacking(model)):
            ops = ", ".join(list(dict.fromkeys(node.op[:100] for node in nodes))[:10])
            raise ModelError(f"tallow can't run {ops}", remedy=REWRITE, origin=nodes[0].origin)
        self.inputs, self.outputs = list(model.inputs.values()), [info for _, info in model.outputs]
        steps = steps_of(
            model.nodes, [name for name, _ in model.outputs], model.metas, has_torch=model.has_torch
        )
        steps[:0] = [
            alias(info.name, name, Origin(info.name, "input")) for name, info in model.inputs.items()
        ]
        steps += [alias(name, info.name, Origin(info.name, "output")) for name, info in model.outputs]
        known: dict[str, StageValue] = {
            **{name: Constant(constant(array, name=name)) for name, array in model.weights.items()},
            **{info.name: Slot(info.name, info.shape, info.dtype, is_tensor=True) for info in self.inputs},
        }
        self._start = PendingSteps(steps, known, self.outputs)
        self._names = [info.name for info in self.inputs]

    @property
    def entry(self) -> StageBuilder:
        return self

    def structure(self, values: Mapping[str, Any]) -> Hashable:
        return ()

    def build(self, values: Mapping[str, Any]) -> Stage:
        return self._start.build(values, checked=self._names)

    def guess(self) -> Stage | None:
        try:
            return self._start.build({}, guessed=True, checked=self._names)
        except NeedsSizes:
            return None
