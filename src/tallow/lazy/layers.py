"""The layers of neural networks as functions, with PyTorch's names and arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tallow.errors import InputError, ShapeError
from tallow.lazy import dtypes, in_place
from tallow.lazy.arguments import listed, one_of, per_axis, positive, real, shape_of, whole
from tallow.lazy.creation import as_tensor
from tallow.lazy.evaluation import freeze
from tallow.lazy.functions import together, where
from tallow.lazy.recipes import arithmetic, shapes
from tallow.lazy.recipes import layers as recipes
from tallow.lazy.recording import record
from tallow.lazy.sites import warn
from tallow.lazy.tensors import Tensor
from tallow.ops.compose.interpolation import method_of
from tallow.ops.compose.windows import Window

Sizes = int | Sequence[int]

PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_RESIZE_AXES = {
    "nearest": 0,
    "nearest-exact": 0,
    "area": 0,
    "linear": 1,
    "bilinear": 2,
    "bicubic": 2,
    "trilinear": 3,
}


def conv_geometry(space: int, stride: Any, padding: Any, dilation: Any, groups: Any) -> tuple[Any, ...]:
    strides = per_axis(stride, space, "the stride")
    if not isinstance(padding, str):
        padding = per_axis(padding, space, "the padding")
    elif one_of(padding, ("same", "valid"), "the padding") == "valid":
        padding = (0,) * space
    elif set(strides) != {1}:
        raise InputError("'same' padding needs a stride of 1", remedy="give the padding as numbers")
    return strides, padding, per_axis(dilation, space, "the dilation"), positive(groups, "groups")


def convolve(recipe: tuple[Any, ...], x: Any, weight: Any, bias: Any) -> Tensor:
    x, weight, bias = together(x, weight, bias)
    freeze(weight)
    return record(recipe, x, weight, bias)


def conv1d(
    input: Any, weight: Any, bias: Any = None, stride: Sizes = 1, padding: Sizes | str = 0,
    dilation: Sizes = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    geometry = conv_geometry(1, stride, padding, dilation, groups)
    return convolve((recipes.conv, "conv1d", geometry), input, weight, bias)


def conv2d(
    input: Any, weight: Any, bias: Any = None, stride: Sizes = 1, padding: Sizes | str = 0,
    dilation: Sizes = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    """[batch, channels, height, width] by [outputs, channels / groups, height, width].

    The weights are packed on first use, and stay packed for as long as that tensor lives.
    """
    geometry = conv_geometry(2, stride, padding, dilation, groups)
    return convolve((recipes.conv, "conv2d", geometry), input, weight, bias)


def conv_transpose2d(
    input: Any, weight: Any, bias: Any = None, stride: Sizes = 1, padding: Sizes = 0,
    output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1,
) -> Tensor:  # fmt: skip
    named = {"stride": stride, "padding": padding, "output_padding": output_padding, "dilation": dilation}
    geometry = (*(per_axis(value, 2, name) for name, value in named.items()), positive(groups, "groups"))
    return convolve((recipes.conv_transpose2d, geometry), input, weight, bias)


def _is_whole_image(x: Tensor, sizes: tuple[int, ...]) -> bool:
    """A trace that has read no size must hold for all of them."""
    is_sized = not x._tracing or x._tracing.read_sizes
    return (
        is_sized
        and x.dtype.kind == "f"
        and x.ndim - len(sizes) in (1, 2)
        and all(sizes)
        and x.shape[-len(sizes) :] == sizes
    )


def _pool(name: str, x: Any, sizes: Any, stride: Any, padding: Any, dilation: Any, *flags: bool) -> Tensor:
    space = int(name[-2])
    stride = sizes if stride is None or not listed(stride) else stride
    named = {"kernel_size": sizes, "stride": stride, "dilation": dilation}
    padding = per_axis(padding, space, "the padding")
    sizes, stride, dilation = (per_axis(value, space, what) for what, value in named.items())
    x = as_tensor(x)
    # A window that follows the image's size would compile a kernel for each.
    if not any(padding) and set(dilation) == {1} and min(stride) > 0 and _is_whole_image(x, sizes):
        return (x.max if name.startswith("max") else x.mean)(range(-space, 0), True)
    window = Window(sizes, stride, dilation, padding, padding)
    return record((recipes.pool, name, window, *map(bool, flags)), x)


def max_pool1d(
    input: Any, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:  # fmt: skip
    return _pool("max_pool1d", input, kernel_size, stride, padding, dilation, ceil_mode, False)


def max_pool2d(
    input: Any, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:  # fmt: skip
    return _pool("max_pool2d", input, kernel_size, stride, padding, dilation, ceil_mode, False)


def avg_pool1d(
    input: Any, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:  # fmt: skip
    return _pool("avg_pool1d", input, kernel_size, stride, padding, 1, ceil_mode, count_include_pad)


def avg_pool2d(
    input: Any, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:  # fmt: skip
    return _pool("avg_pool2d", input, kernel_size, stride, padding, 1, ceil_mode, count_include_pad)


def adaptive_avg_pool2d(input: Any, output_size: int | Sequence[int | None]) -> Tensor:
    """A size of None stays as it is."""
    sizes = [size if size is None else positive(size, "the output size") for size in listed(output_size)]
    if len(sizes) not in (1, 2):
        raise ShapeError(f"the output size is {sizes}", remedy="give one number, or 2")
    return record((recipes.adaptive_avg_pool,), as_tensor(input), sizes[0], sizes[-1])


def interpolate(
    input: Any, size: Sizes | None = None, scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest", align_corners: bool | None = None, antialias: bool = False,
) -> Tensor:  # fmt: skip
    """Resizes the axes after the first two, to `size` or by `scale_factor`."""
    x, axes = as_tensor(input), _RESIZE_AXES[one_of(mode, _RESIZE_AXES, "the mode")]
    space = x.ndim - 2
    if space < 1 or axes not in (0, space):
        remedy = f"give [batch, channels] and {axes or 'one or more'} further axes"
        raise ShapeError(f"can't resize {x.ndim} axes in the mode {mode!r}", remedy=remedy)
    if (size is None) == (scale_factor is None):
        raise InputError(
            "interpolate got both or neither of size and scale_factor", remedy="give one of them"
        )
    if antialias and align_corners:
        raise InputError("antialias with align_corners is not supported", remedy="leave one of them out")
    for name, is_given in (("align_corners", align_corners), ("antialias", antialias)):
        if is_given and not axes:
            warn(f"{name}=True has no effect in the mode {mode!r}; use 'bilinear' or 'bicubic'")
    factors = None if scale_factor is None else _factors(scale_factor, space)
    sizes = () if size is None else shape_of(per_axis(size, space, "the size"))
    if mode == "area":
        sizes = sizes or tuple(int(old * by) for old, by in zip(x.shape[2:], factors or (), strict=True))
        return record((recipes.adaptive_avg_pool,), x, *sizes)
    method = method_of(mode, align_corners=bool(align_corners), antialias=bool(antialias))
    return record((recipes.interpolate, method, factors), x, *sizes)


def _factors(given: Any, space: int) -> tuple[float, ...]:
    factors = tuple([real(factor, "scale_factor") for factor in listed(given)])
    if len(factors) not in (1, space) or not all(0 < factor < 2**31 for factor in factors):
        raise InputError(f"scale_factor is {given!r}", remedy=f"give one positive number, or {space}")
    return factors if len(factors) == space else factors * space


def pad(input: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`pad` is (before, after) for the last axis, then for the one before it. A negative amount crops."""
    x, widths = as_tensor(input), tuple([whole(width, "the padding") for width in listed(pad)])
    recipe = shapes.pad, "pad", PAD_MODES[one_of(mode, PAD_MODES, "the mode")]
    if value and mode != "constant":
        warn(f"value={value!r} has no effect in the mode {mode!r}; only 'constant' padding has a value")
    return record(recipe, x, dtypes.number(value or 0, x.dtype), *widths)


