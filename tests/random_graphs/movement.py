"""Rules that add views, joins and lookups."""

import numpy as np

from random_graphs.drafts import INT64, RUNS, replaced, require, sizes_of


def transpose(g):
    x = g.pick(lambda x: x.rank > 1)
    order = g.sample(range(x.rank), x.rank)
    if g.chance(0.4):
        order = g.choice([[0, *range(2, x.rank), 1], [0, x.rank - 1, *range(1, x.rank - 1)]])
    g.add("Transpose", [x], x.sizes[order], perm=order)


def _shape_tensor(g, x, shape):
    """`shape` as a tensor. What varies is read from the shape of `x` if it can be, as exporters do."""
    sizes = sizes_of(shape)
    if (sizes == sizes[:, :1]).all():
        return g.constant(sizes[:, 0])
    own, parts = g.add("Shape", [x], [x.rank], INT64, private=True), []
    for size in sizes:
        axes = np.flatnonzero((x.sizes == size).all(1))
        if len(axes):
            parts.append(g.add("Gather", [own, g.constant(axes[:1])], [1], private=True))
        elif (size == size[0]).all():
            parts.append(g.constant(size[:1]))
        else:
            parts.append(g.input([1], INT64, lambda shape, run, size=size: size[run : run + 1]))
    return g.add("Concat", parts, [len(parts)], axis=0, private=True)


def reshaped(g, x, shape):
    sizes = sizes_of(shape)
    varying = (sizes != sizes[:, :1]).any(1)
    if varying.sum() == 1 and sizes.all():
        return g.add("Reshape", [x, g.constant(np.where(varying, -1, sizes[:, 0]))], shape)
    return g.add("Reshape", [x, _shape_tensor(g, x, shape)], shape, allowzero=1)


