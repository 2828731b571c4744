import gc
import os
import subprocess
import sys
import tomllib
import warnings
import weakref
from pathlib import Path

import pytest

import tallow

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from frontends.pytorch.programs import PROGRAMS, assert_same, pair  # noqa: E402

from tallow.dynamo import backend  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:tallow leaves")


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    backend._warned.clear()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def compiled(function, **options):
    return torch.compile(function, backend=backend.compile_graph, **options)


def network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(2), nn.Linear(9, 40)
    ).eval()


def packings(function, *inputs):
    before = tallow.stats().weights_packed
    return function(*inputs), tallow.stats().weights_packed - before


@pytest.mark.parametrize(
    "function", [*PROGRAMS[:4], *(pytest.param(f, marks=pytest.mark.slow) for f in PROGRAMS[4:])]
)
def test_programs(function):
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        ours = compiled(function, fullgraph=True, dynamic=True)
        for inputs in (pair(4, 1), pair(5, -1)):
            assert_same(ours(*inputs), function(*inputs))


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module[4].weight.mul_(2),
        lambda module: module[4].weight[3, 5].add_(9),
        lambda module: module[4].weight.data.mul_(2),
        lambda module: module[0].weight.detach().numpy().fill(0.1),
        lambda module: module[1].running_var.fill_(4),
        lambda module: setattr(module[4].weight, "data", torch.randn(40, 9)),
        lambda module: setattr(module[4], "weight", nn.Parameter(torch.randn(40, 9))),
        lambda module: module.load_state_dict(network().state_dict()),
        lambda module: module.load_state_dict(network().state_dict(), assign=True),
    ],
)
def test_weights_are_packed_once_and_again_when_they_change(change):
    module, x = network(), torch.randn(2, 3, 5, 5)
    ours = compiled(module)
    ours(x)
    assert packings(ours, x)[1] == 0
    change(module)
    assert_same(ours(x), module(x))
    assert packings(ours, x)[1] == 0


def test_weights_that_change_on_every_call_stop_costing_plans():
    module, x = nn.Linear(9, 40), torch.randn(2, 9)
    ours, before = compiled(module), tallow.stats().plans
    for _ in range(10):
        module.weight.add_(1)
        assert_same(ours(x), module(x))
    assert tallow.stats().plans - before <= 4
    assert sum(packings(ours, x)[1] for _ in range(backend._FIRST_PATIENCE)) > 0  # Now that they rest.


def test_modules_that_share_a_graph_keep_their_own_weights_until_they_die():
    ours, modules, x = (
        compiled(lambda module, x: module(x)),
        [nn.Linear(9, 40) for _ in range(3)],
        torch.randn(2, 9),
    )
    for index in (0, 1, 2, 0, 1, 2):
        assert_same(ours(modules[index], x), modules[index](x))
    assert packings(ours, modules[1], x)[1] == 0
    storage = weakref.ref(modules.pop().weight.untyped_storage())
    gc.collect()
    assert storage() is None


def test_arguments_and_buffers_are_changed_in_place():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(6))

        def forward(self, x, y):
            self.total += x[0]
            y[:, 1:].mul_(2)
            torch.add(x, 1, out=x)
            return y[0], self.total + x

    module, reference = Counting(), Counting()
    ours = compiled(module, fullgraph=True)
    for _ in range(3):
        given, copies = pair(3), pair(3)
        results = ours(*given)
        assert_same((results, given, module.total), (reference(*copies), copies, reference.total))
        assert results[0].data_ptr() == given[1].data_ptr()


def test_an_argument_whose_shape_changes_in_place():
    def function(x, y):
        return x.unsqueeze_(0) + y

    given, copies = pair(3), pair(3)
    assert_same((compiled(function)(*given), given), (function(*copies), copies))


def test_arguments_that_overlap():
    def function(x, y):
        x.add_(1)
        return y * 2

    ours = compiled(function)
    for shift in (4, 1):
        a, b = torch.arange(8.0), torch.arange(8.0)
        assert_same((ours(a[:4], a[shift:][:4]), a), (function(b[:4], b[shift:][:4]), b))


def test_outputs_alias_as_in_eager():
    def function(x, y):
        z = x + y
        return z, z[1:, ::2], z.t(), z.clone(), x.clone(), x.view(-1), y, torch.ones(3), z.expand(2, -1, -1)

    ours, given = compiled(function), pair(3)
    for _ in range(2):
        copies = tuple(x.clone() for x in given)
        actual, expected = ours(*given), function(*copies)
        assert [y.stride() for y in actual] == [y.stride() for y in expected]
        for position in (0, 4, 5, 7):
            actual[position].add_(1), expected[position].add_(1)
        assert_same((actual, given), (expected, copies))


