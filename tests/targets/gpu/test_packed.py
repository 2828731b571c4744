"""Weights in every storage format, against the formats' NumPy references."""

import numpy as np
import pytest
from kernel_checks import whole
from stored_weights import random_rows

from tallow import InputError
from tallow.ir.storage_formats import FORMATS, affine_format
from tallow.ops.builder import constant
from tallow.ops.linear import MatMul
from tallow.ops.movement import Gather
from tallow.ops.packed import PackedGather, PackedMatMul
from targets.gpu.checks import Check

EVERY_FORMAT = FORMATS | {
    "int4": affine_format(4, 32, 4, 8),
    "int4 by 16": affine_format(4, 16, 2, None),
    "int2 by 96": affine_format(2, 96, 2, None, 4),
    "int8": affine_format(8, 32, 4, None),
}


def packed_matmul(g, x, name, columns):
    return g.apply(PackedMatMul(FORMATS[name]), x, constant(random_rows(FORMATS[name], columns, x.shape[-1])))


def tolerance(name, depth):
    """Of a sum of products with small whole numbers."""
    stored = EVERY_FORMAT[name]
    return 1e-6 * depth * np.abs(stored.dequantize(random_rows(stored, 7, depth))).max()


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_every_format_is_unpacked_by_chunks_and_by_fours(name):
    stored = EVERY_FORMAT[name]
    depth = 3 * stored.length if stored.length > 1 else 37
    weights = constant(random_rows(stored, 7, depth))

    def build(g, x, indices):
        return [
            g.apply(PackedMatMul(stored), x, weights),
            g.apply(PackedGather(stored, depth), weights, indices),
        ]

    check = Check(build, (1, depth), (8,), dtypes=["f4", "i8"], atol=tolerance(name, depth))
    check.on(whole(1, depth), np.array([6, 0, 1, 2, 3, 4, 5, -2]))
    assert check.algorithms == {f"{stored.name} matrix-vector", f"{stored.name} gather"}


def test_subnormal_scales_count():
    rows = random_rows(FORMATS["q8_0"], 2, 32)
    rows[:, :2] = np.array([[3e-7], [-4e-5]], "f2").view(np.uint8)
    build = lambda g, at: g.apply(PackedGather(FORMATS["q8_0"], 32), constant(rows), at)  # noqa: E731
    Check(build, (2,), dtypes=["i4"]).on(np.int32([0, 1]))


@pytest.mark.parametrize(("kind", "name", "depth"), [("discrete", "q4_0", 1061), ("software", "float16", 5)])
def test_any_number_of_rows_with_an_epilogue(pretend, kind, name, depth):
    pretend(kind, has_subgroups=False) if kind == "software" else pretend(kind)

    def build(g, x, residual):
        return g.pointwise(lambda y, more: y + more, packed_matmul(g, x, name, 11), residual)

    check = Check(build, ("n", depth), ("n", 11), atol=tolerance(name, depth))
    for rows in (0, 1, 2, 5, 12, 13, 67):
        check.at(n=rows)
    assert f"{name} matrix-vector" in check.algorithms
    assert any(each.startswith(f"{name} matmul") for each in check.algorithms)


def test_tied_weights_take_their_files_size_once(gpu):
    stored = FORMATS["q6_k"]
    weights = constant(random_rows(stored, 2000, 256))
    before = gpu.memory().active
    check = Check(
        lambda g, at: g.apply(PackedMatMul(stored), g.apply(PackedGather(stored, 256), weights, at), weights),
        (1,),
        dtypes=["i8"],
        atol=0.5,
    ).on(np.array([1999]))
    assert gpu.memory().active - before < 1.05 * weights.type.size
    assert len(check.steps) == 2


@pytest.mark.parametrize("is_packed", [False, True])
def test_weights_larger_than_a_binding_are_split(pretend, is_packed):
    pretend(binding_bytes=4096)
    stored = FORMATS["q8_0"]
    weights = constant(random_rows(stored, 151, 64) if is_packed else whole(151, 64))

    def build(g, x, at, bias):
        if is_packed:
            y, rows = (
                g.apply(PackedMatMul(stored), x, weights),
                g.apply(PackedGather(stored, 64), weights, at),
            )
        else:
            y, rows = g.apply(MatMul(), x, g.transpose(weights, (1, 0))), g.apply(Gather(0), weights, at)
        return [g.pointwise(lambda y, bias: y + bias, y, bias), rows]

    check = Check(build, (1, 64), (6,), (1, 151), dtypes=["f4", "i8", "f4"], atol=1e-4)
    check.on(whole(1, 64), np.array([0, 63, 64, 150, -1, 16]), whole(1, 151))
    assert sum("gather" in step.algorithm for step in check.steps) >= 3
    with pytest.raises(InputError, match="index 151 is out of range"):
        check.on(whole(1, 64), np.full(6, 151), whole(1, 151))
