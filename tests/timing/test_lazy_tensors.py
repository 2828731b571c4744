import numpy as np
import pytest

import tallow
from tallow import nn


@pytest.fixture
def square():
    return tallow.tensor(np.ones((24, 24), np.float32))


def test_timeit_evaluates_what_the_function_returns(square):
    made = []
    timing = tallow.timeit(lambda: made.append(square @ square) or {"y": made[-1:]}, warmup=1, repeat=3)
    assert [each.is_ready() for each in made] == [True] * 5 and "no work" not in str(timing)


@pytest.mark.parametrize("is_evaluated", [False, True])
@pytest.mark.parametrize(
    "use", [lambda y: y, lambda y: y.numpy(), tallow.eval], ids=["return", "read", "eval"]
)
def test_timeit_notices_a_result_that_was_already_there(square, use, is_evaluated):
    y = square @ square
    tallow.eval(*[y] * is_evaluated)
    assert "did no work" in str(tallow.timeit(lambda: use(y), warmup=0, repeat=2))
    assert "did no work" not in str(tallow.timeit(lambda: use(square @ square), warmup=0, repeat=2))


def test_timeit_notices_a_result_that_is_dropped(square):
    compiled = tallow.compile(lambda x: x @ x)
    for function in (lambda: [square @ square].clear(), lambda: [compiled(square)].clear(), lambda: square.T):
        assert "never evaluated" in str(tallow.timeit(function, warmup=0, repeat=2))


def test_making_a_tensor_is_work():
    for function in (lambda: tallow.tensor([1.0]), lambda: tallow.randn(3)):
        assert "no work" not in str(tallow.timeit(function, warmup=0, repeat=2))


def test_identical_blocks_are_each_charged_and_the_reader_is_not(square):
    body = nn.Sequential(*(nn.Linear(24, 24) for _ in range(4)))
    with tallow.profile() as report:
        x = square
        for index, block in enumerate(body):
            x = block(x)
            tallow.async_eval(x)
            if index == 2:
                x.numpy()
    blocks = {step.name.rpartition(".")[2]: step for step in report.steps if step.flops}
    assert list(blocks) == ["0", "1", "2", "3"]
    assert len({(step.site, step.flops, step.calls) for step in blocks.values()}) == 1
    assert [blocks["0"].site.file] == [__file__] and len(report.by_line) == 1


def test_a_loop_that_reads_each_result_is_found(square):
    with tallow.profile() as report:
        for _ in range(4):
            y = square @ square
            y.numpy()
    assert "reads back on every pass (4 times)" in str(report)
    assert {wait.site.line - wait.charged[0].line for wait in report.waits} == {1}


def test_an_expression_that_is_never_evaluated_is_found(square):
    with tallow.profile() as report:
        square @ square
    assert "No kernel ran" in report.findings[0]
