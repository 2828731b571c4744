"""From a file's graph to steps that are ready to import.

Local functions are inlined, every value gets a name that is unique in the whole model, nodes are
sorted, and all that can't be imported is listed.
"""

from __future__ import annotations

import heapq
import itertools
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tallow.errors import ModelError, Origin, over_limit
from tallow.frontends.common.limits import MAX_NESTING, MAX_NODES
from tallow.frontends.common.steps import Body, ImportStep, alias, needed_steps, unique_name
from tallow.frontends.onnx.proto import FunctionDef, GraphDef, ModelDef, NodeDef, Reference
from tallow.frontends.onnx.registry import EXPORT_AGAIN, ML, NEWEST_ML_OPSET, NEWEST_OPSET, find_importer

_MAPS = ("map(int64)", "map(string)", "sequence map(int64)", "sequence map(string)")
_CONTAINERS = ("", "sequence", "optional", "optional sequence", *_MAPS)


class NameScope(NamedTuple):
    names: Mapping[str, str]  # From the file's names to unique ones.
    opsets: Mapping[str, int]
    arguments: Mapping[str, Any]  # Attributes of the function call that we are inside.
    path: str = ""
    depth: int = 0


def op_label(node: NodeDef) -> str:
    return f"{node.domain}.{node.op}" if node.domain else node.op


class Resolver:
    def __init__(self, functions: Mapping[tuple[str, str, str], FunctionDef]) -> None:
        self._functions = functions
        self._function_sizes: dict[int, int] = {}
        self.op_counts: Counter[str] = Counter()
        self.refused: dict[str, list[str]] = defaultdict(list)  # Node names, by op and reason.

    def model(self, model: ModelDef) -> Body:
        if self._functions:
            self._expanded_size(model.graph.nodes, 0)
        if not model.graph.outputs:
            raise ModelError("the model has no outputs", remedy=EXPORT_AGAIN)
        for info in model.graph.inputs + model.graph.outputs:
            if info.container not in _CONTAINERS:
                self.refused[f"an input or output of type {info.container}"].append(info.name)
        return self._graph(model.graph, NameScope({}, model.metadata.opsets, {}))

    def raise_refusals(self) -> None:
        if not self.refused:
            return
        lines = []
        for reason, names in self.refused.items():
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            lines.append(f"\n  {reason}, at {', '.join(map(repr, names[:5]))}{more}")
        raise ModelError(
            "the model uses what tallow does not support:" + "".join(lines),
            remedy="export the model without these; docs/operators.md lists what is supported",
        )

    def _expanded_size(self, nodes: Sequence[NodeDef], depth: int) -> int:
        """Counts before inlining does, since nested calls multiply."""
        _check_depth(depth)
        size = len(nodes)
        for node in nodes:
            for attribute in node.attributes.values():
                if isinstance(attribute, GraphDef):
                    size += self._expanded_size(attribute.nodes, depth + 1)
            if function := self._functions.get((node.domain, node.op, node.overload)):
                if id(function) not in self._function_sizes:
                    self._function_sizes[id(function)] = self._expanded_size(function.nodes, depth + 1)
                size += self._function_sizes[id(function)]
        if size > MAX_NODES:
            raise over_limit("the model has too many nodes once its functions are expanded", MAX_NODES)
        return size

    def _graph(self, graph: GraphDef, outer: NameScope) -> Body:
        _check_depth(outer.depth)
        given = [info.name for info in graph.inputs]
        own = _definitions(given + [name for name in graph.initializers if name not in given], graph.nodes)
        names = {name: unique_name(name) if outer.depth else name for name in own}
        scope = outer._replace(names=ChainMap(names, outer.names) if outer.depth else names)  # type: ignore[arg-type]
        outputs = [info._replace(name=_look_up(info.name, scope, None)) for info in graph.outputs]
        steps = [step for node in graph.nodes for step in self._node(node, scope)]
        steps = needed_steps(in_order(steps), [info.name for info in outputs])
        captures: dict[str, None] = {}
        if outer.depth:
            local = {*names.values(), *(name for step in steps for name in step.outputs)}
            read = [*(name for step in steps for name in step.reads), *(info.name for info in outputs)]
            captures = dict.fromkeys(name for name in read if name not in local)
        return Body(
            inputs=[info._replace(name=names[info.name]) for info in graph.inputs],
            outputs=outputs,
            constants={names[name]: value for name, value in graph.initializers.items()},
            steps=steps,
            captures=tuple(captures),
        )

    def _node(self, node: NodeDef, scope: NameScope) -> list[ImportStep]:
        origin = Origin(scope.path + node.name, node.op)
        inputs = tuple([name and _look_up(name, scope, origin) for name in node.inputs])
        while inputs and not inputs[-1]:
            inputs = inputs[:-1]
        outputs = tuple([name and scope.names[name] for name in node.outputs])
        attributes, reads = {}, [name for name in inputs if name]
        for name, value in node.attributes.items():
            if isinstance(value, Reference):
                value = scope.arguments.get(value.name)
            if isinstance(value, GraphDef):
                value = self._graph(value, scope._replace(depth=scope.depth + 1))
            if isinstance(value, Body):
                reads += value.captures
            # A memory hint in the first opsets, and the notes that ONNX lets a tool keep for itself.
            if value is not None and name != "consumed_inputs" and not name.startswith("__"):
                attributes[name] = value
        label = op_label(node)
        if function := self._functions.get((node.domain, node.op, node.overload)):
            inner = NameScope({}, scope.opsets, attributes, f"{origin.name}/", scope.depth + 1)
            return self.inline(function, inputs, outputs, inner, origin)
        self.op_counts[label] += 1
        importer, opset = find_importer(node.domain, node.op), scope.opsets.get(node.domain, 1)
        if importer is None:
            self.refused[label].append(origin.name)
            return []
        if not node.domain and not 1 <= scope.opsets.get("", 0) <= NEWEST_OPSET:
            reason = f"opset {scope.opsets.get('', 'none')} (those from 1 to {NEWEST_OPSET} are known)"
            self.refused[reason].append(origin.name)
        if node.domain == ML and opset > NEWEST_ML_OPSET:
            self.refused[f"{ML} opset {opset} (those up to {NEWEST_ML_OPSET} are known)"].append(origin.name)
        attributes = importer.converted(attributes)
        for objection in importer.objections(inputs, attributes):
            self.refused[f"{label}: {objection}"].append(origin.name)
        return [ImportStep(importer, origin, opset, inputs, outputs, attributes, tuple(reads), {})]

    def inline(
        self,
        function: FunctionDef,
        inputs: Sequence[str],
        outputs: Sequence[str],
        call: NameScope,
        origin: Origin,
    ) -> list[ImportStep]:
        _check_depth(call.depth)
        if len(inputs) > len(function.inputs) or len(outputs) > len(function.outputs):
            cause = "it has more inputs or outputs than the function that it calls"
            raise ModelError(cause, remedy=EXPORT_AGAIN, origin=origin)
        names = {name: unique_name(name) for name in _definitions(function.inputs, function.nodes)}
        names.update(itertools.zip_longest(function.inputs, inputs, fillvalue=""))
        scope = call._replace(
            names=names,
            opsets={**call.opsets, **function.opsets},
            arguments={**function.defaults, **call.arguments},
        )
        steps = [step for node in function.nodes for step in self._node(node, scope)]
        for inner, outer in zip(function.outputs, outputs, strict=False):
            if outer:
                steps.append(alias(_look_up(inner, scope, origin), outer, origin))
        return steps


