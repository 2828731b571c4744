"""Functions that take PyTorch's arguments, beside PyTorch on random ones: zero, negative and too large too.

Where PyTorch gives a result, tallow gives the same, and where PyTorch refuses, tallow refuses or warns.
`LENIENT` and `REFUSED` list the exceptions. TALLOW_TEST_CASES sets the number of cases for each function, and
TALLOW_TEST_DEVICE=cpu runs kernels in place of their NumPy references.
"""

import os
import random
import re
import warnings

import numpy as np
import pytest
from reference_device import REFERENCE

import tallow
from tallow import nn

torch = pytest.importorskip("torch")

COUNT = int(os.environ.get("TALLOW_TEST_CASES", 30))
DEVICE = os.environ.get("TALLOW_TEST_DEVICE", REFERENCE)


class Draw(random.Random):
    def pick(self, *choices):
        return self.choice(choices)

    def flag(self):
        return self.random() < 0.5

    def int(self, low, high):
        """Now and then a little outside the range."""
        return self.randint(low, high) if self.random() < 0.93 else self.pick(low - 1, low - 2, high + 3)

    def ints(self, count, low, high):
        return self.int(low, high) if self.flag() else tuple(self.int(low, high) for _ in range(count))

    def real(self):
        return self.pick(0.0, 1.0, -1.0, 2, -3, 0.3, -0.4, 25.0)

    def shape(self, rank, most=7):
        return tuple(self.randint(1, most) for _ in range(rank))

    def array(self, *shape):
        return np.random.default_rng(self.getrandbits(32)).standard_normal(shape, np.float32) * 3

    def any_array(self, lowest_rank=0):
        return self.array(*self.shape(self.randint(lowest_rank, 4), 4))

    def image(self, space, channels=None):
        batch = self.pick((), (1,), (2,))
        return self.array(*batch, channels or self.randint(1, 3), *self.shape(space, 9))

    def maybe(self, value):
        return value if self.flag() else None

    def axis(self, x):
        return self.int(-x.ndim, max(x.ndim - 1, 0))


def convolution(d, space):
    groups = d.pick(1, 1, 2)
    weight = d.array(2 * groups, 2, *d.shape(space, 3))
    padding = d.pick("same", "valid", *[d.ints(space, 0, 3)] * 4)
    geometry = d.ints(space, 1, 3), padding, d.ints(space, 1, 2), d.int(groups, groups)
    return d.image(space, 2 * groups), weight, d.maybe(d.array(d.pick(*[2 * groups] * 9, 1))), *geometry


def transposed(d):
    groups = d.pick(1, 1, 2)
    tensors = d.image(2, 2 * groups), d.array(2 * groups, 2, *d.shape(2, 4)), d.maybe(d.array(2 * groups))
    return *tensors, d.ints(2, 1, 3), d.ints(2, 0, 3), d.ints(2, 0, 1), d.int(groups, groups), d.ints(2, 1, 2)


def window(d, space):
    stride = d.pick(None, (), *[d.ints(space, 1, 4)] * 4)
    return d.image(space), d.ints(space, 1, 5), stride, d.ints(space, 0, d.pick(0, 1, 2))


def resizing(d):
    space = d.pick(1, 2, 2, 2, 3)
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][space - 1]
    mode = d.pick("nearest", "nearest-exact", "area", *smooth * 2)
    factors = [
        d.pick(1, 2, 3, 0.5, 1.1, 1.05, 2.1, 2.05, 0.99, 1 / 3, d.uniform(-0.2, 4)) for _ in range(space)
    ]
    target = d.pick((d.ints(space, 1, 14), None), (None, factors[0]), (None, tuple(factors)))
    corners = d.pick(None, False, True) if mode in smooth or d.random() < 0.1 else None
    antialias = d.random() < (0.3 if mode.startswith("bi") else 0.05)
    first = d.pick(*[d.randint(1, 9)] * 4, d.randint(50, 130))  # PyTorch has another kernel for small images.
    shape = first, *d.shape(space - 1, 9)
    # With antialias, PyTorch fills a result that is one pixel wide with its first value.
    width = shape[-1] * np.ravel(target[1])[-1] if target[0] is None else np.ravel(target[0])[-1]
    antialias = antialias and bool(width >= 2)
    return d.array(1, 2, *shape), *target, mode, corners, {"antialias": antialias}


def padding(d):
    space, mode = d.randint(1, 3), d.pick("constant", "reflect", "replicate", "circular")
    value = d.maybe(d.real()) if mode == "constant" or d.random() < 0.1 else None
    x, widths = d.image(space), [d.int(-2, 3) for _ in range(2 * space)]
    pairs = zip(x.shape[::-1], widths[::2], widths[1::2], strict=False)
    if mode == "circular" and any(max(*pair) > size + min(*pair, 0) for size, *pair in pairs):
        widths = [abs(width) for width in widths]  # PyTorch would read memory that it has not written.
    return x, widths, mode, value


