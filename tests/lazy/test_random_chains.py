"""Random chains of ops and views beside NumPy.

One seed picks the ops and another their sizes and numbers, so each chain meets the plans that it made at
other sizes. Values are small whole numbers, so that every result is exact.
"""

import operator
import random

import numpy as np
import pytest
from reference_device import REFERENCE

import tallow

DTYPES = ["float32"] * 5 + ["int32", "int64", "uint8", "int8", "bool", "float64", "float16"]
SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 17, 33]
BINARY = [
    "add",
    "sub",
    "mul",
    "add",
    "sub",
    "mul",
    "floordiv",
    "mod",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "and_",
    "or_",
    "xor",
]


class Chain:
    def __init__(self, structure, contents, device):
        self.pick, self.vary, self.device = random.Random(structure), random.Random(contents), device
        self.log = []
        self.pool = [self.leaf([self.size() for _ in range(self.pick.randint(0, 4))])]

    def size(self):
        return 0 if self.vary.random() < 0.02 else self.vary.choice(SIZES)

    def leaf(self, shape, dtype=None):
        values = np.random.default_rng(self.vary.getrandbits(32)).integers(-4, 5, shape)
        array = np.asarray(values).astype(dtype or self.pick.choice(DTYPES))
        self.log.append(f"leaf {array.dtype}{array.shape}")
        return array, tallow.tensor(array, device=self.device)

    def partner(self, a):
        kind = self.pick.randrange(4)
        if kind == 0:
            number = self.vary.randint(1, 3) * self.pick.choice([1, 0.5])
            return number, number
        if kind == 1:
            return self.vary.choice([pair for pair in self.pool if pair[0].shape == a.shape])
        shape = [1 if self.vary.random() < 0.25 else self.size() if size == 1 else size for size in a.shape]
        return self.leaf(shape[self.pick.randint(0, a.ndim) * (kind == 2) :])

    def binary(self, a, x):
        (b, y), name, order = self.partner(a), self.pick.choice(BINARY), self.pick.choice([1, -1])
        self.log.append(name)
        try:
            expected = getattr(operator, name)(*(a, b)[::order])
        except TypeError:
            with pytest.raises(tallow.InputError, match="is not defined for"):
                getattr(operator, name)(*(x, y)[::order])
            return a, x
        return expected, getattr(operator, name)(*(x, y)[::order])

    def extreme(self, a, x):
        (b, y), name = self.partner(a), self.pick.choice(["maximum", "minimum"])
        return getattr(np, name)(a, b), getattr(tallow, name)(x, y)

    def where(self, a, x):
        b, y = self.partner(a)
        return np.where(a > 0, a, b), tallow.where(x > 0, x, y)

    def astype(self, a, x):
        dtype = self.pick.choice(DTYPES)
        if a.dtype.kind == "f" and not ((a >= 0) & (a < 100)).all():  # Such casts are undefined.
            dtype = "float32"
        return a.astype(dtype), x.astype(dtype)

    def reduce(self, a, x):
        name, keep = (
            self.pick.choice(["sum", "sum", "max", "min", "any", "all", "argmax"]),
            self.pick.random() < 0.5,
        )
        axes = tuple(axis for axis in range(a.ndim) if self.pick.random() < 0.5)
        axes = (axes[0] if axes else None) if name == "argmax" else axes
        self.log.append(f"{name} {axes}")
        if (name == "sum" and a.dtype == np.float16) or (not a.size and name in ("max", "min", "argmax")):
            return a, x
        return getattr(a, name)(axes, keepdims=keep), getattr(x, name)(axes, keepdims=keep)

    def matmul(self, a, x):
        if not a.ndim:
            return a, x
        shape = [a.shape[-1], self.size()][: self.pick.randint(1, 2)]
        batch = list(a.shape[:-2]) if len(shape) == 2 and self.pick.random() < 0.5 else []
        b, y = self.leaf(batch + shape, self.pick.choice(["float32", "float32", "int32"]))
        return a @ b, x @ y

    def permute(self, a, x):
        order = self.pick.sample(range(a.ndim), a.ndim)
        return a.transpose(order), x.permute(order)

    def reshape(self, a, x):
        shape = list(a.shape)
        for _ in range(self.pick.randint(1, 3)):
            at, kind = self.vary.randint(0, len(shape)), self.pick.randrange(3)
            if kind == 0 and at < len(shape):
                part = self.vary.choice([n for n in range(1, shape[at] + 2) if shape[at] % n == 0])
                shape[at : at + 1] = part, shape[at] // part
            elif kind == 1:
                shape[at : at + 2] = [int(np.prod(shape[at : at + 2]))]
            else:
                self.vary.shuffle(shape)
        if a.size and shape and self.pick.random() < 0.5:
            shape[self.pick.randrange(len(shape))] = -1
        self.log.append(shape)
        return a.reshape(shape), x.reshape(shape)

    def broadcast(self, a, x):
        shape = [self.size()] * self.pick.randint(0, 1) + [self.size() if n == 1 else n for n in a.shape]
        return np.broadcast_to(a, shape), x.broadcast_to(shape)

    def index(self, a, x):
        key, count = [], self.vary.randint(1, 3)
        for size in a.shape[: self.pick.randint(0, a.ndim)]:
            kind = self.pick.randrange(8)
            bounds = [self.pick.choice([None, self.vary.randint(-size - 2, size + 2)]) for _ in range(2)]
            key += [None] * (self.pick.random() < 0.15)
            if kind == 0 and size:
                key.append(self.vary.randrange(-size, size))
            elif kind == 1 and size:
                key.append([self.vary.randrange(-size, size) for _ in range(count)])
            else:
                key.append(
                    slice(*bounds, self.pick.choice([None, None, 2, -1, -3])) if kind < 5 else slice(None)
                )
        self.log.append(key)
        return a[tuple(key)], x[tuple(key)]

    def join(self, a, x):
        if not a.ndim or self.pick.random() < 0.3:
            (b, y), axis = self.leaf(a.shape), self.pick.randint(0, a.ndim)
            return np.stack([a, b], axis), tallow.stack([x, y], axis)
        axis = self.pick.randrange(a.ndim)
        b, y = self.leaf([self.size() if each == axis else size for each, size in enumerate(a.shape)])
        order = self.pick.choice([(0, 1), (1, 0), (0, 1, 0)])
        return np.concatenate([(a, b)[i] for i in order], axis), tallow.concat(
            [(x, y)[i] for i in order], axis
        )

    def step(self):
        names = "binary binary binary extreme where astype reduce matmul permute permute reshape reshape"
        name = self.pick.choice([*names.split(), "broadcast", "index", "index", "join"])
        self.log.append(name)
        with np.errstate(all="ignore"):
            expected, got = getattr(self, name)(*self.pool[-1])
        expected = np.asarray(expected)
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), self.log
        is_exact = np.abs(np.nan_to_num(expected.astype(float), posinf=0, neginf=0)).sum() < 1e6
        if is_exact and expected.size < 20_000 and expected.ndim < 7:
            self.pool.append((expected, got))

    def check(self):
        for _ in range(self.pick.randint(1, 7)):
            self.step()
        self.pool = [self.pool[-1], *(pair for pair in self.pool[1:-1] if self.pick.random() < 0.2)]
        if self.pick.random() < 0.3:
            tallow.async_eval([got for _, got in self.pool])
        for expected, got in self.pool:
            np.testing.assert_array_equal(got.numpy(), expected, str(self.log), strict=True)


def check_chains(seeds, device):
    for seed in seeds:
        for contents in range(3):
            try:
                Chain(seed, 3 * seed + contents, device).check()
            except Exception as error:
                error.add_note(f"seed {seed}, contents {contents}")
                raise


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_graphs_agree_with_numpy(first):
    check_chains(range(first, first + 100), REFERENCE)


@pytest.mark.parametrize("first", range(1000, 1040, 10))
def test_kernels_agree_with_numpy(first):
    check_chains(range(first, first + 10), "cpu")


@pytest.mark.slow
def test_many_more_chains():
    check_chains(range(2000, 5000), REFERENCE)
    check_chains(range(5000, 5400), "cpu")
