"""The node tests of the installed `onnx` package."""

import functools
import warnings
from typing import NamedTuple

import numpy as np
import onnx

RANDOM_OPS = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}


class NodeCase(NamedTuple):
    name: str
    model: bytes
    calls: list  # (feeds, expected outputs)
    rtol: float
    atol: float
    is_random: bool


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return list(map(_plain, value))
    return None if value is None else np.asarray(value)


def _converted(case):
    graph = case.model.graph
    calls = [
        (
            {info.name: _plain(value) for info, value in zip(graph.input, given, strict=False)},
            _plain(list(wanted)),
        )
        for given, wanted in case.data_sets
    ]
    is_random = "training_dropout" in case.name or any(node.op_type in RANDOM_OPS for node in graph.node)
    return NodeCase(case.name, case.model.SerializeToString(), calls, case.rtol, case.atol, is_random)


@functools.cache
def node_cases():
    """Making them takes seconds, so it is left until a test needs them."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(map(_converted, collect_testcases(None)), key=lambda case: case.name)