def norm(d, count):
    x = d.any_array(1)
    shape = x.shape[-d.randint(1, x.ndim) :]
    return x, shape, *(d.maybe(d.array(*shape)) for _ in range(count)), d.pick(1e-5, 0.5, 30, -1e-3)


def batch_norm(d):
    x = d.array(2, channels := d.randint(1, 3), *d.shape(d.randint(0, 3), 3))
    statistics = [d.array(channels), d.array(channels) ** 2] if d.random() < 0.9 else [None, None]
    affine = [d.maybe(d.array(d.pick(*[channels] * 9, 1))) for _ in range(2)]
    return x, *statistics, *affine, False, d.real(), d.pick(1e-5, 0.5, 30)


def attention(d):
    heads, length, other = d.pick((2, 2), (4, 2), (2, 1)), d.randint(1, 4), d.randint(1, 4)
    tensors = d.array(2, heads[0], length, 3), d.array(2, heads[1], other, 3), d.array(2, heads[1], other, 2)
    mask = d.array(*d.pick((), (1,), (2, 1), (2, heads[0])), d.pick(length, 1), other)
    mask = d.pick(None, mask, mask > 0)
    options = {"scale": d.maybe(d.pick(0.0, 0.3, -0.4, 1)), "enable_gqa": True}
    return *tensors, mask, 0.0, mask is None and d.flag(), options


def on_axis(d, *more):
    return (x := d.any_array()), d.axis(x), *more


def shuffled(d, count):
    return d.sample(range(count), count)


def on_axes(d):
    x = d.any_array()
    return x, {"dim": d.pick(None, d.axis(x), (d.axis(x), d.axis(x)), ()), "keepdim": d.flag()}


FUNCTIONS = {
    "conv1d": lambda d: convolution(d, 1),
    "conv2d": lambda d: convolution(d, 2),
    "conv_transpose2d": transposed,
    "max_pool1d": lambda d: (*window(d, 1), d.ints(1, 1, 2), d.flag()),
    "max_pool2d": lambda d: (*window(d, 2), d.ints(2, 1, 2), d.flag()),
    "avg_pool1d": lambda d: (*window(d, 1), d.flag(), d.flag()),
    "avg_pool2d": lambda d: (*window(d, 2), d.flag(), d.flag()),
    "adaptive_avg_pool2d": lambda d: (d.image(2), d.pick(d.ints(2, 1, 11), (None, d.int(1, 11)))),
    "interpolate": resizing,
    "pad": padding,
    "pixel_shuffle": lambda d: (d.array(*d.shape(d.randint(0, 2), 2), d.pick(4, 9, 36), 2, 3), d.int(1, 3)),
    "pixel_unshuffle": lambda d: (d.array(*d.shape(d.randint(1, 3), 2), 6, d.pick(4, 6)), d.int(1, 3)),
    "linear": lambda d: (
        d.array(*d.shape(d.randint(0, 2)), 3), d.array(2, 3), d.maybe(d.array(*d.pick((2,), (1,), (), (3,))))
    ),
    "embedding": lambda d: (np.array([d.int(0, 4), d.int(0, 4)]), d.array(5, 2)),
    "batch_norm": batch_norm,
    "layer_norm": lambda d: norm(d, 2),
    "rms_norm": lambda d: norm(d, 1),
    "group_norm": lambda d: (
        d.array(2, 6, *d.shape(d.randint(0, 2))), d.int(1, 3), d.maybe(d.array(6)), d.maybe(d.array(6)), 0.5
    ),
    "scaled_dot_product_attention": attention,
    "leaky_relu": lambda d: (d.any_array(), d.real()),
    "elu": lambda d: (d.any_array(), d.real()),
    "softplus": lambda d: (d.any_array(), d.real(), d.real()),
    "gelu": lambda d: (d.any_array(), {"approximate": d.pick("none", "tanh", "fast")}),
    "prelu": lambda d: (d.array(*d.pick((), (3,), (2, 3), (2, 3, 4))), d.array(d.pick(1, 3, 4))),
    "softmax": lambda d: (x := d.any_array(), d.maybe(d.axis(x))),
    "log_softmax": lambda d: (x := d.any_array(), d.maybe(d.axis(x))),
    "tril": lambda d: (d.any_array(1), d.int(-4, 4)),
    "triu": lambda d: (d.any_array(1), d.int(-4, 4)),
    "concat": lambda d: ([x := d.any_array(), x], {"dim": d.axis(x)}),
    "stack": lambda d: ([x := d.any_array(), -x], {"dim": d.axis(x)}),
    "arange": lambda d: (d.real(), d.real(), d.real()),
}  # fmt: skip
METHODS = {
    **dict.fromkeys(["sum", "mean", "any", "all"], on_axes),
    **dict.fromkeys(["argmax", "argmin", "prod"], lambda d: on_axis(d, d.flag())),
    **dict.fromkeys(["unsqueeze", "squeeze"], on_axis),
    **dict.fromkeys(["flatten", "transpose", "swapaxes"], lambda d: (*(on := on_axis(d)), d.axis(on[0]))),
    "narrow": lambda d: on_axis(d, d.int(-3, 3), d.int(0, 2)),
    "unflatten": lambda d: on_axis(d, (d.int(-1, 2), d.int(-1, 2))),
    "flip": lambda d: (x := d.any_array(), [d.axis(x) for _ in range(d.randint(0, 2))]),
    "permute": lambda d: (x := d.any_array(), [a - d.flag() * x.ndim for a in shuffled(d, x.ndim)]),
    "reshape": lambda d: (d.array(2, 3, d.pick(0, 2)), [d.int(-1, 4) for _ in range(d.randint(1, 3))]),
    "broadcast_to": lambda d: (d.array(d.pick(1, 2), 1), [d.int(-1, 2) for _ in range(d.randint(1, 3))]),
    "chunk": lambda d: (x := d.any_array(), d.int(1, 4), d.axis(x)),
    "split": lambda d: (x := d.any_array(), d.ints(2, 1, 3), d.axis(x)),
    "clip": lambda d: (d.any_array(), d.real(), d.maybe(d.real())),
}  # fmt: skip

