"""Turns a graph that changes tensors in place, and through views, into one that only makes new values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from tallow.errors import ModelError
from tallow.frontends.common.steps import unique_name
from tallow.frontends.pytorch.aten import AtenGraph, Meta, Node, Ref, inlined, map_refs
from tallow.frontends.pytorch.registry import out_of_place

# Ops that only call a subgraph, each with the position at which its operands start.
_WRAPPERS = {
    "higher_order.wrap_with_set_grad_enabled": 2,
    "higher_order.wrap_with_autocast": 5,
    "higher_order.invoke_subgraph": 2,
}
_HINTS = frozenset(
    [
        "aten._assert_tensor_metadata",
        "aten.sym_constrain_range",
        "aten.sym_constrain_range_for_size",
        "aten.requires_grad_",
    ]
)


class Functional:
    """A write to a view is carried up to the tensor that owns the memory, whose other views go stale."""

    def __init__(self, nodes: Iterable[Node], metas: dict[str, Meta]) -> None:
        """It adds to `metas`."""
        self.nodes: list[Node] = []
        self.views: dict[str, Node] = {}  # By each of its outputs, in the names of the original graph.
        self.versions: Counter[str] = Counter()  # How often each owner has been written.
        self._metas = metas
        self._same: dict[str, Any] = {}
        self._owners: dict[str, str] = {}
        self._latest: dict[str, str] = {}
        self._seen: dict[str, int] = {}  # For a view, the version of its owner that `_latest` shows.
        for node in nodes:
            self._add(node)

    def original(self, ref: Ref) -> Any:
        """What a result of an inlined subgraph stands for."""
        return self._same.get(ref.name, ref)

    def owner(self, name: str) -> str:
        return self._owners.get(name, name)

    def read(self, ref: Ref) -> Any:
        """The value that holds what `ref` does by now."""
        if type(ref := self.original(ref)) is not Ref:
            return ref
        stale, name = [], ref.name
        while name in self.views and self._seen[name] != self.versions[self.owner(name)]:
            stale.append(self.views[name])
            name = self.views[name].args[0].name
        for view in reversed(stale):
            outputs = tuple(map(self._renew, view.outputs))
            self.nodes.append(view.mapped(self.read)._replace(outputs=outputs))
        return Ref(self._latest.get(ref.name, ref.name))

    def _renew(self, name: str, new: str = "") -> str:
        self._latest[name] = new = new or self._like(name)
        self._seen[name] = self.versions[self.owner(name)]
        return new

    def _like(self, name: str) -> str:
        new = unique_name(name)
        self._metas[new] = self._metas[name]
        return new

    def _add(self, node: Node) -> None:
        if node.op in _HINTS:
            return
        if self._same:
            writes = tuple(self.original(Ref(name)).name for name in node.writes)
            node = node.mapped(self.original)._replace(writes=writes)
        graphs = [each for each in node.args if type(each) is AtenGraph]
        if node.op in _WRAPPERS:
            nodes, results = inlined(graphs[0], node.args[_WRAPPERS[node.op] :])
            for inner in nodes:
                self._add(inner)
            self._same.update(zip(node.outputs, map_refs(results, self.original), strict=False))
            return
        if graphs:
            node = node._replace(args=[self._subgraph(node, each) for each in node.args])
        if node.writes:
            return self._add_write(node)
        self.nodes.append(node.mapped(self.read))
        for name in node.outputs if node.is_view else ():
            self.views[name], self._owners[name] = node, self.owner(node.args[0].name)
            self._renew(name, name)

    def _subgraph(self, node: Node, graph: Any) -> Any:
        if type(graph) is not AtenGraph:
            return graph
        inner = Functional(graph.nodes, self._metas)
        if any(inner.versions[name] for name in graph.inputs):
            raise ModelError(
                "its subgraph changes an operand in place", remedy="clone it first", origin=node.origin
            )
        outputs = map_refs(graph.outputs, inner.read)
        return AtenGraph(graph.inputs, inner.nodes, outputs)

    def _add_write(self, node: Node) -> None:
        results = tuple(map(self._like, node.writes))
        plain = out_of_place(node.op) if len(results) == 1 and not node.outputs else None
        current = node.mapped(self.read)
        if plain:
            self.nodes.append(current._replace(op=plain, outputs=results, writes=()))
        else:  # PyTorch runs it on copies, which are further results.
            writes = tuple(self.read(Ref(name)).name for name in node.writes)
            self.nodes.append(current._replace(outputs=node.outputs + results, writes=writes))
        for name, result in zip(node.writes, results, strict=True):
            self._write(name, result, node)

    def _write(self, name: str, value: str, writer: Node) -> None:
        chain = [(name, value)]
        while view := self.views.get(name):
            parent, *arguments = map_refs(view.args, self.read)
            args = [parent, Ref(value), view, view.outputs.index(name), arguments]
            name = view.args[0].name
            value = self._like(name)
            self.nodes.append(Node("tallow.write_view", args, {}, (value,), writer.origin))
            chain.append((name, value))
        self.versions[name] += 1
        for name, value in chain:
            self._renew(name, value)
