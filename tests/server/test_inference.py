"""ONNX models, through Triton's own client."""

import json
import socket
import threading

import numpy as np
import onnx
import pytest

triton = pytest.importorskip("tritonclient.http")

from frontends.onnx.models import parsed  # noqa: E402
from server.servers import command, serving  # noqa: E402
from small_models import classifier, classify, endless_loop, image, lookup, positives, sum_and_product  # noqa: E402
from tritonclient.utils import InferenceServerException, np_to_triton_dtype  # noqa: E402
from user_files import cli, text_model  # noqa: E402

import tallow  # noqa: E402
from tallow.cli.language_options import is_language_model  # noqa: E402
from tallow.cli.serve import _load_warm  # noqa: E402
from tallow.server.batching import Batcher  # noqa: E402
from tallow.server.inference import InferenceService  # noqa: E402
from tallow.server.tensors import DTYPES  # noqa: E402

INFER = "/v2/models/m/infer"
A, B = np.float32([[1, 2, 3]]), np.float32([[4, 5, 6]])


def served(source, max_batch=1, **options):
    return serving(
        InferenceService("m", lambda: tallow.load(source, threads=1), max_batch, 1 << 20), **options
    )


def client_of(server):
    return triton.InferenceServerClient(f"127.0.0.1:{server.port}")


def inputs_of(binary=True, **feeds):
    return [
        triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary
        )
        for name, array in feeds.items()
    ]


def body_of(**feeds):
    return json.loads(triton.InferenceServerClient.generate_request_body(inputs_of(False, **feeds))[0]) | {
        "parameters": {}
    }


@pytest.fixture(scope="module")
def server():
    with served(sum_and_product()) as address:
        yield address


def test_health_and_metadata(server):
    with client_of(server) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("m", "1")
        assert not client.is_model_ready("other") and not client.is_model_ready("m", "2")
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        assert client.get_model_metadata("m")["inputs"][1] == {
            "name": "b",
            "datatype": "FP32",
            "shape": [-1, 3],
        }
        with pytest.raises(InferenceServerException, match=r"404.*'m', and not 'other'"):
            client.infer("other", inputs_of(a=A, b=B))


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_binary_and_json_tensors_mix(server, compression):
    outputs = [triton.InferRequestedOutput("product", False), triton.InferRequestedOutput("sum")]
    options = {"outputs": outputs, "request_id": "é", "request_compression_algorithm": compression}
    with client_of(server) as client:
        result = client.infer("m", inputs_of(False, a=A) + inputs_of(b=B), **options)
    assert result.get_response()["id"] == "é" and result.get_output("product")["data"] == [4, 10, 18]
    np.testing.assert_array_equal(result.as_numpy("sum"), A + B)


def test_every_datatype():
    feeds = {name: np.array([[0, 1, 100]]).astype(dtype) for name, dtype in DTYPES.items()}
    feeds |= {"BYTES": np.array([["", "é\0", "日本"]], object), "UINT64": np.uint64([[2**64 - 1, 0, 1]])}
    declared = [
        [
            onnx.helper.make_tensor_value_info(
                name + end, onnx.helper.np_dtype_to_tensor_dtype(DTYPES[name]), [1, 3]
            )
            for name in feeds
        ]
        for end in ("", "'")
    ]
    nodes = [onnx.helper.make_node("Identity", [name], [name + "'"]) for name in feeds]
    with served(onnx.helper.make_model(onnx.helper.make_graph(nodes, "g", *declared))) as server:
        with client_of(server) as client:
            result = client.infer("m", inputs_of(**feeds))
        entries = [
            {"name": name, "datatype": name, "shape": [1, 3], "data": feeds[name].tolist()} for name in feeds
        ]
        written = server.ask(INFER, {"inputs": entries})[1]["outputs"]
    for (name, array), entry in zip(feeds.items(), written, strict=True):
        expected = [text.encode() for text in array[0]] if name == "BYTES" else array[0].tolist()
        assert result.as_numpy(name + "'").tolist() == [expected]
        assert (entry["datatype"], entry["data"]) == (name, array[0].tolist())


