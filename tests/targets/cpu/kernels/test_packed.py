import collections

import numpy as np
import pytest
from kernel_checks import Check, every_isa
from stored_weights import random_rows

from tallow.errors import InputError, ShapeError
from tallow.ir.formula import identity
from tallow.ir.storage_formats import FORMATS, affine_format
from tallow.ir.types import FLOAT32, INT64
from tallow.ops.builder import constant
from tallow.ops.interpreter import interpret
from tallow.ops.packed import PackedGather, PackedMatMul
from tallow.targets.cpu.executor import compiler, jit
from tallow.targets.cpu.isa import ISAS, available_isas, chosen_isa
from tallow.targets.cpu.kernels import bfloat
from tallow.targets.cpu.kernels.operands import Epilogue
from tallow.targets.cpu.kernels.packed_gemm import PackedGemm
from tallow.targets.cpu.lowering import packed

EVERY_FORMAT = FORMATS | {
    "int4": affine_format(4, 32, 4, 8),
    "int4 by 16 with zero points": affine_format(4, 16, 2, None),
    "int2 by 64": affine_format(2, 64, 2, None, 4),
    "int8 with zero points": affine_format(8, 32, 4, None),
    "int8 by 128": affine_format(8, 128, 4, 128),
}
BEST, *OTHER_ISAS = (isa.name for isa in available_isas())


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


def cases(on_every_isa):
    """Every format on the best instruction set. On the others, those that are not named are slow tests."""
    return [
        pytest.param(
            stored,
            isa,
            id=f"{name}-{isa}",
            marks=[] if isa == BEST or name in on_every_isa else pytest.mark.slow,
        )
        for name, stored in EVERY_FORMAT.items()
        for isa in (BEST, *OTHER_ISAS)
    ]


def product(stored, columns, depth, may_quantize, weights=None, **options):
    weights = constant(random_rows(stored, columns, depth) if weights is None else weights)
    op = PackedMatMul(stored, may_quantize)
    return Check(lambda g, x: g.apply(op, x, weights), ("m", depth), **options)


def whole_bytes(rows, depth):
    """Rounding to 8 bits leaves these as they are: each 32 are bytes that reach 127, times a power of two."""
    rng = np.random.default_rng([rows, depth])
    x = rng.integers(-127, 128, (rows, depth)).astype(np.float32)
    x[:, ::32] = rng.choice([-127, 127], x[:, ::32].shape)
    return x * (2.0 ** rng.integers(-2, 3, x[:, ::32].shape)).astype(np.float32).repeat(32, 1)[:, :depth]


def assert_right(check, x, tolerance=2e-6):
    (actual,), (expected,) = check.run(x), interpret(check.graph, [x])
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=0))
    return actual


@pytest.mark.parametrize(
    ("stored", "isa"), cases(["float16", "q8_0", "iq4_nl", "int4 by 16 with zero points"])
)
def test_products_with_rounded_activations(stored, isa):
    for columns, depth in (1, 1), (97, 1021):
        check, x = product(stored, columns, depth, True, isa=isa), whole_bytes(131, depth)
        together = assert_right(check, x)
        for rows in 0, 1, 2, 3, 4, 5, 7, 8, 9, 17:
            assert check.run(x[131 - rows :])[0].tobytes() == together[131 - rows :].tobytes()


@pytest.mark.parametrize(("stored", "isa"), cases(["q5_1"]))
def test_gathering_in_place_and_from_a_tied_product(stored, isa):
    depth = 301
    own, tied = (constant(random_rows(stored, 70, depth, seed)) for seed in (0, 1))

    def build(g, x, ids):
        rows = [g.apply(PackedGather(stored, depth), table, g.cast(ids, INT64)) for table in (own, tied)]
        return [*rows, g.apply(PackedMatMul(stored, True), x, tied)]

    check, ids = Check(build, ("m", depth), ("n",), isa=isa), np.arange(-70, 70, dtype=np.float32)
    for actual, table in zip(check.run(whole_bytes(1, depth), ids), (own, tied), strict=False):
        np.testing.assert_array_equal(actual, stored.dequantize(table.data)[ids.astype(int), :depth])
    with pytest.raises(InputError, match="index 70 is out of range"):
        check.run(whole_bytes(1, depth), ids + 1)


@every_isa
@pytest.mark.parametrize(
    "name", ["q8_0", "int4", "int8 with zero points", *slow("iq4_nl", "q2_k", "int4 by 16 with zero points")]
)
def test_activations_that_may_not_be_rounded_keep_the_accuracy_of_float32(name, isa):
    check = product(EVERY_FORMAT[name], 45, 1500, False, isa=isa)
    x = np.random.default_rng(0).standard_normal((23, 1500), np.float32) ** 3
    together = assert_right(check, x, 1e-6)
    assert check.run(x[5:6])[0].tobytes() == together[5:6].tobytes()


