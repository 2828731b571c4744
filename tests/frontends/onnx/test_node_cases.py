"""ONNX's own node tests, through `tallow.backend`. Each passes, or is in `expected_refusals.txt`."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import tallow
import tallow.backend
from frontends.onnx.node_cases import node_cases
from tallow.frontends.onnx.registry import NEWEST_OPSET

LINES = Path(__file__).with_name("expected_refusals.txt").read_text().splitlines()
EXPECTED_REFUSALS = {line for line in LINES if line and not line.startswith("#")}
PARTS = 4


def matches(got, wanted, case):
    if wanted is None or got is None:
        return got is wanted
    if isinstance(wanted, list):
        return len(got) == len(wanted) and all(map(matches, got, wanted, [case] * len(got)))
    if wanted.dtype.kind in "OU":
        return got.shape == wanted.shape and got.tolist() == wanted.tolist()
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return False
    if case.is_random or wanted.dtype.kind in "iub":
        return case.is_random or (got == wanted).all()
    rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
    return np.allclose(got.astype(np.float64), wanted.astype(np.float64), rtol, max(case.atol, 1e-6), True)


def outcome(case):
    try:
        prepared = tallow.backend.prepare(case.model, threads=1)
        results = [matches(prepared.run(feeds), wanted, case) for feeds, wanted in case.calls]
    except tallow.TallowError as error:
        return f"refused: {error}"
    return "passed" if all(results) else "wrong"


def is_known(case):
    """A later `onnx` brings tests for opsets that tallow refuses as a whole."""
    return all(each.version <= NEWEST_OPSET for each in onnx.load_from_string(case.model).opset_import)


@pytest.mark.parametrize("part", range(PARTS))
def test_node_cases(part):
    cases = node_cases()[part * len(node_cases()) // PARTS : (part + 1) * len(node_cases()) // PARTS]
    outcomes = {case.name: outcome(case) for case in cases if is_known(case)}
    assert len(outcomes) > 100
    failures = {name: result for name, result in outcomes.items() if result != "passed"}
    assert not [name for name, result in failures.items() if result == "wrong"]
    assert not {name: result for name, result in failures.items() if name not in EXPECTED_REFUSALS}
    assert not EXPECTED_REFUSALS & outcomes.keys() - failures.keys(), "these pass now: take them off the list"
