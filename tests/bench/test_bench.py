import json
import math

import numpy as np
import onnx
import pytest
from faulty_peers import FAULTY
from small_models import image
from user_files import classifier, cli

import tallow
from tallow.bench.comparison import Benchmark, relative_error
from tallow.bench.inputs import make_feeds
from tallow.bench.peers import PEERS, BenchmarkTask, write_for_peers
from tallow.bench.runs import judge
from tallow.ir.program import TensorInfo

QUICK = "--shape", "x=1,3,16,16", "--seconds", "0.01"


def test_each_faulty_peer_gets_its_reason_and_the_rest_are_timed(model_file):
    with Benchmark([*FAULTY, PEERS["onnxruntime"]]) as contest:
        result = contest.run(BenchmarkTask(model_file, {"x": image()}, ["y"], 1), 2, 0.001)
    assert {name: entry.problem for name, entry in result.entries.items() if not entry.timing} == {
        "wrong": "its outputs differ from onnxruntime's by 1.0e-02 of the largest value",
        "refusing": "failed: no such layer",
        "dying": "crashed with exit status 3",
        "absent": "not installed",
    }
    peer, ratio = result.speedup()
    assert peer == "onnxruntime" and result.entries["tallow"].error < 1e-5
    assert ratio.value == result.entries[peer].timing.median / result.entries["tallow"].timing.median


def test_a_saved_run_is_a_baseline(model_file, tmp_path):
    path = tmp_path / "run.json"
    assert "tallow is" in cli("bench", model_file, *QUICK, "--vs", "onnxruntime", "--json", path)
    saved = json.loads(path.read_text())
    assert (saved["version"], saved["shapes"], saved["threads"]) == (1, {"x": [1, 3, 16, 16]}, 1)
    for seconds, status, verdict in ((100, 0, "no regression"), (1e-9, 1, ": a regression")):
        saved["runtimes"]["tallow"] |= {"median": seconds, "interval": [seconds, seconds]}
        path.write_text(json.dumps(saved))
        options = "--vs", "none", "--baseline", path, "--json", path
        assert verdict in cli("bench", model_file, *QUICK, *options, status=status)
    assert json.loads(path.read_text()) == saved
    assert "was run with threads 1" in cli(
        "bench", model_file, *QUICK, "--threads", 2, "--baseline", path, status=1
    )


@pytest.mark.parametrize(
    "content, message",
    [
        (None, "can't read"),
        ("", "not a saved run"),
        ("[1]", "not a saved run"),
        ('{"version": 7}', "format version 7"),
        ('{"version": 1, "runtimes": {"tallow": {}}}', "no time for tallow"),
    ],
)
def test_a_bad_baseline_is_refused(model_file, tmp_path, content, message):
    if content is not None:
        (tmp_path / "run.json").write_text(content)
    assert message in cli("bench", model_file, "--baseline", tmp_path / "run.json", status=1)


def test_an_unknown_peer_is_refused(model_file):
    assert "choose among onnxruntime, openvino, opencv" in cli("bench", model_file, "--vs", "tvm", status=1)


def saved_run(ours, peer, spread=0.02, digest="a"):
    def entry(median):
        return {"median": median, "interval": [median * (1 - spread), median * (1 + spread)], "version": "1"}

    return {"sha256": digest, "runtimes": {"tallow": entry(ours), "peer": entry(peer)}}


@pytest.mark.parametrize(
    "now, is_regression",
    [
        (saved_run(1.3, 1), True),
        (saved_run(1.05, 1), False),
        (saved_run(1.3, 1, spread=0.3), False),
        (saved_run(1.5, 1.5), False),  # The machine is slower.
        (saved_run(1.5, 1.5, digest="b"), True),  # The model is.
        (saved_run(3, 1.5), True),
        (saved_run(1, 0.5), False),
    ],
)
def test_only_a_real_regression_counts(now, is_regression):
    assert judge(now, saved_run(1, 1)).is_regression == is_regression


@pytest.mark.parametrize(
    "found, expected, error",
    [
        ([[1.0, 4.5]], [1.0, 5.0], 0.1),
        ([np.nan, 1.0], [1.0, 1.0], math.inf),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 2.0], 0.5),
        ([1.0, 1.0], [np.nan, 1.0], math.inf),
        ([0.5], [0.0], 0.5),
        ([1000000, 3], [1000000, 4], math.inf),
        (np.ones((2, 3)), np.ones((3, 2)), math.inf),
    ],
)
def test_outputs_are_compared(found, expected, error):
    assert relative_error([np.zeros(1), np.array(found)], [np.zeros(1), np.array(expected)]) == error


def test_peers_get_fixed_sizes_and_no_weights_as_inputs(tmp_path):
    model = classifier()
    model.graph.input.append(onnx.helper.make_tensor_value_info("b1", onnx.TensorProto.FLOAT, [16]))
    onnx.save(model, path := tmp_path / "m.onnx")
    before = path.read_bytes()
    write_for_peers(BenchmarkTask(path, {"x": image(2, 5, 7)}, ["y"], 1), tmp_path / "fixed.onnx")
    (only,) = onnx.load(tmp_path / "fixed.onnx").graph.input
    assert [size.dim_value for size in only.type.tensor_type.shape.dim] == [2, 3, 5, 7]
    assert path.read_bytes() == before


def test_open_sizes_follow_their_namesakes_or_get_stated_defaults():
    ids, mask = (TensorInfo(name, np.dtype("int64"), ("batch", "length")) for name in ("ids", "mask"))
    feeds, assumptions = make_feeds([ids, mask], {"ids": (2, 7)})
    assert feeds["mask"].tolist() == [[1] * 7] * 2 and assumptions == []
    feeds, (assumption,) = make_feeds([ids])
    assert feeds["ids"].shape == (1, 128) and "batch = 1, length = 128" in assumption
    with pytest.raises(tallow.InputError, match="rank of its input 'ids'"):
        make_feeds([ids._replace(shape=None)])
    with pytest.raises(tallow.InputError, match="can't make up the input 'ids'"):
        make_feeds([ids._replace(container="sequence")])


def test_a_model_that_tallow_cannot_run_fails_with_the_peers_still_timed(tmp_path):
    model = classifier()
    model.graph.node[1].op_type, model.graph.node[1].domain = "Inverse", "com.microsoft"
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, path := tmp_path / "m.onnx")
    printed = cli("bench", path, *QUICK, "--vs", "onnxruntime", "--json", tmp_path / "run.json", status=1)
    runtimes = json.loads((tmp_path / "run.json").read_text())["runtimes"]
    assert (
        "Inverse" in printed and "median" not in runtimes["tallow"] and runtimes["onnxruntime"]["median"] > 0
    )