def test_maps_and_sequences():
    graph = """(seq(float[k]) s, map(string, float) d) => (seq(float[k]) t, seq(map(int64, float)) z) {
        t = Identity(s)
        v = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (d)
        z = ai.onnx.ml.ZipMap <classlabels_int64s = [7, 9]> (v) }"""
    model = text_model(graph)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    feeds = {"s/0": A[0], "s/1": B[0, :2], "d/keys": np.array(["b"], object), "d/values": np.float32([0.5])}
    with served(model) as server, client_of(server) as client:
        described = client.get_model_metadata("m")["outputs"]
        result = client.infer(
            "m",
            inputs_of(**feeds),
            outputs=[triton.InferRequestedOutput(name) for name in ("t", "z/values", "z/keys")],
        )
    assert [(each["name"], each["datatype"]) for each in described] == [
        ("t/0", "FP32"),
        ("z/keys", "INT64"),
        ("z/values", "FP32"),
    ]
    assert [result.as_numpy(name).tolist() for name in ("t/1", "z/keys", "z/values")] == [
        [4, 5],
        [7, 9],
        [[0, 0.5]],
    ]
    assert result.as_numpy("z/values").dtype == np.float32


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"name": "c"}, "'c'"),
        ({"name": "b"}, "no other input has"),
        ({"shape": [3, 1]}, "has shape [3, 1]"),
        ({"shape": [2**62, 2**62]}, "3 elements"),
        ({"shape": [2**40, 0], "data": []}, "but for its zeros"),
        ({"shape": [-1, 3]}, "shape"),
        ({"datatype": "FP64"}, "the model takes float32"),
        ({"datatype": ["FP32"]}, "datatype"),
        ({"datatype": "INT8", "data": [1, 2, 300]}, "not INT8"),
        ({"datatype": "INT8", "data": [1, 2, 0.5]}, "has a float"),
        ({"data": [1, 2, "3"]}, "has a str"),
        ({"data": [1, 2, 1e300]}, "overflow"),
        ({"data": [[1], [2, 3]]}, "has a list"),
        ({"data": None}, "either data or"),
        ({"data": None, "parameters": {"binary_data_size": 12}}, "0 bytes left"),
        ({"parameters": {"shared_memory_region": "r"}}, "inputs[0].parameters.shared_memory_region"),
    ],
    ids=str,
)
def test_bad_inputs(server, changes, cause):
    body = body_of(a=A, b=B)
    body["inputs"][0] |= changes
    status, reply = server.ask(INFER, body)
    assert status == 400 and cause in reply["error"]


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"sequence_id": 3}, "sequence_id"),
        ({"priority": 1}, "priority"),
        ({"outputs": [triton.InferRequestedOutput("sum", class_count=2)]}, "classification"),
        ({"outputs": [triton.InferRequestedOutput("some")]}, "'some'"),
        ({"inputs": inputs_of(a=A)}, "missing 'b'"),
        ({"inputs": inputs_of(a=np.array([b"\xff"], object))}, "utf-8"),
        ({"inputs": inputs_of(a=np.zeros((10**6, 3), np.float32))}, "413"),
        (
            {
                "inputs": inputs_of(a=np.zeros((10**6, 3), np.float32)),
                "request_compression_algorithm": "gzip",
            },
            "413",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(server, options, cause):
    with client_of(server) as client:
        with pytest.raises(InferenceServerException, match=cause):
            client.infer("m", **{"inputs": inputs_of(a=A, b=B)} | options)
        assert client.infer("m", inputs_of(a=A, b=B)).as_numpy("sum").tolist() == [[5, 7, 9]]


def test_binary_data_that_does_not_add_up(server):
    body, length = triton.InferenceServerClient.generate_request_body(inputs_of(a=A, b=B))
    for data, claimed in [(body[:-1], length), (body + b"x", length), (body, len(body) + 1), (body, -1)]:
        assert server.ask(INFER, data, Inference_Header_Content_Length=str(claimed))[0] == 400


@pytest.fixture
def together(monkeypatch):
    """Queues all the requests before the model takes one. Gives the replies, and the number of calls."""
    gate, take = threading.Event(), Batcher._take
    monkeypatch.setattr(Batcher, "_take", lambda self: gate.wait(60) and take(self))

    def ask(source, requests, max_batch=8):
        with served(source, max_batch) as server:
            connections = []
            for feeds in requests:
                connections.append(server.send(INFER, body_of(**feeds)))
                server.wait_for("requests_queued", len(connections))
            gate.set()
            replies = [json.load(connection.getresponse()) for connection in connections]
            assert (
                server.metric("queue_seconds_count")
                == server.metric("compute_seconds_count")
                == len(requests)
            )
            return [reply.get("error") or reply["outputs"][0]["data"] for reply in replies], server.metric(
                "batch_size_count"
            )

    return ask


@pytest.mark.parametrize("max_batch, calls", [(1, 6), (4, 4), (16, 2)])
def test_batches(together, max_batch, calls):
    images = [
        image(rows, 8, width, seed)
        for seed, (rows, width) in enumerate([(1, 8), (2, 8), (1, 9), (1, 8), (5, 8), (1, 8)])
    ]
    replies, made = together(classifier(), [{"x": x} for x in images], max_batch)
    for x, reply in zip(images, replies, strict=True):
        np.testing.assert_allclose(reply, classify(x).ravel(), atol=1e-5)
    assert made == calls


@pytest.mark.parametrize("at", [0, 2])
def test_a_bad_request_harms_no_other_in_its_batch(together, at):
    replies, _ = together(lookup(), [{"ids": np.int64([99 if index == at else index])} for index in range(5)])
    assert "99" in replies.pop(at)
    assert replies == [[2 * index, 2 * index + 1] for index in range(5) if index != at]


@pytest.mark.parametrize(
    "source, expected",
    [
        (text_model("(float[n] x) => (float[n] y) { y = Softmax(x) }"), [[1], [1], [1]]),
        (text_model("(float[n] x) => (float[1] y) { y = ReduceSum(x) }"), [[1], [-2], [3]]),
        (positives(), [[2], [], [6]]),
    ],
    ids=["mixes rows", "has no rows", "has as many as it finds"],
)
def test_models_that_cannot_be_batched_run_singly(together, caplog, source, expected):
    assert together(source, [{"x": np.float32([value])} for value in (1, -2, 3)]) == (expected, 3)
    assert "will not be batched" in caplog.text


def test_a_full_queue_and_clients_that_leave():
    endless = body_of(x=np.float32([1]), turns=np.array(2**62))
    with served(endless_loop(), max_requests=2) as server:
        first = server.send(INFER, endless)
        server.wait_for("requests_running", 1)
        second = server.send(INFER, endless)
        server.wait_for("requests_queued", 1)
        assert server.ask(INFER, endless)[0] == 429
        second.close()
        server.wait_for("requests_queued", 0)
        first.close()
        server.wait_for("requests_running", 0)
        assert server.ask(INFER, body_of(x=np.float32([1]), turns=np.array(3)))[1]["outputs"][0]["data"] == [
            -1
        ]


def test_the_command(tmp_path):
    (path := tmp_path / "net.v2.onnx").write_bytes(classifier())
    with (
        command(path, "--max-batch", 4, "--shape", "1,3,8,8", "--api-key", "k") as (_, server),
        client_of(server) as client,
    ):
        result = client.infer("net.v2", inputs_of(x=image()), headers={"Authorization": "Bearer k"})
        np.testing.assert_allclose(result.as_numpy("y"), classify(image()), atol=1e-5)
        with pytest.raises(InferenceServerException, match="401"):
            client.infer("net.v2", inputs_of(x=image()))


def test_commands_that_fail(tmp_path):
    onnx.save(text_model("(float[1] x) => (float[1] y) { y = Neg(x) }"), path := tmp_path / "fixed.onnx")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for words, cause in [
            ([path, "--port", taken.getsockname()[1]], "can't listen"),
            ([path, "--port", 0, "--api-key", ""], "key is empty"),
            ([path, "--port", 0, "--max-batch", 2], "no open first axis"),
            ([tmp_path / "absent.gguf", "--port", 0], "absent.gguf"),
        ]:
            assert cause in cli("serve", *words, status=1)


def test_which_models_are_language_models(tmp_path):
    (tmp_path / "sha256-1").write_bytes(b"GGUF")
    (tmp_path / "model").write_bytes(lookup())
    sources = [
        tmp_path,
        tmp_path / "sha256-1",
        "hf:a/b-0.5B",
        "hf:a/b/c.gguf",
        tmp_path / "model",
        "hf:a/b/c.onnx",
    ]
    assert [is_language_model(str(source)) for source in sources] == [True] * 4 + [False] * 2


@pytest.mark.parametrize("shapes", [{}, {"x": (1, 144, 2, 2)}], ids=["open", "given"])
def test_a_server_packs_for_all_sizes_unless_it_is_given_some(tmp_path, shapes):
    w = np.random.default_rng(len(shapes)).standard_normal((144, 144, 3, 3), np.float32)
    text = "(float[n, 144, h, w] x) => (y) { y = Conv <pads = [1, 1, 1, 1]> (x, kernel) }"
    (path := tmp_path / "model.onnx").write_bytes(parsed(text, kernel=w).SerializeToString())
    model = _load_warm(str(path), "cpu", 1, "f32", shapes, 1)
    packed = tallow.stats().weights_packed
    for batch, side in (1, 1), (1, 6), (1, 40), (48, 2):
        model.run({"x": np.ones((batch, 144, side, side), np.float32)})
    assert (tallow.stats().weights_packed > packed) == bool(shapes)
