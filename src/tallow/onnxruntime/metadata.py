"""What a session says about its model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tallow.frontends.onnx import Metadata
from tallow.ir.program import TensorInfo

_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}
_NO_VERSION = 2**63 - 1
Shape = list[int | str | None]


def type_name(dtype: np.dtype | None, container: str = "") -> str:
    """As ONNX writes it: `tensor(float)`, `seq(tensor(int64))`."""
    element = "undefined" if dtype is None else _TYPE_NAMES.get(dtype.name, dtype.name.replace("_", ""))
    name = f"tensor({element})"
    if keys := TensorInfo("", dtype, None, container).map_keys:
        name = f"map({keys},{name})"
    if "sequence" in container:
        name = f"seq({name})"
    return f"optional({name})" if "optional" in container else name


@dataclass(frozen=True, eq=False)
class NodeArg:
    name: str
    type: str
    shape: Shape


def node_arg(info: TensorInfo, overrides: Mapping[str, int]) -> NodeArg:
    sizes = () if "sequence" in info.container else info.shape or ()
    shape = [overrides.get(size, size) if isinstance(size, str) else size for size in sizes]
    return NodeArg(info.name, type_name(info.dtype, info.container), shape)


@dataclass(eq=False)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def model_metadata(found: Metadata) -> ModelMetadata:
    texts = found.producer, found.graph_name, found.graph_description, found.domain, found.description
    return ModelMetadata(*texts, found.version or _NO_VERSION, dict(found.custom))
