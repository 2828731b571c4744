"""Runs graphs on the ops' NumPy references: the oracle for kernels and passes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tallow.errors import DeviceError, Origin, ShapeError, TallowError
from tallow.ir.graph import Graph, Op, Value
from tallow.ir.program import Program, StageBuilder
from tallow.ir.sizes import Sym, evaluator
from tallow.ops.halves import operands_of


def overflow_error(origin: Origin | None = None) -> ShapeError:
    return ShapeError("arithmetic on sizes overflows 64 bits", remedy="use smaller inputs", origin=origin)


def run_reference(op: Op, inputs: Sequence[np.ndarray], origin: Origin | None) -> tuple[np.ndarray, ...]:
    """The outputs of an op whose attributes are concrete. Errors name `origin`."""
    try:
        results = op.reference(*inputs)
    except TallowError as error:
        error.origin = error.origin or origin
        raise
    except OverflowError:
        raise overflow_error(origin) from None
    except MemoryError as error:
        raise DeviceError(f"out of memory: {error}", remedy="use smaller inputs", origin=origin) from None
    return tuple(map(np.asarray, results)) if isinstance(results, tuple) else (np.asarray(results),)


def input_sizes(graph: Graph, inputs: Sequence[np.ndarray]) -> dict[Sym, int]:
    """The value of each variable among the sizes and elements of the graph's inputs."""
    values: dict[Sym, int] = {}
    for declared, array in zip(graph.inputs, inputs, strict=True):
        pairs = list(zip(declared.shape, array.shape, strict=True))
        if declared.elements is not None:
            pairs += zip(declared.elements.flat, array.ravel().tolist(), strict=True)
        values.update((symbol, size) for symbol, size in pairs if isinstance(symbol, Sym))
    return values


def interpret(
    graph: Graph, inputs: Sequence[np.ndarray], watch: Callable[[Value, np.ndarray], None] | None = None
) -> list[np.ndarray]:
    """The graph's outputs, for inputs that pass its guards. `watch` sees every node's output."""
    evaluate = evaluator(input_sizes(graph, inputs))
    arrays = dict(zip(graph.inputs, inputs, strict=True))
    last_reader = {value: node for node in graph.nodes for value in operands_of(node)}

    def read(value: Value) -> np.ndarray:
        return value.data if value.is_constant else arrays[value]

    for node in graph.nodes:
        origin = node.origins[0] if node.origins else None
        results = run_reference(node.op.map_sizes(evaluate), list(map(read, operands_of(node))), origin)
        for value, array in zip(node.outputs, results, strict=True):
            assert (array.dtype, array.shape) == (value.dtype, evaluate(value.shape)), (node, array.shape)
            arrays[value] = array
            if watch:
                watch(value, array)
        for value in {*node.inputs, *operands_of(node)}.difference(graph.outputs):
            if last_reader.get(value, node) is node:
                arrays.pop(value, None)
    return list(map(read, graph.outputs))


class Interpreter:
    """Runs whole programs, building each stage anew for the values at hand."""

    def __init__(self, watch: Callable[[Value, np.ndarray], None] | None = None) -> None:
        self._watch = watch

    @np.errstate(all="ignore")
    def run(self, program: Program, feeds: Mapping[str, Any]) -> dict[str, Any]:
        values = dict(feeds)
        builder: StageBuilder | None = program.entry
        while builder is not None:
            stage = builder.build(values)
            results = interpret(
                stage.graph, [values[value.name] for value in stage.graph.inputs], self._watch
            )
            values.update(zip(stage.output_names, results, strict=True))
            if stage.host:
                stage.host.run(values, self)
            builder = stage.following
        return {output.name: values[output.name] for output in program.outputs}

    def repeater(self, program: Program) -> Callable[[dict[str, Any]], Any]:
        return lambda values: values.update(self.run(program, values))