def test_strides_and_dtypes_are_eagers():
    module = nn.Conv2d(3, 4, 3)

    def function(x):
        y = module(x)
        return (
            y,
            y.transpose(1, 3) * 2,
            y.bfloat16() * 2,
            y.argmax(1),
            y > 0,
            x.double().sum(),
            x.shape[2] * 2,
        )

    ours = compiled(function)
    last = torch.randn(2, 3, 6, 7).contiguous(memory_format=torch.channels_last)
    for x in (last, torch.randn(2, 3, 12, 7)[:, :, ::2]):
        actual, expected = ours(x), function(x)
        torch.testing.assert_close(actual, expected, check_stride=True, rtol=1e-2, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_floats(dtype):
    module, x = network().to(dtype), torch.randn(2, 3, 5, 5, dtype=dtype)
    torch.testing.assert_close(compiled(module)(x), module(x), rtol=0.03, atol=0.03)


def test_inference_mode_and_autocast():
    with torch.inference_mode(), torch.autocast("cpu"):
        module, x = network(), torch.randn(2, 3, 5, 5)
        torch.testing.assert_close(compiled(module)(x), module(x), rtol=0.03, atol=0.03)


def test_graph_breaks_and_gradient_modes():
    def function(x, y):
        with torch.no_grad():
            z = x + y
            z = z * 2 if z.sum() > 0 else z - 1
        return z.relu()

    ours = compiled(function)
    with torch.enable_grad():
        for shift in (3, -3):
            assert_same(ours(*pair(3, shift)), function(*pair(3, shift)))
            assert torch.is_grad_enabled()


def test_what_we_lack_runs_in_pytorch_and_the_profile_names_it():
    def function(x, y):
        spectrum = torch.fft.rfft(x.relu() + 1)
        z = y.clone()
        z[0].abs_().lgamma_()
        return (
            (spectrum * spectrum).abs().exp2().log(),
            torch.linalg.inv(y @ y.t()) * 2,
            z,
            F.huber_loss(x, y),
        )

    ours, (x, y) = compiled(function, fullgraph=True), pair(3)
    assert_same(ours(x / 99 - 9, y), function(x / 99 - 9, y))
    with tallow.profile() as profile:
        ours(x, y)
    assert all(op in str(profile) for op in ("fft_rfft", "linalg_inv", "lgamma_"))


def test_training_layers_keep_their_effects():
    module, reference, x = nn.BatchNorm1d(6), nn.BatchNorm1d(6), pair(5)[0]
    assert_same((compiled(module)(x), module.state_dict()), (reference(x), reference.state_dict()))
    dropped = compiled(nn.Dropout())
    assert not torch.equal(dropped(torch.ones(99)), dropped(torch.ones(99)))


def test_gradients_are_left_to_pytorch_with_one_warning():
    module, x = nn.Linear(6, 2), pair(3)[0]
    ours = compiled(module)
    with torch.enable_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (3, 2, 3):
            module.zero_grad()
            ours(x[:rows]).sum().backward()
    assert ["needs gradients" in str(each.message) for each in caught if "tallow" in str(each.message)] == [
        True
    ]
    assert_same(module.weight.grad[0], x.sum(0))
    assert packings(ours, x)[1] > 0


def test_a_graph_that_we_cannot_follow_is_left_to_pytorch():
    def function(x, y):
        return (x + y)[1:, 1:].as_strided((2, 2), (1, 3)) * 2

    given, copies = pair(3), pair(3)
    with pytest.warns(UserWarning, match="tallow leaves"):
        assert_same((compiled(function)(*given), given), (function(*copies), copies))


def test_a_scan_runs_in_pytorch_between_our_segments():
    from torch._higher_order_ops import associative_scan

    ours = compiled(lambda x, y: associative_scan(lambda a, b: a + b, x * y, 0, combine_mode="generic") + 1)
    assert_same(ours(*pair(5)), torch.mul(*pair(5)).cumsum(0) + 1)


def test_a_graph_of_views_alone():
    x = pair(3)[0]
    assert compiled(lambda x: x.t()[1:])(x).data_ptr() == x[0, 1].data_ptr()


def test_errors_are_pytorchs():
    ours = compiled(nn.Embedding(5, 3))
    for index in (5, -1):
        with pytest.raises(IndexError):
            ours(torch.tensor([0, index]))
    with pytest.raises(Exception, match="'thread' is not an option"):
        compiled(nn.ReLU(), options={"thread": 1})(torch.ones(1))


def test_it_follows_pytorchs_thread_count(monkeypatch):
    counts, plan, before = [], backend._Plan, torch.get_num_threads()
    monkeypatch.setattr(backend, "_Plan", lambda *given: counts.append(given[-1].threads) or plan(*given))
    ours = compiled(nn.Linear(6, 2))
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            ours(pair(3)[0])
    finally:
        torch.set_num_threads(before)
    assert counts == [1, 2]


def test_the_entry_point_names_the_back_end():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["entry-points"]["torch_dynamo_backends"] == {"tallow": f"{backend.__name__}:compile_graph"}


@pytest.mark.slow
def test_a_second_process_compiles_no_kernel(tmp_path):
    code = """
import torch
module = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.GELU())
with torch.no_grad():
    torch.compile(module, backend="tallow")(torch.randn(1, 3, 9, 9))
import tallow
print(tallow.stats().kernels_compiled)
"""
    environment = os.environ | {"TALLOW_CACHE_DIR": str(tmp_path)}
    first, second = (
        int(subprocess.check_output([sys.executable, "-c", code], env=environment)) for _ in range(2)
    )
    assert first > 0 == second
