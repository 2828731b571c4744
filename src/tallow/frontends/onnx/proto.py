"""The parts of a ModelProto that running it needs. Field numbers are those of onnx.proto."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tallow.errors import ModelError, over_limit
from tallow.formats import protobuf
from tallow.formats.long_lists import split_list
from tallow.frontends.common.limits import MAX_NESTING, MAX_NODES, MAX_SPARSE_ELEMENTS, check_shape
from tallow.frontends.onnx.dtypes import dtype_of
from tallow.frontends.onnx.files import ExternalData, LocationRecorder, ModelSource, not_a_model
from tallow.frontends.onnx.metadata import Metadata
from tallow.frontends.onnx.tensors import read_sparse_tensor, read_tensor
from tallow.ir.graph import Value
from tallow.ir.program import TensorInfo
from tallow.ir.sizes import static

# The field of an AttributeProto that holds each of its types.
_ATTRIBUTE_FIELDS = {1: 2, 2: 3, 3: 4, 4: 5, 5: 6, 6: 7, 7: 8, 8: 9, 11: 22, 13: 14}
_MAX_CACHED_ATTRIBUTE = 128
_LONG_ATTRIBUTE = 1024  # Bytes. The numbers of a longer list are read in bulk, and come as an array.


class Reference(NamedTuple):
    """In a function's body: the attribute of this name on the calling node."""

    name: str


class NodeDef(NamedTuple):
    name: str
    op: str
    domain: str
    overload: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


class GraphDef(NamedTuple):
    name: str
    description: str
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    initializers: dict[str, Value]
    nodes: list[NodeDef]


class FunctionDef(NamedTuple):
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    defaults: dict[str, Any]  # Every attribute that it takes; None where there is no default.
    nodes: list[NodeDef]
    opsets: dict[str, int]


class ModelDef(NamedTuple):
    metadata: Metadata
    graph: GraphDef
    functions: dict[tuple[str, str, str], FunctionDef]  # By domain, name and overload.


def read_model(source: ModelSource, external: ExternalData | None = None) -> ModelDef:
    try:
        fields = protobuf.read_fields(source.data)
    except protobuf.WireError as error:
        raise not_a_model(source, str(error), truncated=isinstance(error, protobuf.Truncated)) from None
    try:
        graph = protobuf.message(fields, 7)
        if graph is None:
            raise not_a_model(source, "it holds no graph", truncated=True)
        if not protobuf.blobs(fields, 8) and protobuf.integer(fields, 1) >= 3:
            raise not_a_model(source, "it does not say which opset it uses", truncated=True)
        return ModelReader(external or ExternalData(source)).model(fields, graph)
    except protobuf.WireError as error:
        raise not_a_model(source, str(error)) from None


def external_locations(source: ModelSource) -> set[str]:
    """The files that reading the model would open. They need not exist yet."""
    recorder = LocationRecorder(source)
    read_model(source, recorder)
    return recorder.locations


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(fields: protobuf.Fields, number: int) -> dict[str, int]:
    return {
        _domain(protobuf.text(entry, 1)): protobuf.integer(entry, 2)
        for entry in protobuf.messages(fields, number)
    }


def _size(dimension: protobuf.Fields) -> int | str | None:
    """Exporters write an unknown size as -1, 0, "?" or nothing."""
    value, name = protobuf.integer(dimension, 1), protobuf.text(dimension, 2)
    return value if value > 0 else None if name in ("", "?", "-1", "None") else name


def _read_type(name: str, fields: protobuf.Fields | None) -> TensorInfo:
    containers: list[str] = []
    while fields and len(containers) < MAX_NESTING:
        if (tensor := protobuf.message(fields, 1)) is not None:
            code, declared = protobuf.integer(tensor, 1), protobuf.message(tensor, 2)
            shape = None if declared is None else tuple(map(_size, protobuf.messages(declared, 1)))
            check_shape(tuple(size if isinstance(size, int) else 1 for size in shape or ()), repr(name))
            info = TensorInfo(name, dtype_of(code) if code else None, shape, " ".join(containers))
            return info._replace(shape=None) if info.map_keys else info  # A map holds single values.
        if (inner := protobuf.message(fields, 4)) is not None:
            containers.append("sequence")
        elif (inner := protobuf.message(fields, 9)) is not None:
            containers.append("optional")
        elif (inner := protobuf.message(fields, 5)) is not None:
            key = protobuf.integer(inner, 1)
            containers.append(f"map({'string' if key == 8 else dtype_of(key)})")
            fields = protobuf.message(inner, 2)
            continue
        elif protobuf.blobs(fields, 8):
            return TensorInfo(name, None, None, "sparse tensor")
        fields = protobuf.message(inner or {}, 1)
    return TensorInfo(name, None, None, " ".join(containers))


def _read_infos(fields: protobuf.Fields, number: int) -> list[TensorInfo]:
    return [
        _read_type(protobuf.text(info, 1), protobuf.message(info, 2))
        for info in protobuf.messages(fields, number)
    ]


