import sys

import pytest

from onnx_import import fuzzer


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
def test_mutated_models_raise_nothing_but_tallow_errors():
    outcomes, findings = fuzzer.fuzz(0, 800, grace=8)
    assert not findings, "\n".join(f"case {number}: {detail}" for number, detail in findings.items())
    assert min(outcomes[each] for each in ("ran", "refused at load", "refused at run")) > 30
