"""A model as a front end hands it over: nodes in dependency order, over values with unique names."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tallow.errors import Origin
from tallow.frontends.common.importers import Importer
from tallow.ir.graph import Value
from tallow.ir.program import TensorInfo

_serials = itertools.count()


class ImportStep(NamedTuple):
    importer: Importer
    origin: Origin
    opset: int  # The version of the front end's operators.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    reads: tuple[str, ...]  # Its inputs, and the outer values that its subgraphs read.
    state: dict[str, Any]  # What the importer keeps from one import of this node to the next.
    unread: tuple[str, ...] = ()  # Its outputs after the first that nothing reads.


@dataclass(frozen=True, repr=False)
class Body:
    """A graph or a subgraph."""

    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    constants: dict[str, Value]
    steps: list[ImportStep]  # In dependency order, without those that no output needs.
    captures: tuple[str, ...]  # The outer values that it reads.


def unique_name(name: str) -> str:
    return f"{name}\N{SECTION SIGN}{next(_serials)}"


def identity(g: object, x: object) -> object:
    """The importer of a node that only gives its input, of whatever kind, another name."""
    return x


_IDENTITY = Importer(identity, "plan", takes_containers=True)


def alias(source: str, target: str, origin: Origin) -> ImportStep:
    return ImportStep(_IDENTITY, origin, 0, (source,), (target,), {}, (source,), {})


def needed_steps(steps: list[ImportStep], outputs: Iterable[str]) -> list[ImportStep]:
    needed, kept = set(outputs), []
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs):
            needed.update(step.reads)
            unread = tuple([name for name in step.outputs[1:] if name not in needed])
            kept.append(step._replace(unread=unread) if unread else step)
    return kept[::-1]
