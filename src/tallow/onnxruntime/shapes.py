"""The inputs and outputs that a session shows: as declared, with overrides, and completed by inference."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tallow.frontends.onnx.files import ModelSource
from tallow.ir.program import TensorInfo
from tallow.onnxruntime.editing import parsed
from tallow.onnxruntime.metadata import NodeArg, Shape, node_arg
from tallow.onnxruntime.options import SessionOptions
from tallow.support.forks import cached_property

_MAX_SHAPE_ELEMENTS = 1024  # No larger tensor decides a size.


def node_args(
    source: ModelSource, options: SessionOptions, *groups: Sequence[TensorInfo]
) -> list[list[NodeArg]]:
    """The first of `groups` is the inputs. Inference takes time, so it waits until a shape is read."""
    by_name, by_denotation = dict(options._sizes), dict(options._denoted_sizes)
    inferred = functools.cache(functools.partial(_inferred, source, by_name, by_denotation))
    known = {size for info in groups[0] for size in info.shape or () if size is not None}

    def described(info: TensorInfo, is_input: bool) -> NodeArg:
        declared = node_arg(info, by_name)
        is_open = info.shape is None or any(not (isinstance(n, int) or n in known) for n in info.shape)
        if info.container or not (by_denotation or (is_open and not is_input)):
            return declared
        return _Inferred(declared, inferred)

    return [[described(info, group is groups[0]) for info in group] for group in groups]


class _Inferred(NodeArg):
    def __init__(self, declared: NodeArg, inferred: Callable[[], dict[str, Shape]]) -> None:
        vars(self).update(name=declared.name, type=declared.type, _sources=(declared, inferred))

    @cached_property
    def shape(self) -> Shape:  # type: ignore[override]
        declared, inferred = vars(self)["_sources"]
        return inferred().get(self.name, declared.shape)

    def __reduce__(self) -> tuple:
        return NodeArg, (self.name, self.type, self.shape)

    def __repr__(self) -> str:
        return repr(NodeArg(self.name, self.type, self.shape))


def _inferred(
    source: ModelSource, by_name: dict[str, int], by_denotation: dict[str, int]
) -> dict[str, Shape]:
    from onnx import checker, shape_inference

    model = parsed(source)
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) > _MAX_SHAPE_ELEMENTS:
            tensor.ClearField("raw_data")
    names = set()
    for info in (*model.graph.input, *model.graph.output):
        for axis in info.type.tensor_type.shape.dim:
            size = by_denotation.get(axis.denotation.lower(), by_name.get(axis.dim_param))
            if axis.dim_value <= 0 and size is not None:
                axis.dim_value = size
            elif axis.HasField("dim_value") and axis.dim_value <= 0:
                axis.ClearField("dim_value")
            names.add(axis.dim_param)
    try:
        # Like onnxruntime, this follows no shape arithmetic. Optimum's exporter fills in the sizes that it
        # is told are open, and fails later on any that it was not told of.
        graph = shape_inference.infer_shapes(model).graph
    except (shape_inference.InferenceError, checker.ValidationError, ValueError, RuntimeError):
        graph = model.graph
    # Inference invents names for the sizes that it can't tell.
    return {
        info.name: [
            axis.dim_value or (axis.dim_param if axis.dim_param in names else None) or None
            for axis in info.type.tensor_type.shape.dim
        ]
        for info in (*graph.input, *graph.output)
        if info.type.tensor_type.HasField("shape")
    }
