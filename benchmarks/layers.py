"""Writes image networks as ONNX graphs with seeded weights, in the ops that PyTorch's exporter uses."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Maps(NamedTuple):
    name: str
    channels: int


def float_tensor(name: str, shape: list[int | str | None]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


def model_of(graph: onnx.GraphProto) -> onnx.ModelProto:
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


class Layers:
    """A network from the RGB input "x", whose batch, height and width are left open."""

    def __init__(self) -> None:
        self.input = Maps("x", 3)
        self._random = np.random.default_rng(1)
        self._graph = helper.make_graph([], "benchmark", [float_tensor("x", ["n", 3, "h", "w"])], [])

    def finish(self, y: Maps, rank: int) -> onnx.ModelProto:
        self._graph.output.append(float_tensor(y.name, [None] * rank))
        return model_of(self._graph)

    def node(self, kind: str, x: Maps, *others: Any, channels: int = 0, **attributes: Any) -> Maps:
        """The `others` are maps, float constants, or None for an input that is left out."""
        name = f"{kind.lower()}_{len(self._graph.node)}"
        inputs = [x.name]
        for position, other in enumerate(others, 1):
            if other is None or isinstance(other, Maps):
                inputs.append(other.name if other else "")
            else:
                inputs.append(f"{name}.{position}")
                self._graph.initializer.append(numpy_helper.from_array(np.asarray(other, "f4"), inputs[-1]))
        self._graph.node.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return Maps(name, channels or x.channels)

    def _weights(self, shape: tuple[int, ...], gain: float) -> np.ndarray:
        """Scaled so that values neither overflow nor sink into denormals, which would change the speed."""
        return self._random.standard_normal(shape, np.float32) * (gain / math.prod(shape[1:])) ** 0.5

    def _near(self, centre: float, count: int) -> np.ndarray:
        return self._random.uniform(centre - 0.1, centre + 0.1, count)

    def conv(
        self,
        x: Maps,
        channels: int,
        window: int = 3,
        stride: int = 1,
        *,
        groups: int = 1,
        bias: bool = True,
        gain: float = 2.0,
    ) -> Maps:
        operands = [self._weights((channels, x.channels // groups, window, window), gain)]
        operands += [self._near(0, channels)] if bias else []
        padding = 0 if window == stride else window // 2
        geometry = {"kernel_shape": [window] * 2, "strides": [stride] * 2, "pads": [padding] * 4}
        return self.node("Conv", x, *operands, channels=channels, group=groups, **geometry)

    def depthwise(self, x: Maps, window: int, stride: int = 1) -> Maps:
        return self.conv(x, x.channels, window, stride, groups=x.channels)

    def batch_norm(self, x: Maps) -> Maps:
        return self.node(
            "BatchNormalization", x, *(self._near(centre, x.channels) for centre in (1, 0, 0, 1))
        )

    def layer_norm(self, x: Maps) -> Maps:
        return self.node(
            "LayerNormalization", x, self._near(1, x.channels), self._near(0, x.channels), axis=-1
        )

    def linear(self, x: Maps, channels: int) -> Maps:
        product = self.node("MatMul", x, self._weights((channels, x.channels), 1).T, channels=channels)
        return self.node("Add", product, self._near(0, channels))

    def pool(self, kind: str, x: Maps, window: int) -> Maps:
        return self.node(kind, x, kernel_shape=[window] * 2, strides=[2, 2], pads=[window % 2] * 4)

    def join(self, parts: list[Maps]) -> Maps:
        if len(parts) == 1:
            return parts[0]
        return self.node("Concat", *parts, channels=sum(part.channels for part in parts), axis=1)

    def doubled(self, x: Maps) -> Maps:
        modes = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        return self.node("Resize", x, None, [1, 1, 2, 2], **modes)

    def relu(self, x: Maps) -> Maps:
        return self.node("Relu", x)

    def silu(self, x: Maps) -> Maps:
        return self.node("Mul", x, self.node("Sigmoid", x))

    def gelu(self, x: Maps) -> Maps:
        gate = self.node("Add", self.node("Erf", self.node("Div", x, math.sqrt(2))), 1)
        return self.node("Mul", self.node("Mul", x, gate), 0.5)

    def features(self, x: Maps) -> Maps:
        return self.node("Flatten", self.node("GlobalAveragePool", x))

    def classifier(self, features: Maps, classes: int = 1000) -> onnx.ModelProto:
        weights = self._weights((classes, features.channels), 1)
        return self.finish(self.node("Gemm", features, weights, self._near(0, classes), transB=1), 2)
