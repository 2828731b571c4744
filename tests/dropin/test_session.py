"""Most tests run on both runtimes, so that onnxruntime itself vouches for what is expected."""

import contextlib
import pathlib
import pickle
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


def test_a_bound_output_stays_in_place_until_it_is_bound_again(ort, path, x):
    session, wide = ort.InferenceSession(path), np.repeat(x, 2, axis=1)
    binding = session.io_binding()
    binding.bind_cpu_input("x", wide[:, ::2])
    wide[...] = 0  # An array with gaps was copied.
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    (held,) = binding.get_outputs()
    assert held.numpy().tolist() == Y
    binding.bind_cpu_input("x", ones := np.ones_like(x))
    session.run_with_iobinding(binding)
    assert held.numpy().tolist() == [[1, 2, 3]] * 2
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(x))
    assert listed(binding.copy_outputs_to_cpu()) == [x.tolist()]
    binding.bind_output("y")
    ones[...] = 2
    session.run_with_iobinding(binding)
    assert held.numpy().tolist() == [[1, 2, 3]] * 2
    assert listed(binding.copy_outputs_to_cpu()) == [[[2, 4, 6]] * 2]


@pytest.mark.parametrize(
    "declared, fed, expected",
    [
        ("int64", np.array([3]), [3]),
        ("int64", np.array([[3, 4]]), [[3, 4]]),
        ("float", [3], [3]),
        ("int64[n]", [1.5, -2.0], [1, -2]),
        ("bool[n]", [1, 0, 2], [True, False, True]),
        ("string[n]", [1, 2], ["1", "2"]),
        ("string[n]", np.array(["a", None, np.nan, 2.5], object), ["a", "None", "nan", "2.5"]),
    ],
)
def test_feeds_that_onnxruntime_converts(ort, save, declared, fed, expected):
    session = ort.InferenceSession(save(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}"))
    assert listed(session.run(None, {"x": fed, "unused": None})) == [expected]
    if "[" not in declared:
        assert session.get_inputs()[0].shape == []
        three = np.array(3, {"float": np.float32, "int64": np.int64}[declared])
        assert listed(session.run(None, {"x": three})) == [3]


def test_output_names_may_be_any_iterable(ort, path, x):
    assert listed(ort.InferenceSession(path).run((name for name in ["best"]), {"x": x})) == [BEST]


@pytest.mark.parametrize(
    "declared, op, shape",
    [
        ("float[]", "Relu", ["n", 3]),
        ("float[?, ?]", "Transpose", [3, "n"]),
        ("float[a, b]", "Relu", ["a", 3]),
        ("int64[?, ?]", "NonZero", [2, None]),
    ],
)
def test_open_output_sizes_are_inferred(ort, save, declared, op, shape):
    session = ort.InferenceSession(save(f"g (float[n, 3] x) => ({declared} y) {{ y = {op}(x) }}"))
    assert session.get_outputs()[0].shape == shape


def test_shape_arithmetic_is_not_followed(ort, save):
    nodes = "n = Shape<end = 1>(x) s = Concat<axis = 0>(n, rest) y = Reshape(x, s)"
    path = save(f"g (float[n, 6] x) => (float[n, a, b] y) <int64[2] rest = {{2, 3}}> {{ {nodes} }}")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert ort.InferenceSession(path, options).get_outputs()[0].shape == ["n", "a", "b"]


def test_a_session_pickles(save, x):
    session = shim.InferenceSession(save("g (float[n, 3] x) => (float[] y) { y = Neg(x) }"))
    session = pickle.loads(pickle.dumps(session))
    assert listed(session.run(None, {"x": x})) == [(-x).tolist()]
    assert session.get_outputs()[0].shape == ["n", 3]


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


@pytest.mark.parametrize("providers, options", [(CPU, None), ([CPU], {"device_id": 0})])
def test_one_provider_needs_no_list(path, providers, options):
    assert shim.InferenceSession(path, None, providers, options).get_providers() == [CPU]


@pytest.mark.parametrize(
    "providers, options", [({CPU}, None), ([CPU], [{}, {}]), ([(CPU, 1)], None), ([3], None), ([CPU], 1)]
)
def test_malformed_providers_fall_back_unless_that_is_off(ort, path, providers, options):
    with pytest.warns(UserWarning, match="provider") if ort is shim else contextlib.nullcontext():
        session = ort.InferenceSession(path, providers=providers, provider_options=options)
    assert session.get_providers() == [CPU]
    with pytest.raises(ValueError, match="provider"):
        ort.InferenceSession(path, providers=providers, provider_options=options, enable_fallback=0)
    with pytest.raises(ValueError, match="provider"):
        session.set_providers(providers, options)


@pytest.mark.parametrize("asked, given", [(0, None), (1, 1), (3, 3)])
def test_the_thread_count_reaches_the_model(path, monkeypatch, asked, given):
    load, seen = tallow.load, []
    monkeypatch.setattr(tallow, "load", lambda *arguments: seen.append(arguments[2]) or load(*arguments))
    options = shim.SessionOptions()
    options.intra_op_num_threads = asked
    shim.InferenceSession(path, options)
    assert seen == [given]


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
