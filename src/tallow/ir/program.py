"""How a front end hands a model to the runtime.

A `Graph` is static: every size in it follows from the sizes of its inputs. Most models are one such
graph. Where a size or the control flow depends on data, the model is a chain of stages, and each is
built when the values that it depends on exist.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from tallow.errors import Origin
from tallow.ir.graph import Graph


class TensorInfo(NamedTuple):
    """A model's declared input or output. A size is an int, a name, or None where it has neither."""

    name: str
    dtype: np.dtype | None  # None where the model does not say.
    shape: tuple[int | str | None, ...] | None  # None where the rank is not declared.
    # "", "sequence", "optional" or "optional sequence". A dict whose values are of `dtype` is a
    # "map(int64)" or a "map(string)", and a list of those a "sequence map(int64)", for instance.
    container: str = ""

    @property
    def map_keys(self) -> str:
        """The type of a map's keys, "int64" or "string". It is empty if this holds no map."""
        return self.container.partition("map(")[2].removesuffix(")")


class Runner(Protocol):
    """What the runtime lends to a `HostStage`."""

    def repeater(self, program: Program) -> Callable[[dict[str, Any]], Any]:
        """Runs a nested program, such as a loop's body: it adds the outputs to a dict of the feeds.

        It raises if the call was cancelled or has timed out. Plans are kept by the program's identity.
        """


@dataclass
class HostStage:
    """Python between two graphs. `run` reads the call's values by name and adds its results to them.

    Whoever calls it has turned NumPy's floating-point warnings off.
    """

    run: Callable[[dict[str, Any], Runner], None]
    origin: Origin | None = None
    # Set if `run` only makes outputs out of the graph's, as a classifier's labels and dicts are: by each
    # one's name, the graph's output and the function of it. Such a call needs no stages.
    conversions: Mapping[str, tuple[str, Callable[[np.ndarray], Any]]] | None = None


@dataclass
class Stage:
    """One graph of a program, valid for the values that pass its guards (`graph.facts`).

    A call keeps a dict of values by name, which starts as its feeds. `graph.inputs` are read from it
    by their names, and `graph.outputs` are written to it under `output_names`. Each size of an input
    is an int or a single variable, and so is each of its `elements` if it has them: that is how the
    value of a small tensor can decide a shape. Sizes that share a variable are assumed equal.
    """

    graph: Graph
    output_names: list[str]
    host: HostStage | None = None  # Runs after the graph.
    following: StageBuilder | None = None  # None for the last stage, which leaves the program's outputs.
    # Inputs whose exact contents the graph was built for. Other contents need another stage.
    pinned: dict[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.input_names = [value.name for value in self.graph.inputs]
        self.is_last = not self.host and not self.following  # Its graph leaves the program's outputs.
        # No graph follows, and no more Python than `HostStage.conversions`.
        self.is_whole = self.is_last or bool(self.host and self.host.conversions and not self.following)

    @property
    def watched(self) -> list[str]:
        """The inputs whose contents decide whether the stage holds, or at which sizes."""
        return [*(value.name for value in self.graph.inputs if value.elements is not None), *self.pinned]

    def inputs(self, values: Mapping[str, Any]) -> list[Any]:
        """The graph's inputs. A front end whose only stage reads its values otherwise overrides this."""
        found = map(values.get, self.input_names)
        return [np.asarray(value) if isinstance(value, np.generic) else value for value in found]


class StageBuilder(Protocol):
    def structure(self, values: Mapping[str, Any]) -> Hashable:
        """Stages are only reused for values of equal structure: which are present, sequence lengths.

        The runtime itself compares the dtypes, ranks and sizes of a stage's inputs.
        """

    def build(self, values: Mapping[str, Any]) -> Stage:
        """A stage for these values, and for as many others as it can be made to fit."""


class Program(Protocol):
    @property
    def inputs(self) -> Sequence[TensorInfo]:
        """These must be fed."""

    @property
    def overridable(self) -> Sequence[TensorInfo]:
        """These have defaults that a feed replaces."""

    @property
    def outputs(self) -> Sequence[TensorInfo]: ...

    @property
    def entry(self) -> StageBuilder: ...

    def guess(self) -> Stage | None:
        """The first stage for typical calls without overrides, if it can be built before any call."""
