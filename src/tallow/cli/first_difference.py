"""Runs a model beside an oracle, and finds the first node whose output departs from the oracle's."""

from __future__ import annotations

import dataclasses
import enum
import importlib.util
import os
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from tallow.errors import Origin, TallowError
from tallow.frontends.onnx import open_program
from tallow.frontends.onnx.files import ModelSource, open_source
from tallow.model.loading import load
from tallow.ops.interpreter import Interpreter
from tallow.runtime.maps import as_table
from tallow.support import onnxruntime_hook

ONNXRUNTIME, REFERENCES = "onnxruntime", "references"
RANDOM_OPS = ("Random", "Bernoulli", "Multinomial")
# Of a tensor's largest element, by the float's bytes. The oracle may round 16-bit floats after every node.
TOLERANCES = {1: 0.0, 2: 1e-2, 4: 1e-4, 8: 1e-4}


class OracleError(TallowError):
    """The oracle can't run the model, so there is nothing to compare with."""


class OutputDifference(NamedTuple):
    name: str
    error: float  # The largest difference over the largest expected element.
    departure: str  # Empty if the tensors agree.


class Verdict(enum.Enum):
    """What running a departing node by itself shows."""

    DEPARTS_ALONE = enum.auto()  # It departs on the oracle's inputs too.
    DEPARTS_IN_PLACE = enum.auto()  # It agrees on those, but is wrong for its inputs in the model.
    MAGNIFIES = enum.auto()  # It is right, and its inputs differ.
    UNKNOWN = enum.auto()  # It can't be run alone.


class Culprit(NamedTuple):
    origin: Origin
    comparison: OutputDifference
    only_when_fused: bool  # It agrees once every node's output is kept, which prevents fusion.
    verdict: Verdict
    input_error: float  # The largest among its inputs.
    has_body: bool  # It is a loop, a branch or a function, whose inner nodes are not compared.

    @property
    def is_random(self) -> bool:
        return self.origin.kind.startswith(RANDOM_OPS)


def has_onnxruntime() -> bool:
    return not onnxruntime_hook.is_installed() and importlib.util.find_spec(ONNXRUNTIME) is not None


