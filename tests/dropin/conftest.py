import importlib

import numpy as np
import onnx
import pytest

MODEL = """
<ir_version: 10, opset_import: ["": 21], producer_name: "tests", model_version: 3,
 metadata_props: ["labels": "cat,dog"]>
scaled (float[batch, 3] x, float[3] scale) => (float[batch, 3] y, int64[batch] best)
<float[3] scale = {1, 2, 3}> {
    [scaling] scaled = Mul(x, scale)
    [rectifier] y = Relu(scaled)
    [choice] best = ArgMax<axis = 1, keepdims = 0>(y)
}"""


@pytest.fixture(params=["onnxruntime", "tallow.onnxruntime"], ids=["real", "tallow"])
def ort(request):
    return importlib.import_module(request.param)


@pytest.fixture
def save(tmp_path):
    def write(text, name="model.onnx"):
        header = "" if "ir_version" in text else '<ir_version: 10, opset_import: ["": 21]>'
        onnx.save(onnx.parser.parse_model(header + text), tmp_path / name)
        return str(tmp_path / name)

    return write


@pytest.fixture
def path(save):
    return save(MODEL)


@pytest.fixture
def x():
    return np.array([[1, -2, 3], [9, 1, 1]], np.float32)
