"""The options that change a model, applied to its bytes. Only they pay for importing `onnx`."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tallow.errors import InputError
from tallow.frontends.onnx.files import ModelSource, not_a_model, open_source
from tallow.onnxruntime.environment import DEFAULTS
from tallow.onnxruntime.options import GraphOptimizationLevel, SessionOptions
from tallow.onnxruntime.values import unwrapped
from tallow.support.atomic_files import replacing

if TYPE_CHECKING:
    import onnx

_FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"
_RANDOM_OPS = ("Random", "Bernoulli", "Multinomial", "Dropout")
_MAX_SEED = 2**24  # An op's seed is a float32.


def parsed(source: ModelSource) -> onnx.ModelProto:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        return onnx.ModelProto.FromString(bytes(source.data))
    except DecodeError as error:
        raise not_a_model(source, str(error)) from None


def _holding(source: ModelSource, model: onnx.ModelProto) -> ModelSource:
    return dataclasses.replace(source, data=memoryview(model.SerializeToString()))


def _nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g.node)


def _all_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for body in (model.graph, *model.functions) for node in _nodes(body.node)]


def configured(path_or_bytes: Any, options: SessionOptions) -> ModelSource:
    """The model as `options` and `set_seed` have it."""
    source = open_source(path_or_bytes)
    source = dataclasses.replace(source, external=source.external | options._files)
    if folder := options._entries.get(_FOLDER_ENTRY):
        source = dataclasses.replace(source, path=Path(folder, "model.onnx").absolute())
    if options._initializers:
        source = _with_initializers(source, options._initializers)
    return source if DEFAULTS.seed is None else _seeded(source, DEFAULTS.seed)


def _with_initializers(source: ModelSource, values: Mapping[str, Any]) -> ModelSource:
    from onnx import numpy_helper

    model, files = parsed(source), dict(source.external)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    if unknown := sorted(set(values) - set(stored)):
        warnings.warn(f"the model has no initializers called {unknown}; they are not used", stacklevel=4)
    for name in stored.keys() & values.keys():
        tensor = stored[name]
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(unwrapped(values[name])), name))
        if tensor.raw_data:  # As a file in memory, since together they may pass protobuf's 2 GB.
            location = f"initializer {name}"
            files[location], tensor.data_location = memoryview(tensor.raw_data), tensor.EXTERNAL
            tensor.external_data.add(key="location", value=location)
            tensor.ClearField("raw_data")
    return dataclasses.replace(_holding(source, model), external=files)


def _seeded(source: ModelSource, seed: int) -> ModelSource:
    from onnx import helper

    model, seeds = parsed(source), np.random.default_rng(seed % 2**64)
    unseeded = [
        node
        for node in _all_nodes(model)
        if node.op_type.startswith(_RANDOM_OPS)
        and node.domain in ("", "ai.onnx")
        and all(attribute.name != "seed" for attribute in node.attribute)
    ]
    for node in unseeded:
        kind = int if node.op_type == "Dropout" else float
        node.attribute.append(helper.make_attribute("seed", kind(seeds.integers(_MAX_SEED))))
    return _holding(source, model) if unseeded else source


def without_shapes(source: ModelSource, names: Iterable[str]) -> ModelSource:
    """The model with these inputs declared to have any rank."""
    model, names = parsed(source), set(names)
    for info in model.graph.input:
        if info.name in names:
            info.type.tensor_type.ClearField("shape")
    return _holding(source, model)


def save(source: ModelSource, options: SessionOptions) -> None:
    """For `optimized_model_filepath`. `source` has been loaded, so it holds its external data."""
    path = Path(os.fsdecode(options.optimized_model_filepath))
    form = options._entries.get("session.save_model_format") or path.suffix[1:]
    if form.lower() == "ort":
        warnings.warn(f"tallow can't write .ort files, so {str(path)!r} is not written", stacklevel=3)
        return
    try:
        data = _with_weights_beside(source, path) if source.external else source.data
        with replacing(path) as partial:
            partial.write_bytes(data)
    except InputError as error:
        warnings.warn(error.cause, stacklevel=3)
        return
    if options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL:
        text = f"{str(path)!r} holds the model unoptimised: tallow's optimisations have no ONNX form"
        warnings.warn(text, stacklevel=3)


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    attributes = [attribute for node in _all_nodes(model) for attribute in node.attribute]
    graphs = [model.graph, *(attribute.g for attribute in attributes)]
    yield from (attribute.t for attribute in attributes)
    yield from (tensor for graph in graphs for tensor in graph.initializer)
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    for tensor in (*sparse, *(attribute.sparse_tensor for attribute in attributes)):
        yield from (tensor.values, tensor.indices)


def _with_weights_beside(source: ModelSource, path: Path) -> memoryview:
    """Copies each external file under a name that belongs to `path`, and gives a model that names those."""
    model = parsed(source)
    names = {location: f"{path.name}.{index}.data" for index, location in enumerate(source.external)}
    for location, name in names.items():
        with replacing(path.with_name(name)) as partial:
            partial.write_bytes(source.external[location])
    for entry in (entry for tensor in _tensors(model) for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = names.get(entry.value, entry.value)
    return memoryview(model.SerializeToString())
