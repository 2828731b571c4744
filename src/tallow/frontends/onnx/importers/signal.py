"""Fourier transforms, their windows, and the mel scale."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tallow.errors import InputError
from tallow.frontends.common.importers import Flag
from tallow.frontends.common.limits import MAX_FILTER
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.dtypes import dtype_of
from tallow.frontends.onnx.registry import importer
from tallow.ir.graph import Value
from tallow.ir.guards import at_least
from tallow.ir.types import FLOAT32, FLOAT64, replaced
from tallow.ops.compose.indexing import require_shape
from tallow.ops.compose.slicing import full
from tallow.ops.host import Table


def _complex(x: np.ndarray) -> np.ndarray:
    """The last axis holds the real part, and the imaginary one if there is one."""
    x = x.astype(np.float64, order="C")
    return (x if x.shape[-1] == 1 else x.view(np.complex128))[..., 0]


def _parts(z: np.ndarray) -> np.ndarray:
    return np.stack([z.real, z.imag], -1) if z.dtype.kind == "c" else z[..., None]


def _transform(x: np.ndarray, length: int, axis: int, inverse: int, onesided: int) -> np.ndarray:
    transforms: Any = ((np.fft.fft, np.fft.rfft), (np.fft.ifft, np.fft.irfft))
    return _parts(transforms[inverse][onesided](_complex(x), length, axis))


def _expect_parts(g: ImportContext, x: Value, *counts: int) -> None:
    if x.rank < 2 or g.facts.concrete(x.shape[-1]) not in counts:
        cause = f"the last axis of {x.type} must have the size {' or '.join(map(str, counts))}"
        raise g.facts.error(cause, "give real numbers a last axis of 1, and complex ones of 2")


@importer("DFT", runs="host")
def dft(
    g: ImportContext,
    x: Value,
    length: Value | None = None,
    along: Value | None = None,
    *,
    axis: int | None = None,
    inverse: Flag = 0,
    onesided: Flag = 0,
) -> tuple[Value, ...]:
    _expect_parts(g, x, *((1 + inverse,) if onesided else (1, 2)))
    if axis is None:
        (axis,) = g.ints(along) if along else [1 if g.opset < 20 else -2]
    axis = g.axis(g.axis(axis, x.rank), x.rank - 1)
    to_real = inverse and onesided
    size = g.dim(length) if length else 2 * (x.shape[axis] - 1) if to_real else x.shape[axis]
    g.facts.require(at_least(size, 1), "can't make a transform of length {}", size)
    g.require_at_most((size,), MAX_FILTER)
    shape = replaced(x.shape[:-1], axis, size // 2 + 1 if onesided and not inverse else size)
    return g.host(
        _transform, [x], [x.type.with_shape((*shape, 2 - to_real))], size, axis, inverse, onesided, pure=False
    )


def _short_time(x: np.ndarray, window: np.ndarray, hop: int, onesided: int) -> np.ndarray:
    frames = np.lib.stride_tricks.sliding_window_view(_complex(x), len(window), 1)[:, ::hop]
    return _parts((np.fft.rfft if onesided else np.fft.fft)(frames * window))


@importer("STFT", runs="host")
def stft(
    g: ImportContext,
    x: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: Flag = 1,
) -> tuple[Value, ...]:
    x = g.reshape(x, (*x.shape, 1)) if x.rank == 2 else x  # PyTorch exports a real signal without it.
    g.expect_rank(x, 3)
    _expect_parts(g, x, *((1,) if onesided else (1, 2)))
    hop, size = g.dim(step), g.dim(length) if length else window.type.size if window else x.shape[1]
    window = window or full(g, (size,), 1, x.dtype)
    require_shape(g, window, (size,), "the window")
    for room in (hop - 1, size - 1, x.shape[1] - size):
        g.facts.require(at_least(room, 0), "can't cut {} into frames of {}, {} apart", x.shape, size, hop)
    g.require_at_most((size,), MAX_FILTER)
    shape = (x.shape[0], (x.shape[1] - size) // hop + 1, size // 2 + 1 if onesided else size, 2)
    return g.host(_short_time, [x, window], [x.type.with_shape(shape)], hop, onesided, pure=False)


def _table(g: ImportContext, table: Table, code: int) -> Value:
    g.require_at_most(table.shape, MAX_FILTER)
    return g.convert(g.apply(table), dtype_of(code))


def _cosine_sum(size: int, periodic: int, *factors: float) -> np.ndarray:
    angles = np.arange(size) * (2 * math.pi / max(size - 1 + periodic, 1))
    return np.sum([factor * np.cos(order * angles) for order, factor in enumerate(factors)], 0)


def _window(g: ImportContext, size: Value, periodic: int, code: int, *factors: float) -> Value:
    length = g.dim(size)
    return _table(g, Table(_cosine_sum, (length, periodic, *factors), FLOAT64, (length,)), code)


@importer("HannWindow", "BlackmanWindow", runs="plan")
def fixed_window(g: ImportContext, size: Value, *, output_datatype: int = 1, periodic: Flag = 1) -> Value:
    factors = (0.5, -0.5) if g.step.origin.kind == "HannWindow" else (0.42, -0.5, 0.08)
    return _window(g, size, periodic, output_datatype, *factors)


@importer("HammingWindow", runs="plan")
def hamming_window(
    g: ImportContext,
    size: Value,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = 1,
    periodic: Flag = 1,
) -> Value:
    factors = (alpha, -beta) if g.opset >= 29 else (25 / 46, -21 / 46)
    return _window(g, size, periodic, output_datatype, *factors)


def _mel_filters(bands: int, length: int, rate: int, lowest: float, highest: float) -> np.ndarray:
    if not (0 <= lowest <= highest <= rate / 2 + rate / (length + 1) and rate > 0):
        cause = f"the bands from {lowest} to {highest} Hz don't fit the sample rate {rate}"
        raise InputError(cause, remedy="keep them between zero and half the rate")
    mels = np.linspace(math.log1p(lowest / 700), math.log1p(highest / 700), bands + 2, endpoint=False)
    edges = (length + 1) * 700 * np.expm1(mels) // rate
    left, centre, right, bins = edges[:-2], edges[1:-1], edges[2:], np.arange(length // 2 + 1)[:, None]
    rising, falling = (
        (bins - left) / np.maximum(centre - left, 1),
        (right - bins) / np.maximum(right - centre, 1),
    )
    return np.where(bins == centre, 1, np.where(bins < centre, rising, falling).clip(0))


@importer("MelWeightMatrix", runs="plan")
def mel_weight_matrix(
    g: ImportContext,
    bands: Value,
    length: Value,
    rate: Value,
    lowest: Value,
    highest: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    count, size = g.dim(bands), g.dim(length)
    g.facts.require(at_least(size, 1), "can't make filters for a transform of length {}", size)
    (low,), (high,) = g.numbers(lowest), g.numbers(highest)
    table = Table(_mel_filters, (count, size, g.dim(rate), low, high), FLOAT32, (size // 2 + 1, count))
    return _table(g, table, output_datatype)
