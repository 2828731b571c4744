"""The graph that ONNX files and lazy tensors both become."""

from __future__ import annotations

import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from tallow.errors import InputError, Origin
from tallow.ir.guards import SizeFacts
from tallow.ir.sizes import Dim, Shape
from tallow.ir.types import TensorType
from tallow.support.records import Record


class Op(Record):
    """A primitive: its attributes as fields, its shape rule, and its meaning in NumPy."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def infer(self, facts: SizeFacts, *inputs: Any) -> TensorType | tuple[TensorType, ...]:
        """Output types from input types. It requires of `facts` all that kernels will rely on."""
        raise NotImplementedError

    def reference(self, *inputs: Any) -> np.ndarray | tuple[np.ndarray, ...]:
        """The result in NumPy, for an op without symbolic attributes. Inputs are left unchanged."""
        raise NotImplementedError

    def is_foldable(self) -> bool:
        """Whether it may be computed while a graph is built, if its inputs are constants."""
        return True

    def flops(self, output: TensorType, *inputs: Any) -> Dim:
        """Arithmetic operations by the textbook algorithm, for reports."""
        return output.size

    def map_sizes(self, change: Callable[[Any], Any]) -> Self:
        """A copy with `change`, such as a `sizes.evaluator`, applied to every attribute."""
        old = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        new = {
            key: part.map_sizes(change) if isinstance(part, Op) else change(part) for key, part in old.items()
        }
        return type(self)(**new)


class Stored:
    """The source of a constant whose array is at hand."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __call__(self) -> np.ndarray:
        return self.array


class Value:
    """A tensor in a graph: an input, a constant, or a node's output."""

    __slots__ = ("_node", "elements", "is_weight", "name", "source", "type")

    def __init__(
        self, type: TensorType, name: str = "", source: Callable[[], np.ndarray] | None = None
    ) -> None:
        self.type, self.name = type, name
        # Weak, or the cycle would keep a graph's weights until the garbage collector came by.
        self._node: weakref.ref[Node] | None = None
        # Gives a constant's data. Large folded weights are computed on each call and not kept, so
        # that only their packed form stays in memory. It must pickle, so no lambda: plans are saved, and
        # share the weights whose sources pickle alike.
        self.source = source
        # For a small tensor computed from sizes alone, such as a shape: its elements as `Dim`s.
        self.elements: np.ndarray | None = None
        # An input whose array never changes once it has been fed, so its packed form can be kept.
        self.is_weight = False

    @property
    def node(self) -> Node | None:
        """The node that computes it, for as long as a graph or a builder holds that node."""
        return self._node() if self._node else None

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        return None, {name: getattr(self, name) for name in self.__slots__} | {"_node": None}

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def is_constant(self) -> bool:
        return self.source is not None

    @property
    def data(self) -> np.ndarray:
        assert self.source is not None, "only a constant has data"
        return self.source()

    def __repr__(self) -> str:
        return f"<{'constant' if self.is_constant else 'value'} {self.name!r} {self.type}>"


class Node:
    __slots__ = ("__weakref__", "declined", "inputs", "op", "origins", "outputs")

    def __init__(self, op: Op, inputs: Iterable[Value], outputs: Iterable[Value], origins: Iterable[Origin]):
        self.op, self.inputs, self.outputs = op, tuple(inputs), tuple(outputs)
        self.origins = tuple(dict.fromkeys(origins))  # Everything that was folded or fused into it.
        self.declined: tuple[str, ...] = ()  # Faster forms that a pass passed over, with the reasons.
        for output in self.outputs:
            output._node = weakref.ref(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Node, (self.op, self.inputs, self.outputs, self.origins), (None, {"declined": self.declined})

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    def __repr__(self) -> str:
        return (
            f"<{self.op.name} {[str(v.type) for v in self.inputs]} -> {[str(v.type) for v in self.outputs]}>"
        )


class Graph:
    """`nodes` are in dependency order. An output may be an input or a constant, and may repeat.

    `states` maps the position of each input that a call updates in place to that of the output which is
    the same array.
    """

    def __init__(
        self,
        inputs: list[Value],
        nodes: list[Node],
        outputs: list[Value],
        facts: SizeFacts,
        states: Mapping[int, int] | None = None,
    ) -> None:
        self.inputs, self.nodes, self.outputs, self.facts = inputs, nodes, outputs, facts
        self.states = dict(states or {})

    def users(self) -> dict[Value, list[Node]]:
        """The nodes that read each value, each node once."""
        users: dict[Value, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                users[value].append(node)
        return users

    def prune(self) -> None:
        """Drops the nodes that no output depends on."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]

    def copy(self, outputs: list[Value] | None = None) -> Graph:
        """A graph that passes may rewrite without touching this one. Inputs and constants are shared."""
        renamed: dict[Value, Value] = {}
        nodes = []
        for node in self.nodes:
            renamed.update((value, Value(value.type, value.name)) for value in node.outputs)
            inputs = [renamed.get(value, value) for value in node.inputs]
            nodes.append(Node(node.op, inputs, [renamed[value] for value in node.outputs], node.origins))
        wanted = self.outputs if outputs is None else outputs
        graph = Graph(list(self.inputs), nodes, [renamed.get(value, value) for value in wanted], self.facts)
        for source, target in self.states.items():
            if self.outputs[target] not in wanted:
                cause = f"the state {self.inputs[source].name!r} would not be updated"
                raise InputError(cause, remedy="ask for its output too")
            graph.states[source] = target if outputs is None else wanted.index(self.outputs[target])
        graph.prune()
        return graph
