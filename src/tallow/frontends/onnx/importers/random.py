"""Random numbers. A seed fixes the series that a loaded model draws, which is not that of other runtimes."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from tallow.frontends.common.importers import Ints
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.dtypes import dtype_of
from tallow.frontends.onnx.registry import importer
from tallow.ir.graph import Value
from tallow.ir.guards import at_least
from tallow.ir.sizes import Shape
from tallow.ir.types import FLOAT32, FLOAT64, INT64, TensorType
from tallow.ops.compose.activations import like
from tallow.ops.compose.norms import scale_and_shift
from tallow.support.checkpoints import stoppable
from tallow.support.forks import fork_safe_lock

Method = Callable[..., Any]


@functools.cache
def _unseeded(process: int) -> np.random.Generator:
    """One for each process, so that forked ones don't repeat each other."""
    return np.random.Generator(np.random.SFC64())


def _drawn(method: Method, seeded: np.random.Generator | None, shape: tuple, dtype: np.dtype) -> np.ndarray:
    with fork_safe_lock():  # A generator has a lock of its own.
        return method(seeded or _unseeded(os.getpid()), shape, dtype)


def draw(g: ImportContext, method: Method, shape: Shape, dtype: np.dtype, seed: float | None) -> Value:
    """`method(generator, shape, dtype)`, anew on every call."""
    seeded = None
    if seed is not None:
        seeded = g.step.state.setdefault("generator", np.random.default_rng(np.float64(seed).view(np.uint64)))
    return g.host(_drawn, [], [TensorType(dtype, shape)], method, seeded, shape, dtype, pure=False)[0]


def _noise(
    g: ImportContext,
    method: Method,
    shape: Shape,
    dtype: np.dtype,
    seed: float | None,
    scale: float,
    shift: float,
) -> Value:
    noise = draw(g, method, shape, FLOAT64 if dtype == FLOAT64 else FLOAT32, seed)
    return g.convert(scale_and_shift(g, noise, like(noise, scale), like(noise, shift)), dtype)


def _dtype(g: ImportContext, x: Value, code: int | None) -> np.dtype:
    return g.declared_dtype(x) if code is None else dtype_of(code)


@importer("RandomNormal", runs="host")
def random_normal(
    g: ImportContext,
    *,
    shape: Ints,
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return _noise(g, np.random.Generator.standard_normal, shape, dtype_of(dtype), seed, scale, mean)


@importer("RandomNormalLike", runs="host")
def random_normal_like(
    g: ImportContext,
    x: Value,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return _noise(g, np.random.Generator.standard_normal, x.shape, _dtype(g, x, dtype), seed, scale, mean)


@importer("RandomUniform", runs="host")
def random_uniform(
    g: ImportContext,
    *,
    shape: Ints,
    dtype: int = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    return _noise(g, np.random.Generator.random, shape, dtype_of(dtype), seed, high - low, low)


@importer("RandomUniformLike", runs="host")
def random_uniform_like(
    g: ImportContext,
    x: Value,
    *,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    return _noise(g, np.random.Generator.random, x.shape, _dtype(g, x, dtype), seed, high - low, low)


@importer("Bernoulli", runs="host")
def bernoulli(
    g: ImportContext, chance: Value, *, dtype: int | None = None, seed: float | None = None
) -> Value:
    noise = draw(g, np.random.Generator.random, chance.shape, chance.dtype, seed)
    return g.convert(
        g.pointwise(lambda noise, chance: noise < chance, noise, chance), _dtype(g, chance, dtype)
    )


def _choose(logits: np.ndarray, noise: np.ndarray) -> np.ndarray:
    chosen = np.empty(noise.shape, np.int64)
    if chosen.size:
        totals = np.exp(logits - logits.max(1, keepdims=True)).cumsum(1, np.float64)
        for row, total in enumerate(stoppable(totals)):
            chosen[row] = np.searchsorted(total[:-1], noise[row] * total[-1], "right")
    return chosen


@importer("Multinomial", runs="host")
def multinomial(
    g: ImportContext, logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Value:
    g.expect_rank(logits, 2)
    g.facts.require(at_least(logits.shape[1], 1), "{} has no classes", logits.shape)
    noise = draw(g, np.random.Generator.random, (logits.shape[0], sample_size), FLOAT64, seed)
    return g.convert(g.host(_choose, [logits, noise], [TensorType(INT64, noise.shape)])[0], dtype_of(dtype))
