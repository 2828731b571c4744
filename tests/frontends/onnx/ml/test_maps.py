"""Maps and string labels through every front: Model, the drop-in module and the command line."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from user_files import cli

import tallow
import tallow.onnxruntime
from frontends.onnx.ml.checks import assert_same_outputs
from frontends.onnx.models import floats, load, on_onnxruntime
from tallow.cli.first_difference import compare
from tallow.frontends.onnx.registry import ML

X = floats(5, 2)
LABELS = ["b", "c", "a"]


def classifier(*, takes_map=False):
    """As scikit-learn's are exported."""
    scores = helper.make_map_type_proto(onnx.TensorProto.STRING, helper.make_tensor_type_proto(1, []))
    weights = {"coefficients": floats(6).tolist(), "intercepts": [0.0] * 3, "post_transform": "SOFTMAX"}
    nodes = [
        helper.make_node(
            "LinearClassifier", ["x"], ["l", "p"], domain=ML, classlabels_strings=LABELS, **weights
        ),
        helper.make_node("Identity", ["l"], ["label"]),
        helper.make_node("ZipMap", ["p"], ["scores"], domain=ML, classlabels_strings=LABELS),
    ]
    given = helper.make_tensor_value_info("x", 1, ["n", 2])
    if takes_map:
        nodes.insert(
            0, helper.make_node("DictVectorizer", ["row"], ["x"], domain=ML, int64_vocabulary=[3, -8])
        )
        kind = helper.make_map_type_proto(onnx.TensorProto.INT64, helper.make_tensor_type_proto(1, []))
        given = helper.make_value_info("row", kind)
    outputs = [
        helper.make_tensor_value_info("label", onnx.TensorProto.STRING, ["n"]),
        helper.make_value_info("scores", helper.make_sequence_type_proto(scores)),
    ]
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(ML, 3)]
    return helper.make_model(
        helper.make_graph(nodes, "g", [given], outputs), opset_imports=opsets, ir_version=10
    )


WANTED = on_onnxruntime(classifier(), {"x": X})


def test_every_way_to_call_gives_the_same_new_objects():
    model, feeds = load(classifier()), {"x": X}
    assert model.warm()
    for _ in range(2):  # The second time each is a known call.
        labels = np.empty(len(X), object)
        results = [model.run(feeds), model.submit(feeds).result(), model.run(feeds, timeout=60)]
        results += [model.run(feeds, out={"label": labels}), model.run(feeds, on_device=True)]
        assert labels.tolist() == WANTED[0].tolist()
        assert_same_outputs(model.run(feeds, ["scores", "label"]).values(), WANTED[::-1])
        assert_same_outputs(model.run(feeds, ["label"]).values(), WANTED[:1])
        for result in results:
            assert_same_outputs(result.values(), WANTED)
            result["label"][:] = "changed"
            result["scores"][0].clear()


def test_a_known_call_needs_no_stages(monkeypatch):
    model = load(classifier())
    model.run({"x": X})
    monkeypatch.delattr("tallow.runtime.function.Function._run_stages")
    assert_same_outputs(model.run({"x": X}).values(), WANTED)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_map_gives_each_sample_its_own_dict(batch_size):
    results = list(load(classifier()).map(X, batch_size=batch_size))
    labels, scores = ([result[name] for result in results] for name in ("label", "scores"))
    assert_same_outputs([np.stack(labels), scores], WANTED)


def test_the_drop_in_module_describes_and_runs_maps():
    encoded = classifier(takes_map=True).SerializeToString()
    ours, theirs = (module.InferenceSession(encoded) for module in (tallow.onnxruntime, onnxruntime))
    for found, wanted in zip(
        *(each.get_inputs() + each.get_outputs() for each in (ours, theirs)), strict=True
    ):
        assert (found.name, found.type) == (wanted.name, wanted.type)
    for row in ({3: 1.5, 4: 2.0}, {-8: 1}):
        assert_same_outputs(ours.run(None, {"row": row}), theirs.run(None, {"row": row}))


@pytest.mark.parametrize(
    "row, message",
    [
        ([{3: 1.0}], "is a list, not a dict"),
        (X, "is a ndarray, not a dict"),
        ({"3": 1.0}, "has the key '3'"),
        ({3.5: 1.0}, "has the key 3.5"),
        ({3: "1"}, "has the value '1'"),
        ({3: None}, "has the value None"),
        ({2**70: 1.0}, "a key of the input 'row' is too large"),
    ],
)
def test_a_wrong_map_is_refused(row, message):
    with pytest.raises(
        tallow.InputError, match=f"{message}\nTo fix: feed it as a dict from int64 to float32"
    ):
        load(classifier(takes_map=True)).run({"row": row})


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "rows.onnx")
    onnx.save(classifier(takes_map=True), "map.onnx")
    (tmp_path / "row.json").write_text(json.dumps({"row": {3: float(X[0, 0]), -8: float(X[0, 1])}}))
    (tmp_path / "x.json").write_text(json.dumps(X.tolist()))

    def run(line, status=0):
        return cli(*line.split(), status=status)

    return run


@pytest.mark.parametrize("arguments, rows", [("rows.onnx x=x.json", 5), ("map.onnx row.json", 1)])
def test_run_saves_maps_as_keys_and_values(command, arguments, rows):
    command(f"run {arguments} -o out.npz")
    with np.load("out.npz") as saved:
        scores = [
            dict(zip(saved["scores/keys"].tolist(), row, strict=True)) for row in saved["scores/values"]
        ]
        assert_same_outputs([saved["label"].astype(object), scores], [each[:rows] for each in WANTED])


def test_the_other_commands_take_maps(command):
    assert "sequence map(string) float32" in command("info map.onnx")
    assert "agrees with onnxruntime" in command("check rows.onnx")
    assert "at every node" in command("check map.onnx --inputs row.json --every-node")
    assert "LinearClassifier" in command("explain map.onnx --inputs row.json")
    assert "compiled" in command("warm map.onnx")
    assert "with --inputs" in command("check map.onnx", status=1)
    assert "does not name the inputs" in command("run rows.onnx x.json", status=1)


def test_check_sees_a_wrong_score_in_a_map():
    assert not compare("y", [{1: 0.5}], [{1: 0.5 + 1e-7}]).departure
    assert compare("y", [{1: 0.5}], [{1: 0.6}]).departure and compare("y", [{1: 0.5}], [{2: 0.5}]).departure


def test_map_writes_a_column_for_each_class(command, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    (tmp_path / "in").mkdir()
    for number, row in enumerate(X):
        np.save(f"in/{number}.npy", row)
    command("map rows.onnx in -o out")
    table = parquet.read_table("out").to_pydict()
    assert_same_outputs([np.array(table["label"], object), table["scores"]], WANTED)
