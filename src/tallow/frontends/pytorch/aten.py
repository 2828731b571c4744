"""An ATen graph as plain data. A live FX graph and a .pt2 archive are both read into this."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tallow.errors import Origin
from tallow.ir.program import TensorInfo

_FRAME = re.compile(r'File "([^"\n]{1,1000})", line (\d{1,9})')
_TORCH_OWN = re.compile(r"(-packages[/\\]torch|tallow[/\\]model)[/\\]|^<eval_with_key")


@dataclass(frozen=True)
class Ref:
    """A tensor, or a number that is computed, among a node's arguments."""

    name: str


@dataclass(frozen=True)
class TorchName:
    """An attribute of `torch`, such as a memory format."""

    name: str


class Meta(NamedTuple):
    """What PyTorch inferred of a value."""

    dtype: np.dtype
    shape: tuple[int | None, ...] = ()  # None is a size that varies.
    order: tuple[int, ...] | None = None  # The axes from outermost in memory, if it is dense from the start.
    is_number: bool = False  # A Python number, which promotes more weakly than a tensor of no axes.


class Node(NamedTuple):
    """Arguments are `Ref`s, numbers, strings, dtypes, subgraphs, None, and lists of those.

    No importer reads a device, a layout or a memory format.
    """

    op: str  # "aten.add.Tensor", "aten.relu" for a default overload, "operator.mul", "higher_order.cond".
    args: list[Any]
    kwargs: dict[str, Any]  # Only those that the op's schema makes keyword-only.
    outputs: tuple[str, ...]  # A list of tensors is spread. An argument that is returned is left out.
    origin: Origin
    is_view: bool = False  # Its outputs share their memory with its first argument.
    writes: tuple[str, ...] = ()  # The arguments that it changes in place.

    @property
    def reads(self) -> list[str]:
        return list(dict.fromkeys(ref.name for ref in refs_in([self.args, *self.kwargs.values()])))

    def mapped(self, change: Callable[[Ref], Any]) -> Node:
        kwargs = {key: map_refs(value, change) for key, value in self.kwargs.items()}
        return self._replace(args=map_refs(self.args, change), kwargs=kwargs)


@dataclass(eq=False)
class AtenGraph:
    """Names are unique in a whole model, subgraphs included."""

    inputs: list[str]
    nodes: list[Node]
    outputs: list[Any]  # `Ref`s, and whatever else is returned as it is.


@dataclass(eq=False, repr=False)
class AtenModel:
    """A graph that changes nothing in place, with its weights."""

    nodes: list[Node]
    metas: dict[str, Meta]
    inputs: dict[str, TensorInfo]  # By the value's name, which is not the one that users know it by.
    outputs: list[tuple[str, TensorInfo]]
    weights: dict[str, np.ndarray]
    has_torch: bool = False  # Whether PyTorch may run the ops that have no importer.


def refs_in(argument: Any) -> Iterator[Ref]:
    if type(argument) is Ref:
        yield argument
    elif type(argument) is list:
        for part in argument:
            yield from refs_in(part)


def map_refs(argument: Any, change: Callable[[Ref], Any]) -> Any:
    if type(argument) is list:
        return [map_refs(part, change) for part in argument]
    return change(argument) if type(argument) is Ref else argument


def walk(nodes: list[Node]) -> Iterator[Node]:
    """With the nodes of subgraphs."""
    for node in nodes:
        yield node
        for argument in node.args:
            if type(argument) is AtenGraph:
                yield from walk(argument.nodes)


def inlined(graph: AtenGraph, arguments: list[Any]) -> tuple[list[Node], list[Any]]:
    """The nodes and the results of `graph` on `arguments`."""
    given: Mapping[str, Any] = dict(zip(graph.inputs, arguments, strict=True))

    def change(ref: Ref) -> Any:
        return given.get(ref.name, ref)

    nodes = [
        node.mapped(change)._replace(writes=tuple(change(Ref(name)).name for name in node.writes))
        for node in graph.nodes
    ]
    return nodes, map_refs(graph.outputs, change)


@functools.cache
def dtype_named(name: str) -> np.dtype:
    """`name` is PyTorch's, without "torch.". It raises TypeError for one that NumPy can't hold."""
    if name == "bfloat16" or name.startswith("float8"):
        import ml_dtypes  # noqa: F401 (it teaches NumPy these names)
    return np.dtype(name)


def memory_order(shape: list[int], strides: list[int]) -> tuple[int, ...] | None:
    """None if the elements overlap or have gaps between them."""
    order = sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))
    expected = 1
    for axis in reversed(order):
        if shape[axis] > 1 and strides[axis] != expected:
            return None
        expected *= max(shape[axis], 1)
    return tuple(order)


def is_users_file(path: str) -> bool:
    return not _TORCH_OWN.search(path)


def origin_of(op: str, module: str, stack_trace: str) -> Origin:
    """At the innermost line that is not PyTorch's own."""
    frames = _FRAME.findall(stack_trace)
    file, line = ([each for each in frames if is_users_file(each[0])] or frames or [("", 0)])[-1]
    space, name = op.split(".")[:2] if "." in op else ("", op)
    return Origin(module, name if space in ("aten", "operator", "higher_order") else op, file, int(line))
