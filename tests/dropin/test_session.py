"""Most tests run on both runtimes, so that onnxruntime itself vouches for what is expected."""

import pathlib
import queue
import threading
import warnings

import numpy as np
import onnxruntime
import pytest

import tallow
import tallow.onnxruntime as shim
from tallow.onnxruntime.capi.onnxruntime_pybind11_state import Fail

Y, BEST = [[1, 0, 9], [9, 2, 3]], [2, 0]
CPU = "CPUExecutionProvider"


@pytest.fixture(params=[onnxruntime, shim], ids=["real", "tallow"])
def ort(request):
    return request.param


def listed(arrays):
    return [array.tolist() for array in arrays]


def test_run_returns_the_outputs_asked_for(ort, path, x):
    for source in (path, pathlib.Path(path), pathlib.Path(path).read_bytes()):
        session = ort.InferenceSession(source)
        assert listed(session.run(None, {"x": x})) == listed(session.run([], {"x": x})) == [Y, BEST]
    assert listed(session.run(["best", "y"], {"x": x})) == [BEST, Y]
    assert listed(session.run(output_names=("best",), input_feed={"x": x.tolist()})) == [BEST]
    assert listed(session.run(["y"], {"x": ort.OrtValue.ortvalue_from_numpy(x)})) == [Y]
    assert listed(session.run(["best"], {"x": x, "scale": np.array([0, -1, 0], np.float32)})) == [[1, 0]]


def test_a_session_describes_its_model(ort, path):
    session = ort.InferenceSession(path, providers=[CPU])
    described = [*session.get_inputs(), *session.get_outputs(), *session.get_overridable_initializers()]
    assert [(each.name, each.type, each.shape) for each in described] == [
        ("x", "tensor(float)", ["batch", 3]),
        ("y", "tensor(float)", ["batch", 3]),
        ("best", "tensor(int64)", ["batch"]),
        ("scale", "tensor(float)", [3]),
    ]
    meta = session.get_modelmeta()
    assert (meta.producer_name, meta.graph_name, meta.version) == ("tests", "scaled", 3)
    assert meta.custom_metadata_map == {"labels": "cat,dog"}
    assert session.get_providers() == session._providers == [CPU]
    assert session.get_provider_options() == session._provider_options == {CPU: {}}
    assert (session._model_path, session._model_bytes) == (path, None)


def test_types_and_open_sizes(ort, save):
    inputs = "double[?, 2] a, bool b, string[n] c, float16[1] d, seq(int32[2]) e"
    outputs = "double[?, 2] v, bool w, string[n] x, float16[1] y, seq(int32[2]) z"
    nodes = " ".join(f"{y} = Identity({x})" for x, y in zip("abcde", "vwxyz", strict=True))
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 2)
    session = ort.InferenceSession(save(f"g ({inputs}) => ({outputs}) {{ {nodes} }}"), options)
    assert [(each.type, each.shape) for each in session.get_inputs()] == [
        ("tensor(double)", [None, 2]),
        ("tensor(bool)", []),
        ("tensor(string)", [2]),
        ("tensor(float16)", [1]),
        ("seq(tensor(int32))", []),
    ]
    feeds = [np.ones((1, 2)), np.array(True), np.array(["a", "b"]), np.ones(1, "f2"), [np.ones(2, "i4")]]
    *tensors, sequence = session.run(None, dict(zip("abcde", feeds, strict=True)))
    assert (listed(tensors), listed(sequence)) == ([[[1, 1]], True, ["a", "b"], [1]], [[1, 1]])


def test_a_subclass_keeps_its_own_attributes(ort, path, x):
    class Session(ort.InferenceSession):
        def __init__(self, path):
            super().__init__(path, providers=[(CPU, {})])
            self._model = self._run = "mine"

        def run(self, x):
            return super().run(["best"], {"x": x})

    session = Session(path)
    session.set_providers([CPU], [{}])
    assert listed(session.run(x)) == [BEST]


def test_errors_have_the_classes_that_clients_catch(ort, path, save, x, tmp_path):
    errors = ort.capi.onnxruntime_pybind11_state
    session = ort.InferenceSession(path)
    for error, call in [
        (errors.NoSuchFile, lambda: ort.InferenceSession(tmp_path / "absent.onnx")),
        (errors.InvalidProtobuf, lambda: ort.InferenceSession(b"<html>not a model</html>")),
        (errors.InvalidArgument, lambda: session.run(None, {"x": x.astype(np.float64)})),
        (errors.InvalidArgument, lambda: session.run(None, {"x": x[0]})),
        (errors.InvalidArgument, lambda: session.run(["z"], {"x": x})),
        (ValueError, lambda: session.run(None, {})),
    ]:
        with pytest.raises(error) as raised:
            call()
        assert ort is onnxruntime or (isinstance(raised.value, tallow.TallowError) and raised.value.remedy)
    with pytest.raises(AttributeError):
        ort.SessionOptions().intra_op_threads = 1


def test_an_unknown_op_is_refused_by_name(save):
    with pytest.raises(shim.capi._pybind_state.NotImplemented, match="Frobnicate"):
        shim.InferenceSession(save("g (float[1] x) => (float[1] y) { y = Frobnicate(x) }"))


