"""A graph while rules add to it."""

import random

import numpy as np
from onnx import helper

from random_graphs.cases import Case, Tensor

RUNS = 2
FLOAT32, INT64, BOOL = np.dtype("float32"), np.dtype("int64"), np.dtype("bool")
OTHER_DTYPES = ["float16", "float64", "int8", "uint8", "int16", "int32", "int64", "uint32", "bool"]
CHANNELS = [1, 2, 3, 4, 5, 7, 8, 12, 15, 16, 17, 24, 31, 32, 33, 48, 64, 65, 96]
SIZES = [1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 16, 17]
MAX_ELEMENTS = 200_000
# Compiling costs more than all the rest, so this many seeds in a row draw on the same few ops, windows
# and channel counts. They then share most kernels, and each such theme digs deeper than a fair mix would.
THEME_SEEDS = 50


class Unsuitable(Exception):
    """The rule does not apply to the tensors that it drew."""


def require(condition):
    if not condition:
        raise Unsuitable


def sizes_of(shape):
    """Sizes for every run, from a list of ints and rows of other sizes."""
    sizes = np.empty((len(shape), RUNS), np.int64)
    for axis, size in enumerate(shape):
        sizes[axis] = size
    return sizes


class Draft(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.theme, self.numbers = seed // THEME_SEEDS, np.random.default_rng(seed)
        self.case = Case([], {}, {}, [{} for _ in range(RUNS)], [])
        self.pool = []  # What rules may read.
        self.is_symbolic = self.chance(0.6)

    def chance(self, probability):
        return self.random() < probability

    def favourites(self, topic, options, count):
        return random.Random(f"{self.theme} {topic}").sample(list(options), min(count, len(options)))

    def favourite(self, topic, options, count=2):
        return self.choice(self.favourites(topic, options, count))

    def channels(self):
        return self.favourite("channels", CHANNELS, 3)

    def size(self, options=SIZES):
        """One axis in every run."""
        if self.is_symbolic and self.chance(0.6):
            return [self.choice(options) for _ in range(RUNS)]
        return self.choice(options)

    def other_dtype(self):
        return np.dtype(self.favourite("dtypes", OTHER_DTYPES))

    def array(self, shape, dtype, scale=1.0):
        if dtype.kind == "f":
            return np.asarray(self.numbers.standard_normal(shape, np.float32) * np.float32(scale), dtype)
        low, high = (0, 2) if dtype.kind == "b" else (0 if dtype.kind == "u" else -9, 10)
        return np.asarray(self.numbers.integers(low, high, shape), dtype)

    def _declare(self, prefix, dtype, shape, exact):
        sizes = sizes_of(shape)
        require(len(sizes) <= 6 and (sizes >= 0).all() and sizes.clip(1).prod(0).max() <= MAX_ELEMENTS)
        tensor = Tensor(f"{prefix}{len(self.case.tensors)}", np.dtype(dtype), sizes, exact)
        self.case.tensors[tensor.name] = tensor
        return tensor

    def input(self, shape, dtype=FLOAT32, fill=None):
        """`fill(shape, run)` gives its contents, if they matter; such an input is for one reader only."""
        tensor = self._declare("x", dtype, shape, True)
        for run, feeds in enumerate(self.case.feeds):
            shape = tensor.shape(run)
            feeds[tensor.name] = np.asarray(fill(shape, run), dtype) if fill else self.array(shape, dtype)
        if not fill:
            self.pool.append(tensor)
        return tensor

    def constant(self, data, dtype=INT64):
        array = np.asarray(data, dtype)
        tensor = self._declare("c", dtype, array.shape, True)
        self.case.constants[tensor.name] = array
        return tensor

    def weights(self, shape, dtype=FLOAT32, scale=1.0):
        """Usually a constant, and now and then an input."""
        sizes = sizes_of(shape)
        require(sizes.prod(0).max() <= MAX_ELEMENTS)
        if (sizes != sizes[:, :1]).any() or self.chance(0.08):
            return self.input(sizes, dtype, lambda shape, run: self.array(shape, dtype, scale))
        return self.constant(self.array(tuple(sizes[:, 0]), dtype, scale), dtype)

    def fresh(self, rank=None, dtype=None):
        rank = self.choice([0, 1, 2, 2, 3, 3, 4, 4, 4, 4, 5]) if rank is None else rank
        shape = [self.size(SIZES[: 6 if rank > 4 else None]) for _ in range(rank)]
        if rank >= 3:
            shape[:2] = self.size([1, 1, 2, 3]), self.channels()
            if self.chance(0.1):
                shape[-1] = self.size(range(18, 70))
            if self.is_symbolic and self.chance(0.02):
                shape[0] = [2] * (RUNS - 1) + [0]
        elif rank and self.chance(0.5):
            shape[-1] = self.channels()
        return self.input(shape, dtype or (self.other_dtype() if self.chance(0.15) else FLOAT32))

    def pick(self, suits=lambda x: True, rank=None, dtype=None):
        """A tensor to read: mostly the latest that suits, so that chains form."""
        found = [x for x in self.pool if rank in (None, x.rank) and (dtype is None or x.dtype == dtype)]
        if found := list(filter(suits, found)):
            return found[-1] if self.chance(0.65) else self.choice(found)
        x = self.fresh(rank, dtype)
        require(suits(x))
        return x

    def partner(self, x, dtype=None, *, exact=False):
        """A tensor that broadcasts with `x`."""
        dtype = x.dtype if dtype is None else dtype
        found = [
            y for y in self.pool if y.dtype == dtype and y.exact >= exact and broadcast(x, y) is not None
        ]
        if found and self.chance(0.55):
            return self.choice(found)
        style = self.choice(["one", "channel", "channel", "last", "some", "all"])
        keeps = [
            {"one": False, "channel": axis == 1, "last": axis == x.rank - 1, "all": True}.get(
                style, self.chance(0.5)
            )
            for axis in range(x.rank)
        ]
        shape = [size if keep else 1 for size, keep in zip(x.sizes, keeps, strict=True)]
        leading = [*keeps, True].index(True)
        return self.weights(shape[self.randint(0, leading) :], dtype)

    def add(self, op, inputs, shape=None, dtype=None, *, rounds=False, private=False, **attributes):
        """A node whose output is like its first input unless told otherwise. Float results that it
        `rounds` are no longer exact, and other rules never see a `private` one."""
        shape = inputs[0].sizes if shape is None else shape
        return self.add_many(op, inputs, [shape], dtype, rounds=rounds, private=private, **attributes)[0]

    def add_many(self, op, inputs, shapes, dtype=None, *, rounds=False, private=False, **attributes):
        dtypes = (
            dtype if isinstance(dtype, list) else [inputs[0].dtype if dtype is None else dtype] * len(shapes)
        )
        exact = not rounds and all(x.exact for x in inputs if x)
        outputs = [
            self._declare("t", dtype, shape, exact or dtype.kind != "f")
            for dtype, shape in zip(dtypes, shapes, strict=True)
        ]
        names = [[x.name if x else "" for x in tensors] for tensors in (inputs, outputs)]
        self.case.nodes.append(helper.make_node(op, *names, outputs[0].name, **attributes))
        if not private:
            self.pool += outputs
        return outputs

    def axis(self, x):
        """An axis, and a way to write it."""
        require(x.rank)
        axis = 1 if x.rank > 2 and self.chance(0.3) else self.randrange(x.rank)
        return axis, self.choice([axis, axis - x.rank])

    def results(self):
        return [x.name for x in self.pool if x.name not in self.case.feeds[0]]

    def finish(self):
        *earlier, last = self.results()
        read = {name for node in self.case.nodes for name in node.input}
        outputs = [name for name in earlier if name not in read or self.chance(0.08)] + [last]
        return self.case._replace(outputs=outputs).pruned()


def broadcast(*tensors):
    """The sizes of the result, or None."""
    try:
        shapes = [np.broadcast_shapes(*(x.shape(run) for x in tensors)) for run in range(RUNS)]
    except ValueError:
        return None
    return np.array(shapes, np.int64).T


def replaced(x, axis, size):
    return [size if other == axis else sizes for other, sizes in enumerate(x.sizes)]
