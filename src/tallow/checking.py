"""Runs a model beside an oracle, and finds the first node whose output departs from the oracle's."""

from __future__ import annotations

import dataclasses
import importlib.util
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from tallow import standin
from tallow.ir.errors import Origin, TallowError
from tallow.loading import load
from tallow.onnx import open_program
from tallow.onnx.files import Source, open_source
from tallow.ops.interpreter import Interpreter

ONNXRUNTIME, REFERENCES = "onnxruntime", "references"
RANDOM_OPS = ("Random", "Bernoulli", "Multinomial")
# Of a tensor's largest element, by the float's bytes. The oracle may round 16-bit floats after every node.
TOLERANCES = {1: 0.0, 2: 1e-2, 4: 1e-4, 8: 1e-4}


class OracleError(TallowError):
    """The oracle can't run the model, so there is nothing to compare with."""


class Comparison(NamedTuple):
    name: str
    error: float  # The largest difference over the largest expected element.
    departure: str  # Empty if the tensors agree.


class Culprit(NamedTuple):
    origin: Origin
    comparison: Comparison
    only_when_fused: bool  # It agrees once every node's output is kept, which prevents fusion.

    @property
    def is_random(self) -> bool:
        return self.origin.kind.startswith(RANDOM_OPS)


def has_onnxruntime() -> bool:
    return not standin.is_installed() and importlib.util.find_spec(ONNXRUNTIME) is not None


def compare(name: str, actual: Any, expected: Any, tolerance: float | None = None) -> Comparison:
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        parts = [compare(name, *pair, tolerance) for pair in zip(actual, expected, strict=True)]
        return max(
            parts, key=lambda part: (bool(part.departure), part.error), default=Comparison(name, 0, "")
        )
    if _described(actual) != _described(expected):
        return Comparison(name, np.inf, f"it is {_described(actual)}, not {_described(expected)}")
    if not isinstance(actual, np.ndarray):
        return Comparison(name, 0, "") if actual == expected else Comparison(name, np.inf, "it differs")
    wrong = np.asarray((actual != expected) & ((actual == actual) | (expected == expected)))
    if not wrong.any():
        return Comparison(name, 0, "")
    errors = wrong.astype(np.float64)
    if not actual.dtype.hasobject:
        ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0) or 1
        with np.errstate(invalid="ignore"):
            errors = np.nan_to_num(
                np.where(wrong, np.abs(ours - theirs) / scale, 0), nan=np.inf, posinf=np.inf
            )
    if "float" in actual.dtype.name:
        wrong = errors > (TOLERANCES[actual.itemsize] if tolerance is None else tolerance)
    if not wrong.any():
        return Comparison(name, errors.max(), "")
    at = tuple(map(int, np.unravel_index(np.where(wrong, errors, -1).argmax(), actual.shape)))
    counts = f"{wrong.sum():,} of {wrong.size:,} elements differ"
    return Comparison(
        name, errors.max(), f"{counts}; at {list(at)} it is {actual[at]!s}, not {expected[at]!s}"
    )


