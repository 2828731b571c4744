import sys

import pytest

from frontends.onnx import fuzzer
from frontends.pytorch.mutations import make_seeds


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
def test_mutated_archives_raise_nothing_but_tallow_errors():
    pytest.importorskip("torch")
    outcomes, findings = fuzzer.fuzz(0, 80, grace=8, seeds=make_seeds(2))
    assert not findings, "\n".join(f"case {number}: {detail}" for number, detail in findings.items())
    assert min(outcomes[each] for each in ("ran", "refused at load")) > 5
