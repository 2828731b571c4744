"""The layers of neural networks, with PyTorch's meanings."""

from __future__ import annotations

from typing import Any

from tallow.ir.graph import Value
from tallow.ir.guards import equal
from tallow.ir.sizes import Dim, product
from tallow.ir.types import FLOAT16, FLOAT32
from tallow.lazy.recipes.arithmetic import widened
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.compose import activations, arithmetic, interpolation, norms, resize, windows
from tallow.ops.compose import attention as attending
from tallow.ops.compose.windows import Window


def _floats(g: GraphBuilder, x: Value, *weights: Value | None) -> list[Any]:
    """All in the dtype that the layer computes in. Integers and a mix of widths are usually mistakes."""
    wide = [each and widened(g, each) for each in (x, *weights)]
    wanted = next(
        (weight.dtype for weight in wide[1:] if weight), x.dtype if x.dtype.kind == "f" else FLOAT32
    )
    wanted = FLOAT32 if wanted == FLOAT16 or wanted.kind != "f" else wanted
    if any(each.dtype != wanted for each in wide if each):
        found = ", ".join(dict.fromkeys(weight.dtype.name for weight in weights if weight))
        cause = f"the input is {x.dtype}" + (f", and the weights are {found}" if found else "")
        raise g.facts.error(cause, f"convert with .astype({wanted.name!r})")
    return wide


def _batched(g: GraphBuilder, x: Value, space: int) -> Value:
    """PyTorch's layers also take one sample without a batch axis."""
    if x.rank not in (space + 1, space + 2):
        names = {1: "length", 2: "height, width"}.get(space, "*space")
        raise g.facts.error(f"the input has {x.rank} axes", f"give it as [batch, channels, {names}]")
    return g.with_rank(x, space + 2)


def _like(g: GraphBuilder, x: Value, result: Value) -> Value:
    return g.cast(g.reshape(result, result.shape[result.rank - x.rank :]), x.dtype)


def _window_of(g: GraphBuilder, weight: Value, space: int) -> tuple[int, ...]:
    if weight.rank != space + 2:
        raise g.facts.error(f"the weights have {weight.rank} axes", f"give them {space + 2}")
    return tuple(g.facts.concrete(size) for size in weight.shape[2:])


def conv(
    g: GraphBuilder, name: str, geometry: tuple[Any, ...], x: Value, weight: Value, bias: Value | None
) -> Value:
    strides, padding, dilations, groups = geometry
    image, weight, bias = _floats(g, _batched(g, x, len(strides)), weight, bias)
    window = Window(_window_of(g, weight, len(strides)), strides, dilations, padding, padding)
    if padding == "same":
        window = window.padded_by([span - 1 for span in window.spans])
    return _like(g, x, windows.conv(g, image, weight, bias, window, groups))


def conv_transpose2d(
    g: GraphBuilder, geometry: tuple[Any, ...], x: Value, weight: Value, bias: Value | None
) -> Value:
    strides, padding, extra, dilations, groups = geometry
    image, weight, bias = _floats(g, _batched(g, x, 2), weight, bias)
    after = tuple(amount - more for amount, more in zip(padding, extra, strict=True))
    window = Window(_window_of(g, weight, 2), strides, dilations, padding, after)
    if bias:
        outputs = g.facts.concrete(weight.shape[1]) * groups
        g.facts.require(
            equal(bias.type.size, outputs), "the bias {} does not fit {} outputs", bias.shape, outputs
        )
    return _like(g, x, windows.conv_transpose(g, image, weight, bias, window, groups))


def pool(g: GraphBuilder, name: str, window: Window, ceil_mode: bool, count_padding: bool, x: Value) -> Value:
    kind: Any = "max" if name.startswith("max") else "mean"
    image = _batched(g, x, len(window.sizes))
    image = widened(g, image) if kind == "max" and x.dtype.kind != "b" else _floats(g, image)[0]
    return _like(g, x, windows.pool(g, kind, image, window, ceil_mode=ceil_mode, count_padding=count_padding))


def adaptive_avg_pool(g: GraphBuilder, x: Value, *sizes: Dim | None) -> Value:
    """None keeps an axis as it is."""
    (y,) = _floats(g, _batched(g, x, len(sizes)))
    wanted = {axis: size for axis, size in enumerate(sizes, 2) if size is not None}
    return _like(g, x, interpolation.adaptive_avg_pool(g, y, wanted))


def interpolate(
    g: GraphBuilder, method: resize.Method, factors: tuple[float, ...] | None, x: Value, *sizes: Dim
) -> Value:
    y = x if method.mode == "nearest" else _floats(g, x)[0]
    return g.cast(interpolation.interpolate(g, y, method, sizes, factors or ()), x.dtype)