def _described(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    return f"a sequence of {len(value)}" if isinstance(value, list) else type(value).__name__


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and whatever its subgraphs name."""
    yield from node.input
    for attribute in node.attribute:
        for graph in (attribute.g, *attribute.graphs):
            yield from (output.name for output in graph.output)
            for inner in graph.node:
                yield from _reads(inner)


class Checker:
    def __init__(
        self, path: str, feeds: Mapping[str, Any], oracle: str, tolerance: float | None, **options: Any
    ) -> None:
        """`options` are those of `load`."""
        self._source = open_source(path)
        self._feeds, self._oracle, self._tolerance, self._options = dict(feeds), oracle, tolerance, options

    def outputs(self) -> list[Comparison]:
        """Of the model exactly as it is."""
        with load(self._source, **self._options) as model:
            actual = model.run(self._feeds)
        expected = self._expected(self._source)
        return [compare(name, actual[name], expected[name], self._tolerance) for name in actual]

    def first_departure(self, departed: Sequence[str] = ()) -> Culprit | None:
        """`departed` names the model's outputs that are known to depart."""
        proto = onnx.ModelProto.FromString(bytes(self._source.data))
        makers = {name: node for node in proto.graph.node for name in node.output if name}
        outputs = [output.name for output in proto.graph.output]
        names = _ancestry(makers, departed or outputs)
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in outputs)
        source = dataclasses.replace(self._source, data=memoryview(proto.SerializeToString()))
        expected = self._expected(source)

        def culprit(comparison: Comparison, only_when_fused: bool) -> Culprit:
            node = makers[comparison.name]
            return Culprit(Origin(node.name or node.output[0], node.op_type), comparison, only_when_fused)

        with load(source, **self._options) as model:

            def departures(wanted: list[str]) -> Iterator[Comparison]:
                actual = model.run(self._feeds, wanted)
                found = (compare(name, actual[name], expected[name], self._tolerance) for name in wanted)
                return (comparison for comparison in found if comparison.departure)

            departing = {comparison.name: comparison for comparison in departures(names)}
            muted = _muted_noise({name: makers[name] for name in departing}, outputs)
            if found := next((departing[name] for name in departing if name not in muted), None):
                return culprit(found, False)
            # A tensor that is asked for alone is computed with all the fusions that lead up to it.
            suspects = [name for name in names if name in departed][:1]
            while suspects:
                probe = suspects[len(suspects) // 2]
                ancestry = _ancestry(makers, [probe])
                if probe not in muted and (departure := next(departures([probe]), None)):
                    found, suspects = departure, ancestry[:-1]
                else:
                    cleared = set(ancestry)
                    suspects = [name for name in suspects if name not in cleared]
        return culprit(found, True) if found else None

    def _expected(self, source: Source) -> dict[str, Any]:
        if self._oracle == REFERENCES:
            with np.errstate(all="ignore"):
                program: Any = open_program(source)
                return Interpreter().run(program, self._feeds)
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        try:
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.log_severity_level = 4
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            if source.path:
                key = "session.model_external_initializers_file_folder_path"
                options.add_session_config_entry(key, str(source.path.parent))
            session = onnxruntime.InferenceSession(bytes(source.data), options, ["CPUExecutionProvider"])
            names = [output.name for output in session.get_outputs()]
            return dict(zip(names, session.run(None, self._feeds), strict=True))
        except Exception as error:  # Its errors share no base.
            remedy = f"compare with the NumPy references: --against {REFERENCES}"
            raise OracleError(f"onnxruntime can't run this model: {error}", remedy=remedy) from error


def _muted_noise(departing: Mapping[str, onnx.NodeProto], outputs: Sequence[str]) -> set[str]:
    """What departs through random numbers that die out before the outputs, as when they are scaled by 0."""
    noise: set[str] = set()
    for name, node in departing.items():
        if node.op_type.startswith(RANDOM_OPS) or noise.intersection(_reads(node)):
            noise.add(name)
    return noise.difference(_ancestry(departing, outputs))


def _ancestry(makers: Mapping[str, onnx.NodeProto], names: Sequence[str]) -> list[str]:
    """`names` and the tensors that they are computed from, in the file's order where that is a valid one."""
    needed, stack = set(), list(names)
    while stack:
        if (name := stack.pop()) in makers and name not in needed:
            needed.add(name)
            stack += _reads(makers[name])
    ordered: dict[str, None] = {}
    stack = [name for name in reversed(list(makers)) if name in needed]
    while stack:
        waiting = [name for name in _reads(makers[stack[-1]]) if name in needed and name not in ordered]
        needed.discard(stack[-1])
        if waiting:
            stack += waiting
        else:
            ordered[stack.pop()] = None
    return list(ordered)
