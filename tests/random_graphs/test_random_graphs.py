import numpy as np
import onnx
import pytest

from random_graphs.comparing import Setup, compare
from random_graphs.drafts import THEME_SEEDS
from random_graphs.generating import generate
from random_graphs.shrinking import shrink
from tallow.ir.scalar_ops import SCALAR_OPS
from tallow.targets.cpu.isa import available_isas

ISAS = [isa.name for isa in available_isas()]


@pytest.mark.parametrize("theme", range(12))
def test_native_results_match_the_references(theme):
    setup = Setup(isa=ISAS[theme % len(ISAS)], threads=3 if theme % 4 == 3 else 1)
    for seed in range(theme * THEME_SEEDS, theme * THEME_SEEDS + 10):
        case = generate(seed)
        if difference := compare(case, setup):
            case, difference = shrink(case, difference, setup)
            pytest.fail(f"seed {seed}, {setup}: {difference.detail}\n{case}")


def test_graphs_are_valid_and_follow_from_their_seed():
    for seed in range(0, 40 * THEME_SEEDS, THEME_SEEDS):
        model = generate(seed).model()
        onnx.checker.check_model(model, full_check=True)
        assert model == generate(seed).model()


def test_a_planted_fault_is_found_and_shrunk(monkeypatch):
    def has_tanh(case):
        is_single = all(case.tensors[name].dtype == np.float32 for name in case.feeds[0])
        return (
            is_single
            and len(case.nodes) > 5
            and any(node.op_type == "Tanh" and node.name in case.outputs for node in case.nodes)
        )

    case = next(filter(has_tanh, map(generate, range(0, 10**6, 7))))
    monkeypatch.setitem(SCALAR_OPS, "tanh", lambda x: np.tanh(x) * 1.001)
    small, difference = shrink(case, compare(case, Setup()), Setup())
    assert difference.kind == "wrong output"
    assert [node.op_type for node in small.nodes] == ["Tanh"]
