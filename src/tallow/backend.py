"""The `onnx.backend` interface: `tallow.backend.prepare(model).run(inputs)`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

import tallow

__all__ = ["Backend", "PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_LOAD_OPTIONS = ("threads", "winograd", "precision")


def _plain(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


class PreparedModel(base.BackendRep):
    def __init__(self, model: tallow.Model) -> None:
        self.model = model
        self._names = [info.name for info in model.outputs]
        self._outputs = base.namedtupledict("Outputs", self._names)

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """`inputs` is a dict, a list in the model's order, or one array. Outputs go by position or name."""
        if not isinstance(inputs, Mapping):
            given, names = inputs if isinstance(inputs, list | tuple) else [inputs], self.model.inputs
            if len(given) > len(names):
                cause = f"{len(given)} inputs were given to a model that takes {len(names)}"
                raise tallow.InputError(cause, remedy="to replace an initializer, pass a dict")
            inputs = {info.name: value for info, value in zip(names, given, strict=False)}
        feeds = {name: _plain(value) for name, value in inputs.items()}
        results = self.model.run(feeds, timeout=options.get("timeout"))
        return self._outputs(*(results[name] for name in self._names))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.upper() in ("CPU", "CPU:0")

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **options: Any) -> bool:
        """Whether the model uses nothing that tallow refuses."""
        try:
            cls.prepare(model, device).model.close()
        except tallow.TallowError:
            return False
        return True

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **options: Any) -> PreparedModel:
        """`threads`, `winograd` and `precision` go to `tallow.load`; ONNX's test runner passes others."""
        if not cls.supports_device(device):
            raise tallow.DeviceError(f"this backend has no device {device!r}", remedy="use 'CPU'")
        chosen = {name: options[name] for name in _LOAD_OPTIONS if name in options}
        return PreparedModel(tallow.load(model, "cpu", **chosen))

    @classmethod
    def run_model(cls, model: Any, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **options).run(inputs, **options)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Runs one node, at the newest opset unless `opset_version` says another."""
        from tallow.frontends.onnx.registry import NEWEST_OPSET

        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                cause = f"{len(inputs)} inputs were given to a node that takes {len(names)}"
                raise tallow.InputError(cause, remedy="give one array for each input that it names")
            inputs = dict(zip(names, inputs, strict=True))
        untyped = onnx.helper.make_empty_tensor_value_info
        declared = [
            onnx.helper.make_tensor_sequence_value_info(name, 0, None)
            if isinstance(held, list)
            else untyped(name)
            for name, held in inputs.items()
        ]
        graph = onnx.helper.make_graph(
            [node], "node", declared, [untyped(name) for name in node.output if name]
        )
        newest = 1 if node.domain else min(onnx.defs.onnx_opset_version(), NEWEST_OPSET)
        opset = onnx.helper.make_opsetid(node.domain, options.get("opset_version", newest))
        return cls.run_model(onnx.helper.make_model(graph, opset_imports=[opset]), inputs, device, **options)


is_compatible, prepare, supports_device = Backend.is_compatible, Backend.prepare, Backend.supports_device
run_model, run_node = Backend.run_model, Backend.run_node
