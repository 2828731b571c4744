import gguf
import numpy as np
import pytest
from stored_weights import random_rows

from tallow.ir.storage_formats import FORMATS, quantize


def kind_of(name):
    return gguf.GGMLQuantizationType[
        {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}.get(name, name.upper())
    ]


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_reads_as_the_gguf_package_reads_it(name):
    stored, rows = FORMATS[name], random_rows(FORMATS[name], 5, 768)
    assert (stored.length, stored.size) == gguf.GGML_QUANT_SIZES[kind_of(name)]
    np.testing.assert_array_equal(stored.dequantize(rows), gguf.dequantize(rows, kind_of(name)))
    assert stored.dequantize(rows[:0]).shape == (0, 768)


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_quantizing_gives_the_bytes_of_the_gguf_package(name):
    values = np.random.default_rng(0).standard_normal((700, 224), np.float32)
    values[0], values[1, :32] = 0, [127, *np.arange(-15.5, 15)]
    np.testing.assert_array_equal(quantize(values, name), gguf.quantize(values, kind_of(name)))
