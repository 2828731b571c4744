"""What a model file holds, whether or not tallow can run it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tallow.frontends.onnx.files import ModelSource
from tallow.frontends.onnx.metadata import Description
from tallow.frontends.onnx.proto import GraphDef, NodeDef, read_model
from tallow.frontends.onnx.resolve import Resolver
from tallow.ir.graph import Value
from tallow.ir.sizes import static


def _stored_tensors(nodes: Sequence[NodeDef]) -> Iterator[Value]:
    for node in nodes:
        for attribute in node.attributes.values():
            if isinstance(attribute, GraphDef):
                yield from attribute.initializers.values()
                yield from _stored_tensors(attribute.nodes)
            elif isinstance(attribute, Value) and attribute.dtype.kind != "i" and attribute.rank:
                yield attribute  # Some exporters keep weights in Constant nodes, beside shapes and axes.


def read_description(source: ModelSource) -> Description:
    model = read_model(source)
    resolver = Resolver(model.functions)
    body = resolver.model(model)
    tensors = [*model.graph.initializers.values(), *_stored_tensors(model.graph.nodes)]
    sizes = static(tensor.type.size for tensor in tensors)
    return Description(
        metadata=model.metadata,
        inputs=[info for info in body.inputs if info.name not in body.constants],
        overridable=[info for info in body.inputs if info.name in body.constants],
        outputs=body.outputs,
        opsets=model.metadata.opsets,
        node_count=resolver.op_counts.total(),
        op_counts=dict(resolver.op_counts.most_common()),
        parameter_count=sum(sizes),
        parameter_bytes=sum(size * each.dtype.itemsize for size, each in zip(sizes, tensors, strict=True)),
        unsupported=dict(resolver.refused),
    )
