import sys

import pytest

from frontends.onnx import fuzzer, seeds
from frontends.onnx.models import on_tallow


def test_the_seeds_written_here_run():
    for name, model, feeds in (*seeds.microsoft_seeds(), *seeds.rare_seeds()):
        assert on_tallow(model, feeds)[0].size, name


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
def test_mutated_models_raise_nothing_but_tallow_errors():
    outcomes, findings = fuzzer.fuzz(700, 600, grace=8, seeds=seeds.make_seeds(graphs=40))
    assert not findings, "\n".join(f"case {number}: {detail}" for number, detail in findings.items())
    assert min(outcomes[each] for each in ("ran", "refused at load", "refused at run")) > 20