def test_run_async_calls_back_with_outputs_or_an_error(ort, path, x):
    options, answers = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(path, options)
    session.run_async(["y"], {"x": x}, lambda *answer: answers.put(answer), "mine")
    outputs, data, error = answers.get(timeout=300)
    assert (listed(outputs), data, error) == ([Y], "mine", "")
    session.run_async(["y"], {"x": x[0]}, lambda *answer: answers.put(answer), None)
    outputs, _, error = answers.get(timeout=300)
    assert not outputs and "x" in error


def test_io_binding(ort, path, x):
    session, y = ort.InferenceSession(path), np.empty((2, 3), np.float32)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("best")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    assert y.tolist() == Y and listed(binding.copy_outputs_to_cpu()) == [BEST, Y]

    value, result = ort.OrtValue.ortvalue_from_numpy(x), ort.OrtValue.ortvalue_from_shape_and_type([2, 3], 1)
    binding.clear_binding_outputs()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", result)
    value.update_inplace(np.ones((2, 3), np.float32))
    session.run_with_iobinding(binding)
    assert result.numpy().tolist() == binding.get_outputs()[0].numpy().tolist() == [[1, 2, 3]] * 2


@pytest.mark.parametrize(
    "arguments",
    [
        ("x", "cuda", 0, np.float32, [2, 3], 64),
        ("x", "cpu", 0, np.float32, [2, 3], 0),
        ("q", "cpu", 0, 1, [0], 0),
    ],
)
def test_bindings_that_cannot_work_are_refused(path, arguments):
    with pytest.raises(tallow.InputError):
        shim.InferenceSession(path).io_binding().bind_input(*arguments)


def test_ort_values(ort, path, x):
    value = ort.OrtValue.ortvalue_from_numpy(x)
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 3], "tensor(float)", 1)
    assert (value.device_name(), value.data_ptr(), value.tensor_size_in_bytes()) == ("cpu", x.ctypes.data, 24)
    assert value.is_tensor() and value.has_value() and np.from_dlpack(value).tolist() == x.tolist()
    (best,) = ort.InferenceSession(path).run_with_ort_values(["best"], {"x": value})
    assert best.numpy().tolist() == BEST


def test_enums_match():
    for name in (
        "GraphOptimizationLevel",
        "ExecutionMode",
        "ExecutionOrder",
        "OrtMemType",
        "OrtAllocatorType",
    ):
        for member, value in getattr(shim, name).__members__.items():
            assert int(getattr(getattr(onnxruntime, name), member)) == value


def test_cuda_falls_back_with_one_warning(path, x):
    providers = ["TensorrtExecutionProvider", ("CUDAExecutionProvider", {"device_id": 0}), (CPU, {"a": 1})]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        session = shim.InferenceSession(path, providers=providers)
        assert listed(session.run(["y"], {"x": x})) == [Y]
    assert [(each.filename, "CUDA" in str(each.message)) for each in caught] == [(__file__, True)]
    assert session.get_provider_options() == {CPU: {"a": "1"}}


@pytest.mark.parametrize(
    "providers, options", [(CPU, None), ([CPU], [{}, {}]), ([(CPU, 1)], None), ([3], None)]
)
def test_malformed_providers(path, providers, options):
    with pytest.raises(tallow.InputError, match="provider"):
        shim.InferenceSession(path, providers=providers, provider_options=options)


@pytest.mark.parametrize("asked, given", [(0, None), (1, 1), (3, 3)])
def test_the_thread_count_reaches_the_model(path, monkeypatch, asked, given):
    load, seen = tallow.load, []
    monkeypatch.setattr(tallow, "load", lambda *arguments: seen.append(arguments[2]) or load(*arguments))
    options = shim.SessionOptions()
    options.intra_op_num_threads = asked
    shim.InferenceSession(path, options)
    assert seen == [given]


def test_added_initializers_are_used_or_refused(path, x):
    options = shim.SessionOptions()
    options.add_initializer("scale", shim.OrtValue.ortvalue_from_numpy(np.ones(3, np.float32)))
    assert listed(shim.InferenceSession(path, options).run(["y"], {"x": x})) == [x.clip(0).tolist()]
    options.add_initializer("other", x)
    with pytest.raises(tallow.ModelError, match="other"):
        shim.InferenceSession(path, options)


def test_terminate_ends_a_running_call(save):
    body = "b (int64 i, bool go, float a) => (bool on, float c) { on = Identity(go) c = Neg(a) }"
    session = shim.InferenceSession(
        save(f'g (bool go, float x) => (float y) {{ y = Loop<body = {body}>("", go, x) }}')
    )
    options, feeds = shim.RunOptions(), {"go": np.array(True), "x": np.array(1, np.float32)}
    threading.Timer(0.2, setattr, (options, "terminate", True)).start()
    for _ in range(2):
        with pytest.raises(Fail):
            session.run(None, feeds, options)
    options.terminate = False
    assert listed(session.run(None, feeds | {"go": np.array(False)}, options)) == [1]


def test_the_webgpu_provider_is_the_gpu(path, x):
    if len(tallow.devices()) < 2:
        pytest.skip("there is no GPU")
    session = shim.InferenceSession(path)
    session.set_providers(["WebGpuExecutionProvider"])
    assert session.get_providers() == ["WebGpuExecutionProvider", CPU]
    with tallow.profile() as profile:
        assert listed(session.run(["y"], {"x": x})) == [Y]
    assert [step.device for step in profile.steps] == [tallow.device("gpu").name]
