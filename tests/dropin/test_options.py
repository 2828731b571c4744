"""Options that change a result or leave a file. onnxruntime runs most of these too."""

import json
import warnings

import numpy as np
import onnx
import pytest

import tallow
import tallow.onnxruntime as shim
from tallow.onnxruntime.environment import DEFAULTS

FEEDS = {"x": np.array([1, 2], np.float32)}
OTHER = np.array([100, 200], np.float32)


@pytest.fixture
def adder(save, tmp_path):
    """The path of a model that adds [10, 20], which is in the file `weights` beside it."""
    model = onnx.load(save("g (float[n] x) => (float[n] y) { [sum] y = Add(x, w) }"))
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    model.graph.initializer.append(onnx.numpy_helper.from_array(OTHER / 10, "w"))
    onnx.save(
        model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0, location="weights"
    )
    return tmp_path / "model.onnx"


def result(session):
    return session.run(None, FEEDS)[0].tolist()


@pytest.mark.parametrize("way", ["initializer", "external initializer", "file in memory", "folder"])
def test_weights_come_from_where_the_options_say(ort, adder, tmp_path, way):
    options, value, source = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(OTHER), adder.read_bytes()
    if way == "initializer":
        options.add_initializer("w", value)
        source = adder
    elif way == "external initializer":
        options.add_external_initializers(["w"], [value])
    elif way == "file in memory":
        options.add_external_initializers_from_files_in_memory(["weights"], [OTHER], [OTHER.nbytes])
    else:
        (folder := tmp_path / "other").mkdir()
        OTHER.tofile(folder / "weights")
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    assert result(ort.InferenceSession(source, options)) == [101, 202]
    assert result(ort.InferenceSession(adder)) == [11, 22]


def test_an_initializer_that_is_an_input_is_replaced_and_an_unknown_one_warns(path, x):
    options = shim.SessionOptions()
    options.add_initializer("scale", shim.OrtValue.ortvalue_from_numpy(np.ones(3, np.float32)))
    options.add_initializer("other", x)
    with pytest.warns(UserWarning, match="other"):
        session = shim.InferenceSession(path, options)
    assert session.run(["y"], {"x": x})[0].tolist() == x.clip(0).tolist()


def test_a_size_is_overridden_by_its_denotation(ort, adder):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_denotation("data_batch", 2)
    session = ort.InferenceSession(adder, options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [2]


@pytest.mark.parametrize("op", ["RandomNormalLike", "RandomUniformLike"])
def test_a_seed_repeats_a_series(ort, save, op, monkeypatch):
    monkeypatch.setattr(DEFAULTS, "seed", None)
    path = save(f"g (float[2] x) => (float[2] y, float[2] z) {{ y = {op}(x) z = {op}(x) }}")

    def series(seed):
        ort.set_seed(seed)
        session = ort.InferenceSession(path)
        return [tuple(array) for _ in range(2) for array in session.run(None, FEEDS)]

    assert series(1) == series(1) != series(2) and len(set(series(1))) == 4


def test_the_optimized_model_file_runs_where_it_is_written(adder, tmp_path, ort):
    (folder := tmp_path / "elsewhere").mkdir()
    options = shim.SessionOptions()
    options.optimized_model_filepath = str(folder / "copy.onnx")
    with pytest.warns(UserWarning, match="unoptimised"):
        shim.InferenceSession(adder, options)
    (tmp_path / "weights").unlink()
    assert result(ort.InferenceSession(folder / "copy.onnx")) == [11, 22]


@pytest.mark.parametrize("name", ["copy.ort", "absent/copy.onnx"])
def test_an_optimized_model_that_is_not_written_warns(adder, tmp_path, name):
    options = shim.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / name)
    with pytest.warns(UserWarning, match="can't write"):
        assert result(shim.InferenceSession(adder, options)) == [11, 22]
    assert not (tmp_path / name).exists()


def test_profiling_writes_a_trace(ort, adder, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "mine")
    session = ort.InferenceSession(adder, options)
    assert result(session) == result(session) == [11, 22]
    with open(session.end_profiling()) as file:
        events = json.load(file)
    nodes = [(each["name"], each["args"]["op_name"]) for each in events if each["cat"] == "Node"]
    assert nodes == [("sum_kernel_time", "Add")] * 2 and file.name.startswith(str(tmp_path / "mine_"))
    assert [each["dur"] > 0 for each in events if each["name"] == "model_run"] == [True] * 2
    assert session.end_profiling() == "" and result(session) == [11, 22]


def test_the_global_pool_sizes_sessions_that_share_it(path, monkeypatch):
    load, seen = tallow.load, []
    monkeypatch.setattr(tallow, "load", lambda *arguments: seen.append(arguments[2]) or load(*arguments))
    monkeypatch.setattr(DEFAULTS, "threads", 0)
    shim.set_global_thread_pool_sizes(3, 1)
    for own in (True, False):
        shim.InferenceSession(path, shim.SessionOptions(use_per_session_threads=own))
    assert seen == [None, 3]


def test_providers_may_come_with_the_options(path):
    options = shim.SessionOptions()
    options.add_provider("CPUExecutionProvider", {"a": "1"})
    with warnings.catch_warnings(action="error"):
        session = shim.InferenceSession(path, options)
    assert session.get_provider_options() == {"CPUExecutionProvider": {"a": "1"}}
