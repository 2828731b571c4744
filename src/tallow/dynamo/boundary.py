"""A traced graph's inputs and outputs: how tensors become feeds, and results the tensors that eager gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tallow.errors import Origin
from tallow.frontends.common.steps import unique_name
from tallow.frontends.pytorch import eager
from tallow.frontends.pytorch.aten import AtenModel, Node, Ref
from tallow.frontends.pytorch.fx import FxReader
from tallow.frontends.pytorch.mutation import Functional
from tallow.frontends.pytorch.tensors import as_array, as_tensor
from tallow.ir.program import TensorInfo

Order = tuple[int, ...] | None  # Of the axes in memory, unless it is the usual one.


class Feed(NamedTuple):
    position: int
    name: str
    order: Order
    is_number: bool


class _Result(NamedTuple):
    name: str
    key: str
    order: Order  # What restores the axes.
    is_number: bool


def _inverse(order: Order) -> Order:
    return order and tuple(np.argsort(order).tolist())


class Boundary:
    """Tensors cross in the order of their memory. Views among the outputs are taken again by PyTorch."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        reader = FxReader()
        graph = reader.read(module)
        self._metas, self._constants = reader.metas, reader.weights
        self._inputs = graph.inputs
        self._fakes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
        self._functional = functional = Functional(graph.nodes, self._metas)
        self._returned = [functional.original(y) if isinstance(y, Ref) else y for y in graph.outputs]
        self.written = [at for at, name in enumerate(graph.inputs) if functional.versions[name]]
        self._passed: dict[str, int] = {}
        self._views: list[Node] = []
        self._results: dict[str, _Result] = {}
        self._outputs: list[tuple[str, TensorInfo]] = []
        for ref in self._returned:
            if isinstance(ref, Ref):
                self._provide(ref.name)
        self._updates = [(at, self._output(graph.inputs[at])) for at in self.written]

    def _order(self, name: str) -> Order:
        order = self._metas[name].order
        return order if order and list(order) != sorted(order) else None

    def _permutation(self, source: str, order: Sequence[int], target: str) -> Node:
        return Node("aten.permute", [Ref(source), list(order)], {}, (target,), Origin(target, "permute"))

    def _in_memory_order(self, name: str, order: tuple[int, ...]) -> str:
        meta, turned = self._metas[name], unique_name(name)
        self._metas[turned] = meta._replace(shape=tuple(meta.shape[axis] for axis in order))
        return turned

    def _output(self, name: str) -> _Result:
        value, meta, order = self._functional.read(Ref(name)).name, self._metas[name], self._order(name)
        if order:
            source, value = value, self._in_memory_order(name, order)
            self._functional.nodes.append(self._permutation(source, order, value))
        key = f"output_{len(self._outputs)}"
        self._outputs.append((value, TensorInfo(key, meta.dtype, None)))
        return _Result(name, key, _inverse(order), meta.is_number)

    def _provide(self, name: str) -> None:
        if view := self._functional.views.get(name):
            if not any(view is other for other in self._views):
                for source in view.reads:
                    self._provide(source)
                self._views.append(view)
        elif name in self._inputs:
            self._passed[name] = self._inputs.index(name)
        elif name not in self._results:
            self._results[name] = self._output(name)

    def model(self, weights: Mapping[int, torch.Tensor]) -> tuple[AtenModel, list[Feed]]:
        """With these arguments as constants."""
        nodes, inputs, feeds = [], {}, []
        constants = self._constants | {self._inputs[at]: as_array(x) for at, x in weights.items()}
        fed = [at for at in range(len(self._inputs)) if at not in weights]
        axes = {
            str(size): (self._inputs[at], axis)
            for at in fed
            for axis, size in enumerate(getattr(self._fakes[at], "shape", ()))
        }
        for at in fed:
            name, fake = self._inputs[at], self._fakes[at]
            meta, order, label = self._metas[name], self._order(name), f"input_{at}"
            if isinstance(fake, torch.SymInt) and str(fake) in axes:
                source, axis = axes[str(fake)]
                nodes.append(
                    Node("aten.sym_size.int", [Ref(source), axis], {}, (name,), Origin(label, "size"))
                )
                continue
            shape = [str(fake.shape[axis]) if n is None else n for axis, n in enumerate(meta.shape)]
            if order:
                shape, source = [shape[axis] for axis in order], self._in_memory_order(name, order)
                nodes.insert(0, self._permutation(source, _inverse(order) or (), name))
                name = source
            inputs[name] = TensorInfo(label, meta.dtype, tuple(shape))
            feeds.append(Feed(at, label, order, meta.is_number))
        nodes += self._functional.nodes
        return AtenModel(nodes, self._metas, inputs, self._outputs, constants, has_torch=True), feeds

    def returned(self, arguments: Sequence[Any], arrays: Mapping[str, np.ndarray]) -> list[Any]:
        """Also updates the arguments that the graph writes."""
        for at, result in self._updates:
            arguments[at].copy_(_converted(result, arrays))
        values = {name: _converted(result, arrays) for name, result in self._results.items()}
        for name, at in self._passed.items():
            values[name] = arguments[at]
        for view in self._views:
            values.update(zip(view.outputs, eager.call(view, values), strict=True))
        return [values[y.name] if type(y) is Ref else y for y in self._returned]


def feeds_of(feeds: Sequence[Feed], arguments: Sequence[Any]) -> dict[str, np.ndarray]:
    arrays = {}
    for position, name, order, is_number in feeds:
        array = np.asarray(arguments[position]) if is_number else as_array(arguments[position])
        arrays[name] = array.transpose(order) if order else array
    return arrays


def _converted(result: _Result, arrays: Mapping[str, np.ndarray]) -> Any:
    array = arrays[result.key]
    if result.is_number:
        return array.item()
    return as_tensor(array.transpose(result.order) if result.order else array)
