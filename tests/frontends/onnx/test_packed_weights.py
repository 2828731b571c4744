"""Models whose weights are stored in 2, 4, 8 or 16 bits."""

import ml_dtypes
import numpy as np
import pytest
from targets.cpu.sequence.checks import assert_close, noise

from frontends.onnx.models import floats, ints, load, on_onnxruntime, on_reference, one_node, parsed
from tallow.driver import counters
from tallow.errors import ModelError


def microsoft(op, inputs, **options):
    model, feeds = one_node(op, inputs, opset=21, **options)
    model.graph.node[0].domain = "com.microsoft"
    model.opset_import.add(domain="com.microsoft", version=1)
    return model, feeds


def results_and_steps(model, feeds):
    with load(model) as loaded:
        return list(loaded.run(feeds).values()), [step.algorithm for step in loaded.explain(feeds).steps]


def unpacked(packed, bits):
    return (packed[..., None] >> np.arange(0, 8, bits) & 2**bits - 1).reshape(len(packed), -1)


def n_bits(bits=4, block_size=32, zeros=None, depth=300, owners=None, dtype="f4"):
    """The inputs and attributes of a MatMulNBits, and its result in float64."""
    columns, blocks = 21, -(-depth // block_size)
    x, bias = floats(2, 3, depth).astype(dtype), floats(columns).astype(dtype)
    codes, scales = (
        noise(columns, blocks, block_size * bits // 8, dtype="u1"),
        floats(columns, blocks).astype(dtype),
    )
    if zeros == "packed":
        zeros = noise(columns, -(-blocks * bits // 8), dtype="u1")
        offsets = unpacked(zeros, bits)
    elif zeros == "floats":
        offsets = zeros = (floats(columns, blocks, seed=1) + 2 ** (bits - 1)).astype(dtype)
    else:
        offsets = np.full((columns, blocks), 2 ** (bits - 1))
    own = np.arange(depth) // block_size if owners is None else owners
    weights = (unpacked(codes, bits)[:, :depth] - offsets[:, own].astype("f8")) * scales[:, own].astype("f8")
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": block_size}
    return (
        [x, codes, scales, zeros, owners, bias],
        attributes,
        (x.astype("f8") @ weights.T + bias.astype("f8")).astype(dtype),
    )


@pytest.mark.parametrize(
    ("bits", "block_size", "zeros", "dtype"),
    [
        (4, 32, None, "f4"),
        (4, 16, "packed", "f4"),
        (4, 512, "floats", "f4"),
        (4, 32, "packed", "f2"),
        (4, 32, None, ml_dtypes.bfloat16),
        (2, 64, "packed", "f4"),
        (8, 128, None, "f4"),
        (8, 32, "packed", "f4"),
    ],
)
def test_n_bit_weights_stay_packed(bits, block_size, zeros, dtype):
    inputs, attributes, expected = n_bits(bits, block_size, zeros, dtype=dtype)
    (actual,), steps = results_and_steps(*microsoft("MatMulNBits", inputs, **attributes))
    assert_close(actual.astype("f4"), expected.astype("f4"), 2 * float(ml_dtypes.finfo(dtype).eps) + 1e-6)
    exact = f"int{bits} matmul, 24-bit", f"int{bits} matmul, float32"  # Which of them depends on the CPU.
    assert sum(step.startswith(exact) for step in steps) == 1


def test_rounded_activations_are_no_further_off_than_onnxruntimes():
    inputs, attributes, expected = n_bits(depth=512)
    model, feeds = microsoft("MatMulNBits", inputs, accuracy_level=4, **attributes)
    (actual,), steps = results_and_steps(model, feeds)
    assert steps[-1].startswith("int4 matmul, 8-bit")
    theirs = np.linalg.norm(on_onnxruntime(model, feeds)[0] - expected)
    assert np.linalg.norm(actual - expected) < max(1.3 * theirs, 6e-3 * np.linalg.norm(expected))


@pytest.mark.parametrize(("is_even", "algorithm"), [(True, "int4 matmul"), (False, "packed matmul")])
def test_inputs_that_name_their_blocks(is_even, algorithm):
    rng = np.random.default_rng(0)
    owners = rng.permutation(np.arange(300) // 32) if is_even else rng.integers(0, 10, 300)
    inputs, attributes, expected = n_bits(zeros="packed", owners=owners.astype("i4"))
    (actual,), steps = results_and_steps(*microsoft("MatMulNBits", inputs, **attributes))
    assert_close(actual, expected, 2e-6)
    assert steps[-1].startswith(algorithm)


@pytest.mark.parametrize(("block_size", "fed"), [(32, 4), (8, 1)])
def test_weights_that_are_fed_or_in_tiny_blocks(block_size, fed):
    inputs, attributes, expected = n_bits(block_size=block_size, zeros="packed")
    model, feeds = microsoft("MatMulNBits", inputs, fed=fed, **attributes)
    assert_close(load(model).run(feeds)["y0"], expected, 2e-6)


def test_a_projection_that_is_left_out_gives_its_bias():
    (x, codes, scales, *_, bias), attributes, expected = n_bits()
    model, feeds = microsoft("MatMulNBits", [x, codes[:0], scales[:0], None, None, bias], **attributes)
    np.testing.assert_array_equal(load(model).run(feeds)["y0"], np.broadcast_to(bias, expected.shape))


@pytest.mark.parametrize(
    ("position", "change", "complaint"),
    [
        (1, lambda x: x[:, :, 1:], r"weights are uint8\[21, 10, 15\].*need \[21, 10, 16\]"),
        (2, lambda x: x[:, 1:], r"scales are float32\[21, 9\]"),
        (3, lambda x: x[:, 1:], "zero points are"),
        (3, lambda x: x.astype("i4"), "zero points are int32"),
        (4, lambda x: x + 1, "g_idx must hold integers from 0 to 9"),
        (4, lambda x: x[1:], "g_idx is"),
        (5, lambda x: x[1:], "biases are"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(position, change, complaint):
    inputs, attributes, _ = n_bits(zeros="packed", owners=np.arange(300, dtype="i4") // 32)
    inputs[position] = change(inputs[position])
    model, feeds = microsoft("MatMulNBits", inputs, **attributes)
    with pytest.raises(ModelError, match=f"(?s)the_node.*{complaint}"):
        load(model).run(feeds)


def gather_model(table, scales, zeros, ids, **attributes):
    model, _ = microsoft("GatherBlockQuantized", [table, ids, scales, zeros], fed=2, **attributes)
    del model.graph.input[0]
    model.graph.initializer.extend(parsed("() => () {}", x0=table).graph.initializer)
    return model, {"x1": ids}


@pytest.mark.parametrize(
    ("dtype", "bits", "shape", "axes", "has_zeros", "is_packed"),
    [
        ("u1", 4, (20, 40), (0, 1), False, True),
        ("u1", 4, (20, 40), (0, 1), True, True),
        ("u1", 2, (20, 40), (0, -1), True, True),
        ("u1", 8, (20, 48), (0, 1), False, True),
        ("u1", 4, (20, 2, 24), (0, 2), True, False),
        (ml_dtypes.int4, 4, (20, 48), (0, 1), True, True),
        (ml_dtypes.uint4, 4, (20, 48), (0, 1), False, True),
        (ml_dtypes.int4, 4, (40, 20, 3), (1, 0), True, False),
    ],
)
def test_gathers_beside_onnxruntime(dtype, bits, shape, axes, has_zeros, is_packed):
    per_byte = 8 // bits if dtype == "u1" else 1
    by_block = [*shape[:-1], shape[-1] * per_byte]
    by_block[axes[1]] = -(-by_block[axes[1]] // 16)
    zeros = (
        noise(*by_block[:-1], -(-by_block[-1] // per_byte), dtype="u1").astype(dtype) if has_zeros else None
    )
    attributes = {"bits": bits, "block_size": 16, "gather_axis": axes[0], "quantize_axis": axes[1]}
    table, ids = noise(*shape, dtype="u1").astype(dtype), np.int32([[19, 0, -20], [7, 20, -21]])
    model, feeds = gather_model(table, floats(*by_block), zeros, ids, **attributes)
    (actual,), steps = results_and_steps(model, feeds)
    assert_close(actual, on_onnxruntime(model, feeds)[0], 1e-6)
    assert (f"int{bits} gather" in steps) == is_packed


def test_a_gather_whose_scales_do_not_fit_is_refused():
    with pytest.raises(ModelError, match=r"(?s)the_node.*scales are float32\[20, 2\]"):
        load(gather_model(noise(20, 40, dtype="u1"), floats(20, 2), None, ints(1), block_size=32)[0])


TIED = "(int64[n] ids) => (float[] y) {{ {} y = {} }}"


@pytest.mark.parametrize("kind", ["int4", "float16"])
def test_a_tied_table_is_packed_once(kind):
    if kind == "int4":
        rows = "flat = Reshape(w, shape) x = com.microsoft.GatherBlockQuantized<block_size=32>(flat, ids, s)"
        text = TIED.format(rows, "com.microsoft.MatMulNBits<K=64, N=300, block_size=32>(x, w, s)")
        model = parsed(text, 21, w=noise(300, 2, 16, dtype="u1"), s=floats(300, 2), shape=ints(300, 32))
        model.opset_import.add(domain="com.microsoft", version=1)
    else:
        text = TIED.format("t = Transpose(w) x = Gather(t, ids) z = MatMul(x, w)", "Cast<to=1>(z)")
        model = parsed(text, 21, w=floats(64, 300).astype("f2"))
    feeds, before = {"ids": ints(5, 299, -1)}, counters.stats().weights_packed
    (actual,), steps = results_and_steps(model, feeds)
    assert counters.stats().weights_packed == before + 1
    assert f"{kind} gather" in steps
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert_close(actual, on_onnxruntime(model, feeds)[0], 1e-5 if kind == "int4" else 1e-3)


@pytest.mark.parametrize(
    ("dtype", "attributes", "parameters", "has_zeros", "reader", "algorithm"),
    [
        ("i1", "axis=1", (40,), False, "MatMul(x, w)", "int8 matmul"),
        ("u1", "axis=1", (), True, "MatMul(x, w)", "int8 matmul"),
        ("u1", "axis=1", (), False, "MatMul(x, w)", "int8 matmul"),
        (ml_dtypes.int4, "axis=0, block_size=32", (3, 40), True, "MatMul(x, w)", "int4 matmul"),
        (ml_dtypes.uint4, "axis=0, block_size=48", (2, 40), True, "Gemm<alpha=2.0>(x, w)", "int4 matmul"),
        (ml_dtypes.int4, "axis=1, block_size=32", (70, 2), False, "Gemm<transB=1>(z, w)", "int4 matmul"),
        ("i1", "axis=0", (70,), True, "Gather(w, ids)", "int8 gather"),
        ("i1", "axis=0", (70,), True, "MatMul(x, w)", "packed matmul"),
        (ml_dtypes.int4, "axis=1, block_size=32", (70, 2), False, "MatMul(x, w)", "packed matmul"),
    ],
)
def test_dequantised_weights(dtype, attributes, parameters, has_zeros, reader, algorithm):
    model = parsed(
        f"""(float[m, 70] x, float[m, 40] z, int64[n] ids) => (float[a, b] y) {{
            w = DequantizeLinear<{attributes}>(codes, scales{", zeros" * has_zeros})  y = {reader} }}""",
        21,
        codes=noise(70, 40, dtype="u1").astype(dtype),
        scales=floats(*parameters),
        zeros=noise(*parameters, dtype="u1", seed=1).astype(dtype),
    )
    feeds = {"x": floats(5, 70), "z": floats(5, 40), "ids": ints(69, 0, 3)}
    (actual,), steps = results_and_steps(model, feeds)
    assert_close(actual, on_reference(model, feeds)[0], 3e-6)
    assert steps[-1].startswith(algorithm)


@pytest.mark.parametrize(("attributes", "scale_type"), [("", "f2"), (", output_dtype=10", "f4")])
def test_dequantised_weights_of_a_float16_model_stay_packed(attributes, scale_type):
    codes, scales = noise(64, 40, dtype="u1").astype(ml_dtypes.int4), floats(2, 40).astype(scale_type)
    text = f"""(float16[m, 64] x) => (float16[m, 40] y) {{
        w = DequantizeLinear<axis=0, block_size=32{attributes}>(codes, scales)  y = MatMul(x, w) }}"""
    x = floats(5, 64).astype("f2")
    (actual,), steps = results_and_steps(parsed(text, 23, codes=codes, scales=scales), {"x": x})
    assert actual.dtype == x.dtype and any(step.startswith("int4 matmul") for step in steps)
    assert_close(actual.astype("f4"), x.astype("f4") @ (codes.astype("f4") * scales.repeat(32, 0)), 1e-3)


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)])
def test_sixteen_bit_weights_stay_so(name, dtype):
    first, second, x = (
        floats(50, 33).astype(dtype),
        floats(17, 33).astype(dtype),
        floats(2, 7, 50).astype(dtype),
    )
    model = parsed(
        f"""({name}[2, m, 50] x) => (float[] y) {{
            h = MatMul(x, first)  wide = Cast<to=1>(h)
            w = Cast<to=1>(second)  t = Transpose(w)  y = MatMul(wide, t) }}""",
        first=first,
        second=second,
    )
    (actual,), steps = results_and_steps(model, {"x": x})
    assert_close(actual, x.astype("f4") @ first.astype("f4") @ second.astype("f4").T, 2e-6)
    assert steps.count(f"{name} matmul") == 2