def _check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise over_limit("subgraphs and functions are nested too deeply, or call themselves", MAX_NESTING)


def _definitions(given: Iterable[str], nodes: Iterable[NodeDef]) -> list[str]:
    names = [*given, *(name for node in nodes for name in node.outputs if name)]
    if len(set(names)) < len(names):
        ((twice, _),) = Counter(names).most_common(1)
        raise ModelError(f"the value {twice!r} is defined more than once", remedy=EXPORT_AGAIN)
    return names


def _look_up(name: str, scope: NameScope, reader: Origin | None) -> str:
    try:
        return scope.names[name]
    except KeyError:
        cause = f"no node, input or initializer gives the {'input' if reader else 'output'} {name!r}"
        raise ModelError(cause, remedy=EXPORT_AGAIN, origin=reader) from None


def in_order(steps: list[ImportStep]) -> list[ImportStep]:
    """Dependency order, as close to the file's as it allows."""
    producers = {name: index for index, step in enumerate(steps) for name in step.outputs}
    if all(producers.get(name, -1) < index for index, step in enumerate(steps) for name in step.reads):
        return steps
    waits_for = [{producers[name] for name in step.reads if name in producers} for step in steps]
    readers = defaultdict(list)
    for index, sources in enumerate(waits_for):
        for source in sources:
            readers[source].append(index)
    ready, order = [index for index, sources in enumerate(waits_for) if not sources], []
    while ready:
        order.append(done := heapq.heappop(ready))
        for reader in readers[done]:
            waits_for[reader].remove(done)
            if not waits_for[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(steps):
        index, seen = next(index for index, sources in enumerate(waits_for) if sources), set()
        while index not in seen:
            seen.add(index)
            index = min(waits_for[index])
        cause = "the graph has a cycle: this node depends on its own output"
        raise ModelError(cause, remedy=EXPORT_AGAIN, origin=steps[index].origin)
    return [steps[index] for index in order]