def reshape(g):
    x = g.pick()
    shape = list(x.sizes)
    for _ in range(g.randint(1, 2)):
        require(shape)
        axis = g.randrange(len(shape))
        factors = [factor for factor in (2, 3, 4) if not (shape[axis] % factor).any()]
        if factors and g.chance(0.5):
            factor = np.full(RUNS, g.choice(factors))
            shape[axis : axis + 1] = g.sample([factor, shape[axis] // factor], 2)
        else:
            stop = axis + g.randint(2, 3)
            shape[axis:stop] = [np.prod(shape[axis:stop], 0)]
    reshaped(g, x, shape)


def squeeze(g):
    x = g.pick()
    ones = [axis for axis in range(x.rank) if x.fixed(axis) == 1]
    if ones and g.chance(0.6):
        axis = g.choice(ones)
        g.add("Squeeze", [x, g.constant([axis])], np.delete(x.sizes, axis, 0))
    elif g.chance(0.6):
        axis = g.randint(0, x.rank)
        g.add("Unsqueeze", [x, g.constant([axis])], np.insert(x.sizes, axis, 1, 0))
    else:
        axis = g.randint(0, x.rank)
        g.add("Flatten", [x], [x.sizes[:axis].prod(0), x.sizes[axis:].prod(0)], axis=axis)


def slice_(g):
    x = g.pick(lambda x: x.rank)
    shape, rows = list(x.sizes), []
    for axis in g.sample(range(x.rank), g.randint(1, min(x.rank, 2))):
        step = g.choice([1, 1, 1, 2, 3, -1, -2])
        start, stop = g.choice([0, 0, 1, 2, -3]), g.choice([2**62, 2**62, -1, 3, 5])
        if step < 0:
            start, stop = g.choice([-1, 2**62, 3]), g.choice([-(2**62), 0])
        shape[axis] = [len(range(size)[start:stop:step]) for size in x.sizes[axis]]
        require(all(shape[axis]) or g.chance(0.15))
        rows.append((start, stop, axis, step))
    g.add("Slice", [x, *map(g.constant, zip(*rows, strict=True))], shape)


def split(g):
    x = g.pick()
    axis, written = g.axis(x)
    require((x.fixed(axis) or 0) > 1)
    cuts = sorted(g.sample(range(1, x.fixed(axis)), min(x.fixed(axis) - 1, g.randint(1, 2))))
    lengths = np.diff([0, *cuts, x.fixed(axis)])
    g.add_many("Split", [x, g.constant(lengths)], [replaced(x, axis, n) for n in lengths], axis=written)


def concat(g):
    x = g.pick()
    axis, written = g.axis(x)
    around = np.delete(x.sizes, axis, 0)
    fitting = [
        y
        for y in g.pool
        if (y.dtype, y.rank) == (x.dtype, x.rank) and (np.delete(y.sizes, axis, 0) == around).all()
    ]
    parts = [x]
    for _ in range(g.randint(1, 3)):
        is_new = g.chance(0.25)
        parts.append(g.weights(replaced(x, axis, g.size()), x.dtype) if is_new else g.choice(fitting))
    g.shuffle(parts)
    g.add("Concat", parts, replaced(x, axis, sum(part.sizes[axis] for part in parts)), axis=written)


def pad(g):
    x = g.pick(lambda x: x.rank)
    mode = g.choice(["constant", "constant", "constant", "reflect", "edge", "wrap"])
    amounts = np.zeros((2, x.rank), np.int64)
    for axis in range(2, x.rank) if x.rank > 2 and g.chance(0.6) else g.sample(range(x.rank), 1):
        amounts[:, axis] = [g.randint(-1 if mode == "constant" else 0, 2) for _ in range(2)]
        require(x.sizes[axis].min() > (-amounts[:, axis].clip(None, 0).sum() if mode == "constant" else 2))
    fill = [g.constant(1, x.dtype)] if mode == "constant" and g.chance(0.3) else []
    g.add("Pad", [x, g.constant(amounts.ravel()), *fill], x.sizes + amounts.sum(0)[:, None], mode=mode)


def expand(g):
    x = g.pick()
    shape = [g.size() if x.fixed(axis) == 1 else size for axis, size in enumerate(x.sizes)]
    shape = [2] * g.chance(0.3) + shape
    g.add("Expand", [x, _shape_tensor(g, x, shape)], shape)


def tile(g):
    x = g.pick(lambda x: x.rank)
    counts = np.array([g.choice([1, 1, 2, 3]) for _ in range(x.rank)])
    g.add("Tile", [x, g.constant(counts)], x.sizes * counts[:, None])


def _indices(g, shape, limits):
    dtype = np.dtype(g.favourite("indices", ["int32", "int64"], 1))
    require(limits.all())
    sizes = sizes_of(shape)
    if g.chance(0.5) and (sizes == sizes[:, :1]).all():
        return g.constant(g.numbers.integers(-limits.min(), limits.min(), tuple(sizes[:, 0])), dtype)
    return g.input(shape, dtype, lambda shape, run: g.numbers.integers(-limits[run], limits[run], shape))


def gather(g):
    x = g.pick()
    axis, written = g.axis(x)
    indices = _indices(g, [g.size() for _ in range(g.choice([0, 1, 1, 2]))], x.sizes[axis])
    g.add("Gather", [x, indices], [*x.sizes[:axis], *indices.sizes, *x.sizes[axis + 1 :]], axis=written)


def gather_elements(g):
    x = g.pick()
    axis, written = g.axis(x)
    indices = _indices(g, replaced(x, axis, g.size()), x.sizes[axis])
    g.add("GatherElements", [x, indices], indices.sizes, axis=written)


def triangle(g):
    x = g.pick(lambda x: x.rank > 1)
    g.add("Trilu", [x, g.constant(g.randint(-2, 2))], upper=g.randint(0, 1))


def shuffle_pixels(g):
    x, block = g.pick(rank=4), g.choice([2, 2, 3])
    n, c, h, w = x.sizes
    if not (c % block**2).any():
        shape = [n, c // block**2, h * block, w * block]
        g.add("DepthToSpace", [x], shape, blocksize=block, mode=g.choice(["DCR", "CRD"]))
    else:
        require(not (x.sizes[2:] % block).any())
        g.add("SpaceToDepth", [x], [n, c * block**2, h // block, w // block], blocksize=block)


RULES = [transpose, reshape, concat, slice_] * 2
RULES += [squeeze, split, pad, expand, tile, gather, gather_elements, triangle, shuffle_pixels]