def shuffle(g: GraphBuilder, name: str, block: int, x: Value) -> Value:
    if x.rank > 4:
        shuffled = shuffle(g, name, block, g.reshape(x, (product(x.shape[:-3]), *x.shape[-3:])))
        return g.reshape(shuffled, (*x.shape[:-3], *shuffled.shape[1:]))
    image = _batched(g, x, 2)
    if name == "pixel_unshuffle":
        return _like(g, x, windows.space_to_depth(g, image, block, channels_first=True))
    channels = g.facts.concrete(image.shape[1])
    if channels % block**2:
        cause = f"{channels} channels don't fill blocks of {block}x{block}"
        raise g.facts.error(cause, f"give a multiple of {block**2} channels")
    image = g.reshape(image, (image.shape[0], channels, *image.shape[2:]))
    return _like(g, x, windows.depth_to_space(g, image, block, channels_first=True))


def linear(g: GraphBuilder, x: Value, weight: Value, bias: Value | None) -> Value:
    if weight.rank != 2 or not x.rank:
        cause = f"can't apply weights of {weight.rank} axes to an input of {x.rank}"
        raise g.facts.error(cause, "give weights as [outputs, inputs], and an input as [..., inputs]")
    cause = "the input has {} features (shape {}), but the layer takes {}"
    g.facts.require(equal(x.shape[-1], weight.shape[1]), cause, x.shape[-1], x.shape, weight.shape[1])
    wide, weight, bias = _floats(g, x, weight, bias)
    product = arithmetic.matmul(g, wide, g.transpose(weight, (1, 0)))
    return g.cast(arithmetic.add(g, product, bias), x.dtype)


def _has_channels(g: GraphBuilder, x: Value) -> None:
    if x.rank < 2:
        raise g.facts.error(f"the input has {x.rank} axes", "give it as [batch, channels, ...]")


def prelu(g: GraphBuilder, x: Value, slopes: Value) -> Value:
    wide, slopes = _floats(g, x, slopes)
    if g.facts.decide(equal(slopes.type.size, 1)):
        return g.cast(activations.leaky_relu(g, wide, g.reshape(slopes, ())), x.dtype)
    _has_channels(g, x)
    cause = "the input has {} channels (shape {}), but the layer takes {}"
    g.facts.require(equal(x.shape[1], slopes.type.size), cause, x.shape[1], x.shape, slopes.type.size)
    return g.cast(activations.leaky_relu(g, wide, arithmetic.along(g, slopes, 1, x.rank)), x.dtype)


def batch_norm(g: GraphBuilder, epsilon: float, x: Value, *statistics: Value | None) -> Value:
    _has_channels(g, x)
    wide, mean, variance, scale, bias = _floats(g, x, *statistics)
    scale, bias = scale or constant(1, wide.dtype), bias or constant(0, wide.dtype)
    return g.cast(norms.batch_norm(g, wide, scale, bias, mean, variance, epsilon), x.dtype)


def group_norm(g: GraphBuilder, groups: int, epsilon: float, x: Value, *affine: Value | None) -> Value:
    _has_channels(g, x)
    wide, scale, bias = _floats(g, x, *affine)
    return g.cast(norms.group_norm(g, wide, groups, scale, bias, epsilon), x.dtype)


def layer_norm(
    g: GraphBuilder, name: str, epsilon: float, x: Value, scale: Value | None, bias: Value | None, *shape: Dim
) -> Value:
    cause, remedy = "the shape {} does not end in {}", "normalise the last axes, at the sizes that they have"
    for each in filter(None, (x, scale, bias)):
        if each.rank < len(shape):
            raise g.facts.error(
                cause.format(*(list(g.facts.hint(part)) for part in (each.shape, shape))), remedy
            )
        for own, size in zip(each.shape[::-1], shape[::-1], strict=False):
            g.facts.require(equal(own, size), cause, each.shape, shape, remedy=remedy)
    wide, scale, bias = _floats(g, x, scale, bias)
    axes = range(x.rank - len(shape), x.rank)
    return g.cast(
        norms.layer_norm(g, wide, axes, scale, bias, epsilon, centered=name == "layer_norm"), x.dtype
    )


def attention(
    g: GraphBuilder, options: tuple[Any, ...], q: Value, k: Value, v: Value, *masks: Value
) -> Value:
    """The weights in place of the output if `options` ask for them."""
    scale, is_causal, result = options
    dtype, (q, k, v) = q.dtype, (widened(g, x) for x in (q, k, v))
    found = attending.attention(
        g, q, k, v, masks, scale=scale, diagonal=0 if is_causal else None, result=result
    )
    return g.cast(found, dtype)