class ModelReader:
    def __init__(self, external: ExternalData) -> None:
        self._external = external
        self._attributes: dict[bytes, tuple[str, Any]] = {}  # Most of a model's attributes repeat.
        self._nodes_read = self._sparse_elements = 0

    def model(self, fields: protobuf.Fields, graph_fields: protobuf.Fields) -> ModelDef:
        graph = self._graph(graph_fields, 0)
        metadata = Metadata(
            producer=protobuf.text(fields, 2),
            producer_version=protobuf.text(fields, 3),
            graph_name=graph.name,
            graph_description=graph.description,
            domain=protobuf.text(fields, 4),
            description=protobuf.text(fields, 6),
            version=protobuf.integer(fields, 5),
            ir_version=protobuf.integer(fields, 1),
            opsets=_opsets(fields, 8) or {"": 1},
            custom={
                protobuf.text(entry, 1): protobuf.text(entry, 2) for entry in protobuf.messages(fields, 14)
            },
        )
        functions = {
            (
                _domain(protobuf.text(each, 10)),
                protobuf.text(each, 1),
                protobuf.text(each, 13),
            ): self.function(each)
            for each in protobuf.messages(fields, 25)
        }
        return ModelDef(metadata, graph, functions)

    def function(self, fields: protobuf.Fields) -> FunctionDef:
        defaults: dict[str, Any] = dict.fromkeys(protobuf.texts(fields, 6))
        defaults.update(self._attribute(blob, 1) for blob in protobuf.blobs(fields, 11))
        nodes = self._nodes(protobuf.blobs(fields, 7), 1)
        return FunctionDef(
            protobuf.texts(fields, 4), protobuf.texts(fields, 5), defaults, nodes, _opsets(fields, 9)
        )

    def _graph(self, fields: protobuf.Fields, depth: int) -> GraphDef:
        if depth > MAX_NESTING:
            raise over_limit("subgraphs are nested too deeply", MAX_NESTING)
        nodes = self._nodes(protobuf.blobs(fields, 1), depth)
        tensors = [read_tensor(each, self._external) for each in protobuf.messages(fields, 5)]
        tensors += [self._sparse(each) for each in protobuf.messages(fields, 15)]
        return GraphDef(
            name=protobuf.text(fields, 2),
            description=protobuf.text(fields, 10),
            inputs=_read_infos(fields, 11),
            outputs=_read_infos(fields, 12),
            initializers={tensor.name: tensor for tensor in tensors},
            nodes=nodes,
        )

    def _sparse(self, fields: protobuf.Fields) -> Value:
        tensor = read_sparse_tensor(fields, self._external)
        self._sparse_elements += static([tensor.type.size])[0]
        if self._sparse_elements > MAX_SPARSE_ELEMENTS:
            raise over_limit(f"the sparse tensor {tensor.name!r} has too many elements", MAX_SPARSE_ELEMENTS)
        return tensor

    def _nodes(self, encoded: list[memoryview], depth: int) -> list[NodeDef]:
        self._nodes_read += len(encoded)
        if self._nodes_read > MAX_NODES:
            raise over_limit("the model has too many nodes", MAX_NODES)
        return [self._node(blob, depth) for blob in encoded]

    def _node(self, encoded: memoryview, depth: int) -> NodeDef:
        fields = protobuf.read_fields(encoded)
        outputs = protobuf.texts(fields, 2)
        return NodeDef(
            name=protobuf.text(fields, 3) or next(filter(None, outputs), ""),
            op=protobuf.text(fields, 4),
            domain=_domain(protobuf.text(fields, 7)),
            overload=protobuf.text(fields, 8),
            inputs=protobuf.texts(fields, 1),
            outputs=outputs,
            attributes=dict([self._attribute(blob, depth) for blob in protobuf.blobs(fields, 5)]),
        )

    def _attribute(self, encoded: memoryview, depth: int) -> tuple[str, Any]:
        key = bytes(encoded) if len(encoded) <= _MAX_CACHED_ATTRIBUTE else None
        if key in self._attributes:
            return self._attributes[key]
        first, rest = (len(encoded) > _LONG_ATTRIBUTE and split_list(encoded)) or ((), encoded)
        fields = protobuf.read_fields(rest)
        name, referred = protobuf.text(fields, 1), protobuf.text(fields, 21)
        value = Reference(referred) if referred else self._attribute_value(name, fields, depth)
        if len(first) and type(value) is tuple:
            value = (*np.array(first, object).tolist(), *value) if value else first
        if key:
            self._attributes[key] = name, value
        return name, value

    def _attribute_value(self, name: str, fields: protobuf.Fields, depth: int) -> Any:
        number = _ATTRIBUTE_FIELDS.get(protobuf.integer(fields, 20))
        if not protobuf.integer(fields, 20):  # The oldest models give no type.
            number = next((tag >> 3 for tag in fields if tag >> 3 in _ATTRIBUTE_FIELDS.values()), 8)
        match number:
            case 2:
                return float([0.0, *protobuf.float_array(fields, number)][-1])
            case 3:
                return protobuf.integer(fields, number)
            case 4:
                return protobuf.text(fields, number)
            case 5:
                return read_tensor(protobuf.message(fields, number) or {}, self._external)
            case 6:
                return self._graph(protobuf.message(fields, number) or {}, depth + 1)
            case 7:
                return tuple(protobuf.float_array(fields, number).tolist())
            case 8:
                return protobuf.integers(fields, number)
            case 9:
                return protobuf.texts(fields, number)
            case 14:
                return _read_type(name, protobuf.message(fields, number))
            case 22:
                return self._sparse(protobuf.message(fields, number) or {})
        cause = (
            f"the attribute {name!r} is of type {protobuf.integer(fields, 20)}, which no supported op takes"
        )
        raise ModelError(cause, remedy="export the model with standard ONNX ops")