@pytest.mark.parametrize("isa", [isa.name for isa in available_isas() if isa.name != "generic"])
@pytest.mark.parametrize("name", ["q8_0", "q6_k", "q5_0", "q4_0"])
def test_no_sum_saturates_on_a_cpu_without_a_dot_product(name, isa, monkeypatch):
    monkeypatch.setattr(packed, "best_dot", lambda isa: "portable" if isa.name == "neon" else "pmaddwd")
    stored = FORMATS[name]
    blocks = np.repeat(np.array([0, 0x7F, 0x80, 0xFF], np.uint8), stored.row_bytes(256)).reshape(
        -1, stored.size
    )
    blocks[:, stored.scale.offset : stored.scale.offset + 2] = np.ones(1, "f2").view(np.uint8)
    check = product(stored, 4, 256, True, blocks.reshape(4, -1), isa=isa)
    assert_right(check, np.full((2, 256), [[127], [-127]], np.float32))


@every_isa
@pytest.mark.parametrize("name", ["q4_0", "float16"])
def test_epilogues_and_strided_rows(name, isa):
    stored = FORMATS[name]
    gate, up = (constant(random_rows(stored, 41, 64, seed)) for seed in (0, 1))

    def build(g, x, bias, by_batch):
        x, op = g.slice(g.transpose(x, (1, 0, 2)), 2, 3, 64), PackedMatMul(stored)
        y = g.pointwise(lambda y, bias, other: y * bias + other, g.apply(op, x, gate), bias, by_batch)
        return g.pointwise(lambda a, b: a * b, g.apply(op, x, up), y)

    check = Check(build, ("m", "b", 70), (41,), ("b", 1, 41), tolerance=2e-6, isa=isa)
    check.at(b=1, m=1).at(b=3, m=50)


@pytest.mark.parametrize("may_quantize", [False, True])
def test_odd_activations_affect_their_own_row_alone(may_quantize):
    check, x = product(FORMATS["q4_0"], 5, 64, may_quantize), whole_bytes(6, 64)
    expected = check.run(x)[0]
    x[0, 40], x[1, 3], x[2], x[3] = np.nan, np.inf, 0, 1e-44
    x[4] *= 2.0**100
    (actual,) = check.run(x)
    assert np.isnan(actual[0]).all()
    assert not np.isfinite(actual[1]).any()
    np.testing.assert_array_equal(actual[2:], expected[2:] * np.array([[0], [0], [2.0**100], [1]]))


@pytest.mark.parametrize("name", ["q4_0", "float16"])
def test_empty_weights(name):
    for columns, depth in (0, 32), (5, 0):
        check = product(FORMATS[name], columns, depth, True)
        np.testing.assert_array_equal(check.run(np.ones((3, depth), np.float32))[0], np.zeros((3, columns)))


def test_a_symbolic_depth_is_checked_against_the_weights():
    stored, weights = FORMATS["q4_0"], constant(random_rows(FORMATS["q4_0"], 5, 64))
    check = Check(lambda g, x: g.apply(PackedMatMul(stored), x, weights), ("m", "k"), tolerance=2e-6)
    check.at(m=2, k=64).at(m=200, k=33)
    with pytest.raises(ShapeError, match="65 elements don't fit"):
        check.at(m=2, k=65)


@pytest.mark.skipif(not bfloat.is_available(chosen_isa()), reason="needs a dot product of bfloat16")
def test_sixteen_bit_weights_follow_the_precision():
    check = product(FORMATS["bfloat16"], 37, 65, False, precision="bf16", tolerance=1e-6).at(m=9)
    assert check.algorithms == {"bfloat16 matmul, bfloat16"}


def test_rows_that_do_not_fit_the_weights_are_refused():
    with pytest.raises(ShapeError, match="65 elements don't fit q4_0 weights with rows of 36 bytes"):
        product(FORMATS["q4_0"], 3, 65, True, random_rows(FORMATS["q4_0"], 3, 64))


def test_the_kernel_compiles_for_the_narrow_form_of_vnni(monkeypatch):
    """Few machines that run the tests have it."""
    if not compiler.IS_X86:
        pytest.skip("needs x86")
    monkeypatch.setattr(compiler, "cpu_and_features", lambda isa: ("alderlake", ""))
    monkeypatch.setattr(compiler, "_idle_machines", collections.defaultdict(list))
    code = jit.assembly(PackedGemm(FORMATS["q4_k"], "vnni", 1, Epilogue(identity(FLOAT32))), ISAS["avx2"])
    assert "vpdpbusd" in code
    assert "zmm" not in code
