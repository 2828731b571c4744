"""Small models and pictures that stand in for a user's, and a way to call the command line."""

import numpy as np
import onnx.parser
from click.testing import CliRunner
from onnx import numpy_helper

from tallow.cli import main


def text_model(graph, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17, "other" : 1]> graph {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def classifier(seed=0, shape="n, 3, h, w"):
    random = np.random.default_rng(seed)
    shapes = {"w1": (16, 3, 3, 3), "b1": (16,), "w2": (16, 16, 3, 3), "w3": (10, 16)}
    graph = f"""(float[{shape}] x) => (float[n, 10] y) {{
        [stem] a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w1, b1)
        [stem_relu] b = Relu(a)
        [body] c = Conv <pads = [1, 1, 1, 1]> (b, w2)
        [body_relu] d = Relu(c)
        [pool] e = GlobalAveragePool(d)
        [flatten] f = Flatten(e)
        [head] y = Gemm <transB = 1> (f, w3)
    }}"""
    weights = {name: random.normal(0, 0.2, each).astype(np.float32) for name, each in shapes.items()}
    model = text_model(graph, **weights)
    del model.opset_import[1]
    return model


def photo(height, width, channels=3, dtype=np.uint8, seed=0):
    """Smooth waves, different in each channel, which use every bit."""
    random = np.random.default_rng(seed)
    down, across, phase = random.uniform(0.05, 0.3, (3, channels))
    rows, columns = np.mgrid[:height, :width][..., None]
    waves = 0.5 + 0.2 * np.sin(rows * down + 20 * phase) + 0.2 * np.cos(columns * across)
    return np.rint(waves * np.iinfo(dtype).max).astype(dtype)


def cli(*arguments, status=0):
    """Runs `tallow ARGUMENTS` in this process, and returns all that it printed."""
    result = CliRunner().invoke(
        main, list(map(str, arguments)), env={"TALLOW_THREADS": "1"}, catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return result.output