def pixel_shuffle(input: Any, upscale_factor: int) -> Tensor:
    return record(
        (recipes.shuffle, "pixel_shuffle", positive(upscale_factor, "the factor")), as_tensor(input)
    )


def pixel_unshuffle(input: Any, downscale_factor: int) -> Tensor:
    block = positive(downscale_factor, "the factor")
    return record((recipes.shuffle, "pixel_unshuffle", block), as_tensor(input))


def linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    return record((recipes.linear,), *together(input, weight, bias))


def embedding(input: Any, weight: Any) -> Tensor:
    indices, weight = together(input, weight)
    if indices.dtype.kind not in "iu":
        raise InputError(f"the indices are {indices.dtype}", remedy="give integers, such as token ids")
    result: Tensor = weight[indices]
    return result


def refuse_training(is_asked_for: Any, argument: str) -> None:
    if is_asked_for:
        raise InputError(f"{argument} is for training, and tallow only infers", remedy="leave it out")


def batch_norm(
    input: Any, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    refuse_training(training, "training=True")
    refuse_training(running_mean is None or running_var is None, "a batch norm without running statistics")
    return record(
        (recipes.batch_norm, real(eps, "eps")), *together(input, running_mean, running_var, weight, bias)
    )


def group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    recipe = recipes.group_norm, positive(num_groups, "num_groups"), real(eps, "eps")
    return record(recipe, *together(input, weight, bias))


def _normalized(name: str, shape: Sizes, eps: float, *tensors: Any) -> Tensor:
    sizes = shape_of(shape)
    if not sizes:
        raise ShapeError("normalized_shape is empty", remedy="give the sizes of the last axes")
    x, weight, bias = together(*tensors)
    return record((recipes.layer_norm, name, real(eps, "eps")), x, weight, bias, *sizes)


def layer_norm(
    input: Any, normalized_shape: Sizes, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    return _normalized("layer_norm", normalized_shape, eps, input, weight, bias)


def rms_norm(input: Any, normalized_shape: Sizes, weight: Any = None, eps: float | None = None) -> Tensor:
    x, weight = together(input, weight)
    eps = (2**-52 if x.dtype == np.float64 else 2**-23) if eps is None else eps
    return _normalized("rms_norm", normalized_shape, eps, x, weight, None)


def scaled_dot_product_attention(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0, is_causal: bool = False,
    *, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    """Over [..., heads, length, size]. `key` and `value` may have fewer heads.

    A bool mask is true where a query sees a key, and a float mask is added to the scores.
    """
    refuse_training(dropout_p, "dropout_p")
    options = scale if scale is None else real(scale, "the scale"), bool(is_causal), "output"
    masks = [] if attn_mask is None else [attn_mask]
    return record((recipes.attention, options), *together(query, key, value, *masks))


def _activation(name: str, x: Any, *numbers: float) -> Tensor:
    x = as_tensor(x)
    dtype = dtypes.computed_in(np.exp, x.dtype)
    return record((arithmetic.activation, name), x, *[dtypes.number(number, dtype) for number in numbers])


def _perhaps_in_place(result: Tensor, name: str, input: Any, inplace: bool) -> Tensor:
    if inplace:
        in_place.mark(input, name)
    return result


def _plain(name: str) -> Callable[..., Tensor]:
    return lambda input, inplace=False: _perhaps_in_place(_activation(name, input), name, input, inplace)


silu, mish, hardswish, hardsigmoid = map(_plain, ("silu", "mish", "hard_swish", "hard_sigmoid"))


def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    x, beta, threshold = as_tensor(input), real(beta, "beta"), real(threshold, "threshold")
    if beta == 1 and threshold >= 20:  # From there on the two branches differ by under 3e-9.
        return _activation("softplus", x)
    return where(x * beta > threshold, x, _activation("softplus", x * beta) / beta)


def relu(input: Any, inplace: bool = False) -> Tensor:
    return _perhaps_in_place(as_tensor(input).relu(), "relu", input, inplace)


def leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return _perhaps_in_place(_activation("leaky_relu", input, negative_slope), "leaky_relu", input, inplace)


def elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _perhaps_in_place(_activation("elu", input, alpha), "elu", input, inplace)


def gelu(input: Any, approximate: str = "none") -> Tensor:
    is_exact = one_of(approximate, ("none", "tanh"), "approximate") == "none"
    return _activation("gelu" if is_exact else "gelu_tanh", input)


def _with_dim(input: Any, dim: int | None) -> tuple[Tensor, int]:
    """PyTorch's choice where none is given."""
    x = as_tensor(input)
    return x, int(x.ndim not in (1, 3)) if dim is None else dim


def softmax(input: Any, dim: int | None = None) -> Tensor:
    return Tensor.softmax(*_with_dim(input, dim))


def log_softmax(input: Any, dim: int | None = None) -> Tensor:
    return Tensor.log_softmax(*_with_dim(input, dim))


def relu6(input: Any, inplace: bool = False) -> Tensor:
    return _perhaps_in_place(as_tensor(input).clip(0, 6), "relu6", input, inplace)


def prelu(input: Any, weight: Any) -> Tensor:
    return record((recipes.prelu,), *together(input, weight))