def compare(name: str, actual: Any, expected: Any, tolerance: float | None = None) -> OutputDifference:
    if (maps := as_table(actual)) and (wanted := as_table(expected)):
        if maps.keys.tolist() != wanted.keys.tolist():
            return OutputDifference(name, np.inf, "its keys differ")
        return compare(name, maps.values, wanted.values, tolerance)
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        parts = [compare(name, *pair, tolerance) for pair in zip(actual, expected, strict=True)]
        return max(
            parts, key=lambda part: (bool(part.departure), part.error), default=OutputDifference(name, 0, "")
        )
    if _described(actual) != _described(expected):
        return OutputDifference(name, np.inf, f"it is {_described(actual)}, not {_described(expected)}")
    if not isinstance(actual, np.ndarray):
        return (
            OutputDifference(name, 0, "")
            if actual == expected
            else OutputDifference(name, np.inf, "it differs")
        )
    wrong = np.asarray((actual != expected) & ((actual == actual) | (expected == expected)))
    if not wrong.any():
        return OutputDifference(name, 0, "")
    errors = wrong.astype(np.float64)
    if actual.dtype.kind not in "OU":
        ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0) or 1
        with np.errstate(invalid="ignore"):
            errors = np.nan_to_num(
                np.where(wrong, np.abs(ours - theirs) / scale, 0), nan=np.inf, posinf=np.inf
            )
    if "float" in actual.dtype.name:
        wrong = errors > (TOLERANCES[actual.itemsize] if tolerance is None else tolerance)
    if not wrong.any():
        return OutputDifference(name, errors.max(), "")
    at = tuple(map(int, np.unravel_index(np.where(wrong, errors, -1).argmax(), actual.shape)))
    counts = f"{wrong.sum():,} of {wrong.size:,} elements differ"
    return OutputDifference(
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

    def outputs(self) -> list[OutputDifference]:
        """Of the model exactly as it is."""
        with load(self._source, **self._options) as model:
            actual = model.run(self._feeds)
        expected = self._expected(self._source, self._feeds)
        return [compare(name, actual[name], expected[name], self._tolerance) for name in actual]

    def first_departure(self, departed: Sequence[str] = ()) -> Culprit | None:
        """The first node that is at fault, or else the first that magnifies earlier differences.

        `departed` names the model's outputs that are known to depart.
        """
        proto = onnx.ModelProto.FromString(bytes(self._source.data))
        makers = {name: node for node in proto.graph.node for name in node.output if name}
        outputs = [output.name for output in proto.graph.output]
        names = _ancestry(makers, departed or outputs)
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in outputs)
        source = dataclasses.replace(self._source, data=memoryview(proto.SerializeToString()))
        expected = self._expected(source, self._feeds)
        functions = {(function.domain, function.name) for function in proto.functions}

        def culprit(name: str, actual: Mapping[str, Any], only_when_fused: bool) -> Culprit:
            node = makers[name]
            inputs = [compare(each, actual[each], expected[each]) for each in _reads(node) if each in makers]
            return Culprit(
                Origin(node.name or node.output[0], node.op_type),
                compare(name, actual[name], expected[name], self._tolerance),
                only_when_fused,
                self._verdict(proto, node, name, actual, expected),
                max((each.error for each in inputs), default=0),
                (node.domain, node.op_type) in functions or any(a.HasField("g") for a in node.attribute),
            )

        with load(source, **self._options) as model:
            actual = model.run(self._feeds, names)
            departing = {name: makers[name] for name in names if self._departs(name, actual, expected)}
            muted, magnifier = _muted_noise(departing, outputs), None
            # All that follows a magnifier departs, and a real fault may hide there.
            for suspect in (culprit(name, actual, False) for name in departing if name not in muted):
                if suspect.verdict is not Verdict.MAGNIFIES:
                    return suspect
                magnifier = magnifier or suspect
            if magnifier:
                return magnifier
            # A tensor that is asked for alone is computed with all the fusions that lead up to it.
            suspects, found = [name for name in names if name in departed][:1], {}
            while suspects:
                probe = suspects[len(suspects) // 2]
                ancestry = _ancestry(makers, [probe])
                if probe not in muted and self._departs(
                    probe, alone := model.run(self._feeds, [probe]), expected
                ):
                    found, suspects = alone, ancestry[:-1]
                else:
                    cleared = set(ancestry)
                    suspects = [name for name in suspects if name not in cleared]
            if not found:
                return None
            (name,) = found
            for each in makers.keys() & _reads(makers[name]):
                found |= model.run(self._feeds, [each])
        return culprit(name, found, True)

    def _departs(self, name: str, actual: Mapping[str, Any], expected: Mapping[str, Any]) -> bool:
        return bool(compare(name, actual[name], expected[name], self._tolerance).departure)

    def _verdict(
        self,
        proto: onnx.ModelProto,
        node: onnx.NodeProto,
        name: str,
        actual: Mapping[str, Any],
        expected: Mapping[str, Any],
    ) -> Verdict:
        """Gives each runtime the other's inputs to `node`, and compares the output `name`."""
        ours, theirs = (
            {each: values[each] for each in _reads(node) if each in values}
            for values in (ChainMap(actual, self._feeds), ChainMap(expected, self._feeds))  # type: ignore[arg-type]
        )
        alone = _model_of(proto, node, name, theirs)
        if alone is None:
            return Verdict.UNKNOWN
        source = dataclasses.replace(self._source, data=memoryview(alone.SerializeToString()))
        try:
            with load(source, **self._options) as model:
                rerun = model.run(theirs)
            # Both runtimes may carry 16-bit floats from node to node unrounded, so that what they show as
            # a node's inputs is not quite what it read.
            is_narrow = any("float16" in str(getattr(value, "dtype", "")) for value in theirs.values())
            if self._departs(name, rerun, self._expected(source, theirs) if is_narrow else expected):
                return Verdict.DEPARTS_ALONE
            if not is_narrow and self._departs(name, actual, self._expected(source, ours)):
                return Verdict.DEPARTS_IN_PLACE
        except TallowError:
            return Verdict.UNKNOWN
        return Verdict.MAGNIFIES

    def _expected(self, source: ModelSource, feeds: dict[str, Any]) -> dict[str, Any]:
        if self._oracle == REFERENCES:
            with np.errstate(all="ignore"):
                program: Any = open_program(source)
                return Interpreter().run(program, feeds)
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        try:
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.log_severity_level = 4
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            if source.path:
                key = "session.model_external_initializers_file_folder_path"
                options.add_session_config_entry(key, str(source.path.parent))
            if source.external and hasattr(options, "add_external_initializers_from_files_in_memory"):
                # It would refuse to follow the links of a hub cache.
                files = list(source.external.values())
                sizes = list(map(len, files))
                options.add_external_initializers_from_files_in_memory(list(source.external), files, sizes)
            session = onnxruntime.InferenceSession(bytes(source.data), options, ["CPUExecutionProvider"])
            names = [output.name for output in session.get_outputs()]
            return dict(zip(names, session.run(None, feeds), strict=True))
        except Exception as error:  # Its errors share no base.
            remedy = f"compare with the NumPy references: --against {REFERENCES}"
            raise OracleError(f"onnxruntime can't run this model: {error}", remedy=remedy) from error


def _model_of(
    proto: onnx.ModelProto, node: onnx.NodeProto, output: str, feeds: Mapping[str, Any]
) -> onnx.ModelProto | None:
    """One of `proto`'s nodes with the weights that it reads, if its inputs are tensors or sequences."""
    inputs = []
    for name, value in feeds.items():
        is_sequence = isinstance(value, list) and len(value) > 0
        example = value[0] if is_sequence else value
        if not isinstance(example, np.ndarray):
            return None
        declare = helper.make_tensor_sequence_value_info if is_sequence else helper.make_tensor_value_info
        inputs.append(declare(name, helper.np_dtype_to_tensor_dtype(example.dtype), None))
    stored = set(_reads(node)) - set(feeds)
    graph = helper.make_graph(
        [node],
        "alone",
        inputs,
        [onnx.ValueInfoProto(name=output)],
        [each for each in proto.graph.initializer if each.name in stored],
        sparse_initializer=[each for each in proto.graph.sparse_initializer if each.values.name in stored],
    )
    ir_version = max(proto.ir_version, 4)  # Before that, every initializer had to be an input too.
    return helper.make_model(
        graph, ir_version=ir_version, opset_imports=proto.opset_import, functions=proto.functions
    )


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
