"""One token through Llama's layers, with seeded 4-bit weights and a KV cache that stays on the device."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tallow.driver.device import Device
from tallow.ir.formula import scalar
from tallow.ir.graph import Graph, Value
from tallow.ir.guards import SizeFacts
from tallow.ir.storage import Blocks, Format
from tallow.ir.storage_formats import FORMATS
from tallow.ir.types import FLOAT16, FLOAT32, INT32, TensorType
from tallow.ops.builder import GraphBuilder, constant
from tallow.ops.compose import kv_cache, norms
from tallow.ops.packed import PackedMatMul
from tallow.runtime.graph_runner import GraphRunner

_HEAD_SIZE, _GROUP, _POSITION = 64, 4, 255


class Decoder(NamedTuple):
    name: str
    layers: int
    width: int


FULL_SIZE = Decoder("4-bit token, Llama 3.2 1B's layers", 16, 2048)
REDUCED = Decoder("4-bit token, 1 layer", 1, 256)


def seeded_rows(stored: Format, rows: int, depth: int, seed: int = 0) -> Value:
    """Weights in any format, with every bit pattern in its integers."""
    random = np.random.default_rng(seed)
    if not isinstance(stored, Blocks):
        values = random.standard_normal((rows, depth), FLOAT32)
        halves = (
            (values.view("u4") >> 16).astype("u2")
            if stored.name == "bfloat16"
            else values.astype(f"f{stored.size}")
        )
        return constant(halves.view(np.uint8))
    blocks = random.integers(0, 256, (rows * -(-depth // stored.length), stored.size), np.uint8)
    for field in filter(None, (stored.scale, stored.minimum, stored.zero_point)):
        numbers = (random.random((len(blocks), field.count), FLOAT32) - 0.5) / math.sqrt(2 * depth)
        own = numbers.astype(f"f{field.size}").view(np.uint8)
        blocks[:, field.offset : field.offset + own.shape[1]] = own
    return constant(blocks.reshape(rows, -1))


def graph_of(decoder: Decoder) -> Graph:
    g, width, stored = GraphBuilder(SizeFacts()), decoder.width, FORMATS["q4_0"]
    x, pages = g.input("x", TensorType(FLOAT32, (1, width))), _POSITION // kv_cache.PAGE_SLOTS + 1
    step = kv_cache.Step(*(constant(np.array(each, INT32)) for each in ([range(pages)], [0], [_POSITION])))
    states: dict[Value, Value] = {}

    def linear(x: Value, outputs: int) -> Value:
        return g.apply(
            PackedMatMul(stored), x, seeded_rows(stored, outputs, g.facts.concrete(x.shape[1]), len(g.nodes))
        )

    def heads(x: Value, outputs: int) -> Value:
        return g.reshape(linear(x, outputs), (1, outputs // _HEAD_SIZE, _HEAD_SIZE))

    for _ in range(decoder.layers):
        shapes = kv_cache.cache_shapes(pages, width // _GROUP // _HEAD_SIZE, _HEAD_SIZE)
        caches = [g.input(f"cache {len(g.inputs)}", TensorType(FLOAT16, shape)) for shape in shapes]
        normed = norms.layer_norm(g, x, [1], None, None, 1e-5, centered=False)
        q, k, v = (heads(normed, width // share) for share in (1, _GROUP, _GROUP))
        attended, *updated = kv_cache.append_and_attend(g, q, k, v, caches[0], caches[1], step)
        states.update(zip(caches, updated, strict=True))
        x = g.pointwise(lambda y, x: y + x, linear(g.reshape(attended, (1, width)), width), x)
        normed = norms.layer_norm(g, x, [1], None, None, 1e-5, centered=False)
        gate, up = linear(normed, 4 * width), linear(normed, 4 * width)
        inner = g.pointwise(lambda gate, up: gate * scalar("sigmoid", gate) * up, gate, up)
        x = g.pointwise(lambda y, x: y + x, linear(inner, width), x)
    return g.finish([x], states)


def token_on(graph: Graph, device: Device) -> Callable[[], np.ndarray]:
    random, runner = np.random.default_rng(0), GraphRunner(graph, device)
    x, *caches = (random.standard_normal(each.shape, FLOAT32).astype(each.dtype) for each in graph.inputs)  # type: ignore[arg-type]
    caches = list(map(device.keep, caches))
    return lambda: runner.run(x, *caches)[0]
