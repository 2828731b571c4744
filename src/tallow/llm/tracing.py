"""Turns an architecture's module into the graph of one step, for any number of tokens and pages."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from tallow.driver.device import Device
from tallow.ir.graph import Graph, Value
from tallow.ir.guards import SizeFacts
from tallow.ir.sizes import Dim, variable
from tallow.ir.types import FLOAT16, FLOAT32, INT32, INT64, TensorType
from tallow.lazy.cells import Cell, Tracing, kind_of
from tallow.lazy.sites import origin_at
from tallow.lazy.tapes import Tape
from tallow.lazy.tensors import Tensor
from tallow.llm.checkpoints import Checkpoint
from tallow.llm.config import ARCHITECTURES
from tallow.llm.rope import Rope
from tallow.llm.weights import Rows, Weights
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.compose.kv_cache import cache_shapes
from tallow.ops.state import WriteOp

# Typical sizes, by which a plan chooses among layouts.
_HINTS = {"tokens": 64, "outputs": 4, "sequences": 8, "sequence_pages": 128, "pages": 128}


class Step:
    """What `forward` is given: a flat list of tokens, each with its position and its sequence.

    Its tensors stand for the graph's values, and have no data.
    """

    def __init__(self, device: Device) -> None:
        sizes = {name: variable(name, natural=True) for name in _HINTS}
        self._g = GraphBuilder(SizeFacts({sizes[name]: hint for name, hint in _HINTS.items()}))
        self._device, self._tracing, self._pages = device, Tracing(()), sizes["pages"]
        self._leaves: dict[int, tuple[Tensor, Value]] = {}
        self._matrices: dict[Rows, Tensor] = {}
        self._rotations: dict[Rope, tuple[Tensor, Tensor]] = {}
        self.tokens = self._input("tokens", INT64, sizes["tokens"])
        self.positions = self._input("positions", INT32, sizes["tokens"])
        self.sequences = self._input("sequences", INT32, sizes["tokens"])
        self.outputs = self._input("outputs", INT64, sizes["outputs"])  # The tokens whose logits are wanted.
        self.page_table = self._input("page_table", INT32, sizes["sequences"], sizes["sequence_pages"])

    def _input(self, name: str, dtype: np.dtype, *shape: Dim) -> Tensor:
        return self.tensor(self._g.input(name, TensorType(dtype, shape)))

    def tensor(self, given: Value | np.ndarray) -> Tensor:
        value = given if isinstance(given, Value) else constant(given)
        shape = tuple(map(self._g.facts.hint, value.shape))
        result = Tensor((value.dtype, shape), self._device, tracing=self._tracing)
        self._leaves[id(result)] = result, value
        return result

    def matrix(self, rows: Rows) -> Tensor:
        """Tied weights are one constant."""
        if rows not in self._matrices:
            self._matrices[rows] = self.tensor(rows.value())
        return self._matrices[rows]

    def new_cache(self, heads: int, size: int) -> tuple[Tensor, Tensor]:
        """A layer's keys and values."""
        keys, values = (
            self._input(f"cache {len(self._g.inputs)}", FLOAT16, *shape)
            for shape in cache_shapes(self._pages, heads, size)
        )
        return keys, values

    def rotation(self, rope: Rope) -> tuple[Tensor, Tensor]:
        """The cosines and sines, as [tokens, 1, pairs]."""
        if rope not in self._rotations:
            frequencies = self.tensor(np.array(rope.frequencies, FLOAT32))
            angles = self.positions.astype(FLOAT32).unsqueeze(1).unsqueeze(2) * frequencies
            self._rotations[rope] = angles.cos() * rope.amplitude, angles.sin() * rope.amplitude
        return self._rotations[rope]

    def graph(self, logits: Tensor) -> Graph:
        g, values = self._g, {key: value for key, (_, value) in self._leaves.items()}

        def operand(given: Any) -> Any:
            if isinstance(given, Cell):
                return values[id(given)]
            return constant(given) if isinstance(given, np.generic) else given

        for cell in Tape([logits]).cells:
            if cell._step:
                recipe, operands, site = cell._step
                g.facts.origin = origin_at(site, kind_of(recipe))
                values[id(cell)] = recipe[0](g, *recipe[1:], *map(operand, operands))
        states = {node.inputs[0]: node.output for node in g.nodes if isinstance(node.op, WriteOp)}
        return g.finish([values[id(logits)]], {each: states[each] for each in g.inputs if each in states})


def trace_step(checkpoint: Checkpoint, quantize: str | None, device: Device) -> tuple[Graph, int]:
    """The graph, and the longest sequence that the model is made for."""
    module, name = ARCHITECTURES[checkpoint.config.get("model_type")].split(".")
    architecture = getattr(importlib.import_module(f"tallow.llm.architectures.{module}"), name)
    weights, step = Weights(checkpoint, quantize), Step(device)
    model = architecture(checkpoint.config, weights)
    weights.refuse_unused()
    return step.graph(model(step)), model.max_tokens
