"""Rules that add convolutions, pools, products, and the blocks that networks make of them."""

import numpy as np

from random_graphs import arithmetic, movement
from random_graphs.drafts import FLOAT32, broadcast, replaced, require

# Size, stride and dilation along one axis.
WINDOWS = [(3, 1, 1)] * 4 + [(1, 1, 1)] * 3 + [(3, 2, 1), (1, 2, 1), (2, 2, 1), (5, 1, 1), (7, 2, 1)]
WINDOWS += [(3, 1, 2), (2, 1, 1), (4, 4, 1), (5, 3, 2), (4, 2, 1)]


def _image(g, rank=None):
    rank = rank or g.favourite("image rank", [4] * 6 + [3, 3, 5])
    dtype = None if g.chance(0.05) else FLOAT32
    return g.pick(lambda x: x.is_float and x.fixed(1) and x.sizes[1:].all(), rank, dtype)


def _window(g, x, topic, window=None):
    """Each is a column with a row for every spatial axis."""
    rows = [window or g.favourite(topic, WINDOWS)] * (x.rank - 2)
    if not window and g.chance(0.1):
        rows[0] = g.favourite(topic, WINDOWS)
    size, stride, dilation = np.array(rows).T[:, :, None]
    return size, stride, dilation, (size - 1) * dilation + 1


def _attributes(**columns):
    return {name: column.ravel().tolist() for name, column in columns.items()}