# By function, the errors of PyTorch's where tallow has an answer, and of tallow's where PyTorch has one.
LENIENT = {
    "conv_transpose2d": "negative|output padding must be smaller|too small",
    "pool": "half of",
    "interpolate": "sizes should be greater than 0|Anti-alias option is restricted|align_corners option",
    "pad": "more than once|should be less than|non-negative|too small|single memory|must match|doesn't match",
    "embedding": "out of range",  # A negative index counts from the end.
    "batch_norm": "should contain",  # One number serves all channels.
    "arange": "inconsistent with step sign",
}
REFUSED = {
    "": "there is no axis -?[01] among 0",
    "adaptive_avg_pool2d": "the output size is 0",
    "interpolate": "antialias with align_corners|scale_factor is .*-",
    "squeeze": "is not of size 1",
}


def is_listed(table, name, error):
    return any(part in name and re.search(pattern, str(error)) for part, pattern in table.items())


def outcome(library, convert, name, arguments):
    """The arrays that come of the call, or else its error or warning."""
    *positional, named = arguments if isinstance(arguments[-1], dict) else (*arguments, {})

    def converted(each):
        if isinstance(each, list):
            return [converted(item) for item in each]
        return convert(each) if isinstance(each, np.ndarray | np.float32) else each

    homes = [library.Tensor] if name in METHODS else [library.nn.functional, library]
    function = next(getattr(home, name) for home in homes if hasattr(home, name))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if library is tallow:
                warnings.simplefilter("error", UserWarning)
            result = function(*map(converted, positional), **named)
            return [each.numpy() for each in (result if isinstance(result, list | tuple) else [result])]
    except Exception as error:
        if library is tallow and not isinstance(error, tallow.TallowError | UserWarning):
            raise
        return error


def disagreement(name, arguments):
    theirs = outcome(torch, torch.tensor, name, arguments)
    ours = outcome(tallow, lambda array: tallow.tensor(array, device=DEVICE), name, arguments)
    if isinstance(theirs, Exception):
        return (
            "" if isinstance(ours, Exception) or is_listed(LENIENT, name, theirs) else f"accepted: {theirs}"
        )
    if isinstance(ours, Exception):
        return "" if is_listed(REFUSED, name, ours) else f"refused: {ours}"
    if name == "chunk":  # tallow adds empty parts to make up the count.
        ours = [each for each in ours if each.size]
    if [each.shape for each in ours] != [each.shape for each in theirs]:
        return f"shapes: {[each.shape for each in ours]}, not {[each.shape for each in theirs]}"
    for got, expected in zip(ours, theirs, strict=True):
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        if not np.allclose(got, expected, rtol=0, atol=3e-5 * scale, equal_nan=True):
            return "values"
    return ""


@pytest.mark.parametrize("name", FUNCTIONS | METHODS)
def test_random_arguments(name):
    count = COUNT * (5 if name in ("interpolate", "pad") else 1)
    for case in range(count):
        arguments = (FUNCTIONS | METHODS)[name](Draw(f"{name}{case}"))
        assert not disagreement(name, arguments), arguments


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_one_plan_follows_a_factor_that_leaves_some_sizes_as_they_were(mode):
    resize = tallow.compile(lambda x: tallow.interpolate(x, scale_factor=(2.1, 1.1), mode=mode))
    for shape in [(4, 4), (4, 30), (59, 4), (60, 4), (9, 9)]:
        x = Draw(0).array(1, 1, *shape)
        expected = torch.nn.functional.interpolate(torch.tensor(x), scale_factor=(2.1, 1.1), mode=mode)
        np.testing.assert_allclose(resize(x), expected, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_default_epsilon_follows_the_dtype(dtype):
    x = np.full((1, 4), 1e-4, dtype)
    expected = torch.nn.functional.rms_norm(torch.tensor(x), [4])
    np.testing.assert_allclose(
        nn.functional.rms_norm(tallow.tensor(x, device=REFERENCE), 4), expected, rtol=2e-3
    )
