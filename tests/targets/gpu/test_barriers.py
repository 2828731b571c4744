"""lavapipe runs a workgroup's threads in order from barrier to barrier, which hides half of all races.

With the threads numbered backwards it shows the other half.
"""

import itertools

import pytest
from kernel_checks import conv, whole

from tallow.ops.compose.attention import attention
from tallow.ops.linear import MatMul
from tallow.ops.reductions import Softmax
from tallow.targets.gpu.codegen.builder import Builder
from tallow.targets.gpu.tiles import Tile
from targets.gpu.checks import Check
from targets.gpu.test_packed import packed_matmul
from targets.gpu.test_state import attend_to_all, write_twice

SEEDS = itertools.count()
CASES = {
    "matmul": (lambda g, a, b: g.apply(MatMul(), a, b), (16, 96), (96, 16)),
    "winograd": (lambda g, x: conv(g, x, 16), (1, 16, 16, 16)),
    "transpose": (lambda g, x: g.transpose(x, (1, 0)), (32, 32)),
    "softmax": (lambda g, x: g.apply(Softmax(1), g.pointwise(lambda x, y: x * y, x, x)), (1, 1000)),
    "attention": (attention, (1, 32, 8), (1, 96, 8), (1, 96, 8)),
    "gemv": (lambda g, x: packed_matmul(g, x, "q4_0", 5), (3, 1024)),
    "gemv without subgroups": (lambda g, x: packed_matmul(g, x, "q4_0", 5), (3, 1024)),
    "packed matmul": (lambda g, x: packed_matmul(g, x, "q4_0", 16), (16, 64)),
    "write rows": (write_twice, (21, 3), (40, 3)),
    "cached attention": (attend_to_all, (1, 2, 8), (1, 1, 600, 8), (1, 1, 600, 8)),
}


@pytest.fixture
def run_edited(monkeypatch, pretend):
    def run(name, *, backwards, without=None):
        """Returns how many barriers the kernels have."""
        without_subgroups = {"has_subgroups": False} if "without subgroups" in name else {}
        pretend("software", tile=Tile(16, 16, 16, 4, 4, 4), bandwidth=1e13, **without_subgroups)
        start, barrier, numbers = Builder.__init__, Builder.barrier, itertools.count()

        def renumbered(k, *arguments):
            start(k, *arguments)
            k.thread = k.threads - 1 - k.thread if backwards else k.thread

        with monkeypatch.context() as patch:
            patch.setattr(Builder, "__init__", renumbered)
            patch.setattr(Builder, "barrier", lambda k: next(numbers) == without or barrier(k))
            # Fresh numbers, since workgroup memory may still hold those of the last run.
            build, *shapes = CASES[name]
            check = Check(build, *shapes, atol=3e-4 if name == "winograd" or "gemv" in name else 1e-5)
            check.on(*(whole(*shape, seed=next(SEEDS)) for shape in shapes))
        assert name != "winograd" or "winograd input" in check.algorithms
        return next(numbers)

    return run


@pytest.mark.parametrize("name", CASES)
def test_results_do_not_depend_on_the_order_of_threads(run_edited, name):
    assert run_edited(name, backwards=False) == run_edited(name, backwards=True) > 0


@pytest.mark.parametrize(
    "name", ["matmul", "transpose", "gemv without subgroups", "write rows", "cached attention"]
)
def test_a_missing_barrier_would_show(gpu, run_edited, name):
    if "llvmpipe" not in gpu.description:
        pytest.skip("the order of a real GPU's threads is not known")
    for barrier in range(run_edited(name, backwards=False)):
        with pytest.raises(AssertionError, match="Not equal"):
            for backwards in (False, True):
                run_edited(name, backwards=backwards, without=barrier)
