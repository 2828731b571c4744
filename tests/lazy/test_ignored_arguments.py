"""An argument takes effect, or else the program hears that it did not."""

import collections
import dataclasses
import types

import numpy as np
import pytest

import tallow
from tallow import nn

F = nn.functional
pytestmark = pytest.mark.filterwarnings("error")

FUNCTIONS = ["relu", "relu6", "leaky_relu", "elu", "silu", "mish", "hardswish", "hardsigmoid"]
LAYERS = ["ReLU", "ReLU6", "LeakyReLU", "ELU", "SiLU", "Mish", "Hardswish", "Hardsigmoid", "Tanh"]
IN_PLACE = {name: lambda x, name=name: getattr(F, name)(x, inplace=True) for name in FUNCTIONS}
IN_PLACE |= {name: getattr(nn, name)(inplace=True) for name in LAYERS}
IN_PLACE["on a view"] = lambda x: F.relu(x.reshape(1, 2)[:, :1], inplace=True)
IN_PLACE["compiled"] = tallow.compile(nn.ReLU(inplace=True))


@pytest.mark.parametrize("activation", IN_PLACE.values(), ids=IN_PLACE)
def test_in_place_is_quiet_until_the_input_is_read_again(activation):
    for _ in range(2):
        x = tallow.tensor([-1.0, 2.0])
        earlier = x * 2
        assert (activation(x) + earlier).shape[-1] == 2 and earlier.tolist() == [-2, 4]
        with pytest.warns(UserWarning, match=r"inplace=True at .*\.py:\d+ and still has") as caught:
            assert x.tolist() == [-1, 2]
        assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    "read",
    [lambda x: x.numpy(), np.asarray, lambda x: x + 1, lambda x: tallow.ones(1) + x, tallow.compile(abs)],
)
def test_every_way_to_read_the_input_warns(read):
    F.relu(x := tallow.ones(1), inplace=True)
    with pytest.warns(UserWarning, match="old values"):
        read(x)


@tallow.compile
def returns_its_input(x):
    F.relu(x, inplace=True)
    return x


class WithoutInit(nn.Module):
    pass


@pytest.mark.parametrize(
    "call, message",
    [
        (returns_its_input, "old values"),
        (lambda x: F.relu(np.ones(1), inplace=True), "does not change a ndarray"),
        (lambda x: F.pad(x, (1, 1, 1, 1), "reflect", 5), "value=5 has no effect"),
        (lambda x: F.interpolate(x, 3, align_corners=True), "align_corners=True has no effect"),
        (lambda x: F.interpolate(x, 3, mode="area", antialias=True), "antialias=True has no effect"),
        (lambda x: tallow.zeros((2,), "int32", dtype="float32"), "dtype='float32' has no effect"),
        (lambda x: WithoutInit(weights=nn.Weights.fresh()), "WithoutInit has no __init__"),
        (lambda x: tallow.eval(types.SimpleNamespace(y=x + 1)), "SimpleNamespace are not evaluated"),
        (lambda x: tallow.timeit(int, warmup=0, repeat=1, seconds=9), "seconds has no effect"),
        (tallow.compile(nn.Sequential(tallow.compile(abs, winograd=False))), "winograd=False, which has no"),
        (tallow.compile(tallow.compile(abs, threads=1), threads=2), "threads=1, which has no"),
    ],
)
def test_an_argument_without_effect_warns(call, message):
    with pytest.warns(UserWarning, match=message) as caught:
        call(tallow.ones(1, 1, 2, 2))
    assert caught[0].filename == __file__


def test_softplus_has_pytorchs_arguments():
    x = np.float32([-1, 0.2, 1])
    expected = np.where(2 * x > 1, x, np.log1p(np.exp(2 * x)) / 2)
    np.testing.assert_allclose(nn.Softplus(beta=2, threshold=1)(x), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "holder",
    [
        lambda y: (each for each in [y]),
        lambda y: {"y": y}.values(),
        lambda y: {y},
        lambda y: collections.deque([[y]]),
        lambda y: collections.UserDict(y=y),
        dataclasses.make_dataclass("Result", ["y"]),
    ],
)
def test_eval_finds_a_tensor_in_any_container(holder):
    tallow.eval(holder(y := tallow.tensor([1.0]) + 1))
    assert y.is_ready()