def _padding(g, reach, same=False):
    if same or g.chance(0.65):
        return np.stack([reach // 2, (reach - 1) // 2])
    return g.numbers.integers(0, reach, (2, *reach.shape)) * g.chance(0.6)


def _convolve(g, x, outputs=None, window=None, groups=None):
    channels = x.fixed(1)
    size, stride, dilation, reach = _window(g, x, "convolution", window)
    if groups is None:
        groups = g.choice([1, 1, 1, channels, *[n for n in (2, 3) if channels % n == 0][:1]])
    if outputs is None:
        outputs = g.channels() if groups == 1 else g.choice([channels, channels, 2 * channels, groups])
    attributes = _attributes(strides=stride, dilations=dilation)
    if not window and dilation.max() == 1 and g.chance(0.1):
        attributes["auto_pad"], extent = g.choice(["SAME_UPPER", "SAME_LOWER"]), -(-x.sizes[2:] // stride)
    else:
        pads = _padding(g, reach, same=bool(window))
        attributes["pads"], extent = pads.ravel().tolist(), (x.sizes[2:] + pads.sum(0) - reach) // stride + 1
    require((extent > 0).all())
    scale = (channels // groups * size.prod()) ** -0.5
    operands = [g.weights([outputs, channels // groups, *size.ravel()], x.dtype, scale)]
    operands += [g.weights([outputs], x.dtype)] * g.chance(0.7)
    shape = [x.sizes[0], outputs, *extent]
    return g.add("Conv", [x, *operands], shape, group=groups, rounds=True, **attributes)


def _finish(g, y):
    if y.rank > 1 and y.fixed(1) and g.chance(0.25):
        y = arithmetic.batch_norm(g, y)
    return arithmetic.activation(g, y) if g.chance(0.5) else y


def convolution(g):
    _finish(g, _convolve(g, _image(g)))


def transposed_convolution(g):
    x = _image(g)
    size, stride, dilation, reach = _window(g, x, "transposed")
    channels = x.fixed(1)
    groups = g.choice([1, 1, channels, 2 - channels % 2])
    each = g.channels() if groups == 1 else g.randint(1, 2)
    pads, extra = _padding(g, reach), g.numbers.integers(0, stride)
    extent = (x.sizes[2:] - 1) * stride + reach - pads.sum(0) + extra
    require((extent > 0).all())
    operands = [g.weights([channels, each, *size.ravel()], x.dtype, (channels / groups) ** -0.5)]
    operands += [g.weights([each * groups], x.dtype)] * g.chance(0.5)
    attributes = _attributes(strides=stride, dilations=dilation, pads=pads, output_padding=extra)
    shape = [x.sizes[0], each * groups, *extent]
    _finish(g, g.add("ConvTranspose", [x, *operands], shape, group=groups, rounds=True, **attributes))


def pool(g):
    x, op = _image(g), g.favourite("pool", ["MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool"])
    size, stride, dilation, reach = _window(g, x, "pool window")
    pads, ceil = np.minimum(_padding(g, reach), size - 1), g.chance(0.25)
    room = x.sizes[2:] + pads.sum(0) - reach
    require((room >= 0).all() and (x.sizes[2:] >= dilation).all())
    extent = (room + (stride - 1) * ceil) // stride + 1
    require(((extent - 1) * stride < x.sizes[2:] + pads[0]).all())  # Every window holds a pixel.
    attributes = _attributes(kernel_shape=size, strides=stride, dilations=dilation, pads=pads)
    if op == "AveragePool":
        attributes["count_include_pad"] = g.randint(0, 1)
    g.add(op, [x], [*x.sizes[:2], *extent], ceil_mode=int(ceil), rounds=op != "MaxPool", **attributes)


def _global_pool(g, x, op="GlobalAveragePool"):
    return g.add(op, [x], [*x.sizes[:2]] + [1] * (x.rank - 2), rounds=True)


def global_pool(g):
    _global_pool(g, _image(g), g.choice(["GlobalAveragePool", "GlobalMaxPool"]))


def _resize(g, x, factors, **attributes):
    scales = np.array([1, 1, *factors], np.float32)
    shape = np.floor(x.sizes * scales[:, None])
    require(shape[2:].all())
    return g.add("Resize", [x, None, g.constant(scales, FLOAT32)], shape, rounds=True, **attributes)


def resize(g):
    x = _image(g, 4)
    factors = [g.choice([2, 2, 3, 0.5, 1.5, 1, 0.75]) for _ in range(2)]
    mode = g.choice(["nearest", "nearest", "linear", "cubic"])
    transform = g.choice(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"])
    _resize(g, x, factors, mode=mode, coordinate_transformation_mode=transform)


def matmul(g):
    x = g.pick(lambda x: x.rank and x.sizes[-1].all(), dtype=FLOAT32 if g.chance(0.9) else None)
    require(x.is_float or x.dtype in (np.int32, np.int64))
    depth, scale = x.sizes[-1], x.sizes[-1].max() ** -0.5
    style = g.choice(["weights"] * 4 + ["left", "batched", "vector"])
    if style == "vector":
        operands, shape = [x, g.weights([depth], x.dtype, scale)], x.sizes[:-1]
    elif style == "weights" or x.rank == 1:
        width = g.channels()
        operands, shape = [x, g.weights([depth, width], x.dtype, scale)], [*x.sizes[:-1], width]
    elif style == "left":
        height = g.size()
        operands, shape = [g.weights([height, x.sizes[-2]], x.dtype, 0.3), x], replaced(x, x.rank - 2, height)
    else:
        batch, width = [size if g.chance(0.7) else 1 for size in x.sizes[:-2]], g.size()
        operands, shape = [x, g.weights([*batch, depth, width], x.dtype, scale)], [*x.sizes[:-1], width]
    y = g.add("MatMul", operands, shape, rounds=True)
    if y.is_float and g.chance(0.5):
        _finish(g, g.add("Add", [y, g.weights(y.sizes[-1:], y.dtype)]))


def gemm(g):
    x, flip_a, flip_b = g.pick(rank=2, dtype=FLOAT32), g.chance(0.2), g.chance(0.5)
    (height, depth), width = x.sizes[:: -1 if flip_a else 1], g.channels()
    weights = g.weights([width, depth] if flip_b else [depth, width], scale=max(depth.max(), 1) ** -0.5)
    bias = g.weights(g.choice([[width], [], [height, 1], [height, width]]))
    options = {"transA": int(flip_a), "transB": int(flip_b), "alpha": g.choice([1.0, 1.0, 0.5])}
    _finish(g, g.add("Gemm", [x, weights, bias], [height, width], rounds=True, **options))


def attention(g):
    x = g.pick(lambda x: x.sizes.all() and x.fixed(2), rank=3, dtype=FLOAT32)
    batch, length, depth = x.sizes
    heads, width = g.randint(1, 3), g.favourite("head width", [4, 7, 16, 32], 1)

    def project(order):
        weights = g.weights([depth, heads * width], scale=depth[0] ** -0.5)
        y = g.add("MatMul", [x, weights], [batch, length, heads * width], rounds=True, private=True)
        y = movement.reshaped(g, y, [batch, length, heads, width])
        return g.add("Transpose", [y], y.sizes[order], perm=order)

    query, key, value = project([0, 2, 1, 3]), project([0, 2, 3, 1]), project([0, 2, 1, 3])
    scores = g.add("MatMul", [query, key], [batch, heads, length, length])
    scores = g.add(g.choice(["Mul", "Div"]), [scores, g.constant(0.7, FLOAT32)])
    if g.chance(0.6):
        scores = g.add("Add", [scores, g.weights(g.choice([[batch, 1, 1, length], [length, length]]))])
    mixed = g.add("MatMul", [g.add("Softmax", [scores]), value], value.sizes)
    mixed = g.add("Transpose", [mixed], mixed.sizes[[0, 2, 1, 3]], perm=[0, 2, 1, 3])
    movement.reshaped(g, mixed, [batch, length, heads * width])


def residual_block(g):
    x = _image(g, 4)
    if g.chance(0.5):
        y = _finish(g, _convolve(g, x, window=(3, 1, 1), groups=1))
    else:
        y = _finish(g, _convolve(g, x, window=(1, 1, 1), groups=1))
        window = g.favourite("depthwise", [(3, 1, 1), (3, 2, 1), (5, 1, 1)])
        y = _finish(g, _convolve(g, y, y.fixed(1), window, groups=y.fixed(1)))
    y = _convolve(g, y, x.fixed(1), (1, 1, 1), groups=1)
    if (shape := broadcast(x, y)) is not None:
        _finish(g, g.add("Add", g.sample([x, y], 2), shape))


def dense_block(g):
    parts = [joined := _image(g, 4)]
    for _ in range(g.randint(1, 3)):
        parts.append(_finish(g, _convolve(g, joined, window=(3, 1, 1), groups=1)))
        joined = g.add("Concat", parts, replaced(joined, 1, sum(part.sizes[1] for part in parts)), axis=1)


def rescaling_block(g):
    x = _image(g, 4)
    if g.chance(0.5):
        x = _resize(g, x, [2, 2], coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    y = _finish(g, _convolve(g, x, window=(3, 1, 1), groups=1))
    if y.sizes[2:].min() > 1 and g.chance(0.6):
        g.add("MaxPool", [y], [*y.sizes[:2], *y.sizes[2:] // 2], kernel_shape=[2, 2], strides=[2, 2])


def squeeze_and_excite(g):
    x = _image(g, 4)
    gate = _convolve(g, _global_pool(g, x), x.fixed(1), (1, 1, 1), groups=1)
    g.add("Mul", [x, g.add("HardSigmoid", [gate])])


RULES = [convolution] * 4 + [pool, matmul] * 2 + [transposed_convolution, global_pool, resize, gemm]
RULES += [attention, residual_block, dense_block, rescaling_block, squeeze_and_excite]
