"""lavapipe runs a workgroup's threads in order from barrier to barrier, which hides half of all races.

With the threads numbered backwards it shows the other half.
"""

import itertools

import pytest
from kernel_checks import whole

from gpu.checks import Check
from tallow.ops.compose.attention import attention
from tallow.ops.linear import MatMul
from tallow.ops.reductions import Softmax
from tallow.targets.wgpu.profiles import SMALL_TILE, WIDTHS
from tallow.targets.wgpu.wgsl.builder import Shader

BARRIER = "workgroupBarrier();"
SEEDS = itertools.count()
CASES = {
    "tiled": (lambda g, a, b: g.apply(MatMul(), a, b), (32, 96), (96, 32)),
    "thin": (lambda g, a, b: g.apply(MatMul(), a, b), (1, 256), (256, 32)),
    "transpose": (lambda g, x: g.transpose(x, (1, 0)), (32, 32)),
    "softmax": (lambda g, x: g.apply(Softmax(1), g.pointwise(lambda x, y: x * y, x, x)), (1, 1000)),
    "attention": (attention, (1, 32, 8), (1, 96, 8), (1, 96, 8)),
}


def run_edited(monkeypatch, name, *, backwards, without=None):
    """Returns how many barriers the shader has."""
    finish, counts = Shader.finish, []

    def edited(shader):
        source = finish(shader)
        parts = source.text.split(BARRIER)
        counts.append(len(parts) - 1)
        text = parts[0] + "".join(BARRIER * (i != without) + part for i, part in enumerate(parts[1:]))
        if backwards:
            text = text.replace(") thread: u32", ") forwards: u32")
            text = text.replace("let group =", f"let thread = {shader.threads - 1}u - forwards; let group =")
        return source._replace(text=text)

    with monkeypatch.context() as patch:
        patch.setattr(Shader, "finish", edited)
        # Fresh numbers, since workgroup memory may still hold those of the last run.
        build, *shapes = CASES[name]
        Check(build, *shapes, atol=1e-5).on(*(whole(*shape, seed=next(SEEDS)) for shape in shapes))
    return max(counts)


@pytest.fixture(autouse=True)
def small_tile(pretend):
    pretend(tiles=(SMALL_TILE,) * len(WIDTHS), busy_groups=0)


@pytest.mark.parametrize("name", CASES)
def test_results_do_not_depend_on_the_order_of_threads(monkeypatch, name):
    assert run_edited(monkeypatch, name, backwards=False) == run_edited(monkeypatch, name, backwards=True) > 0


@pytest.mark.parametrize("name", [pytest.param("tiled", marks=pytest.mark.slow), "thin", "transpose"])
def test_a_missing_barrier_would_show(gpu, monkeypatch, name):
    if "llvmpipe" not in gpu.description:
        pytest.skip("only lavapipe's order of threads is known")
    for barrier in range(run_edited(monkeypatch, name, backwards=False)):
        with pytest.raises(AssertionError, match="Not equal"):
            for backwards in (False, True):
                run_edited(monkeypatch, name, backwards=backwards, without=barrier)
