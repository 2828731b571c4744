import io
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tallow
from frontends.onnx.models import assert_same, floats, ints, load, on_tallow, one_node, parsed
from tallow.frontends.onnx import describe, open_program

WEIGHT = floats(600)
ZEROS = {"x": np.zeros(600, np.float32)}


def adder():
    return parsed("(float[600] x) => (float[600] y) { y = Add(x, w) }", w=WEIGHT)


def zipped(member):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(member, "")
    return data.getvalue()


@pytest.mark.parametrize(
    "content, diagnosis",
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>\n<html>", "HTML"),
        (zipped("archive/data.pkl"), "PyTorch checkpoint"),
        (pickle.dumps({"weight": 1}, 2), "PyTorch checkpoint"),
        (zipped("model.onnx"), "zip archive"),
        (b'\x02\0\0\0\0\0\0\0{"', "safetensors"),
        (b"Entry not found", "it is text"),
        (adder().SerializeToString()[:900], "truncated"),
        (bytes(range(255, 0, -1)), "not an ONNX model"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, content, diagnosis):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(tallow.ModelError, match=f"m.onnx.*{diagnosis}.*\nTo fix"):
        load(tmp_path / "m.onnx")


def test_missing_files_folders_and_other_objects(tmp_path):
    (tmp_path / "inner.onnx").touch()
    for source, message in [
        (tmp_path / "no.onnx", "does not exist"),
        (tmp_path, "inner.onnx"),
        (3, "from a int"),
    ]:
        with pytest.raises(tallow.TallowError, match=message):
            load(source)


def test_no_prefix_of_a_model_loads():
    whole = parsed("(float[1] x) => (float[1] y) { y = Relu(x) }")
    del whole.opset_import[1:]
    for length in range(whole.ByteSize()):
        with pytest.raises(tallow.ModelError):
            load(whole.SerializeToString()[:length])


def test_paths_bytes_and_protos_load_and_need_the_file_no_more(tmp_path):
    onnx.save(adder(), path := tmp_path / "m.onnx")
    models = [load(source) for source in (path, str(path), path.read_bytes(), adder())]
    path.write_bytes(b"")
    for model in models:
        assert_same(model.run(ZEROS)["y"], WEIGHT)


@pytest.mark.parametrize("code", [1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16, 17, 19, 21, 22])
@pytest.mark.parametrize("raw", [False, True])
def test_tensors_of_every_type_in_both_encodings(code, raw):
    values = np.array([0, 1, 2 if code == 21 else -2, 3, 6]).astype(np.float32 if code > 15 else np.int64)
    values = values.astype(helper.tensor_dtype_to_np_dtype(code))
    model = parsed("() => (float[5] y) { y = Cast <to = 1> (w) }", 21)
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(values, "w") if raw else helper.make_tensor("w", code, [5], values)
    )
    assert_same(on_tallow(model, {}), [values.astype(np.float32)])


@pytest.mark.parametrize("dims", [[601], [599], [-600], [2, 2**62], [2**32, 2**32, 600], [1] * 40 + [600]])
def test_data_must_match_its_declared_shape(dims):
    model = adder()
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(tallow.ModelError, match="the tensor 'w'"):
        load(model)


def with_sparse_weight(indices, shape):
    model = parsed("() => (float[2, 3] y) { y = Neg(w) }")
    parts = (
        onnx.numpy_helper.from_array(np.float32([5, 7]), "w"),
        onnx.numpy_helper.from_array(np.array(indices)),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, shape))
    return model


def test_sparse_tensors():
    for indices in (ints(1, 5), [ints(0, 1), ints(1, 2)]):
        assert_same(
            on_tallow(with_sparse_weight(indices, [2, 3]), {}), [np.float32([[0, -5, 0], [0, 0, -7]])]
        )
    with pytest.raises(tallow.ModelError, match="outside its shape"):
        load(with_sparse_weight(ints(1, 6), [2, 3]))
    with pytest.raises(tallow.ModelError, match="limit"):
        load(with_sparse_weight(ints(1, 5), [2**15, 2**15]))


def save_pointing_at(path, **entries):
    model = adder()
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        weight.external_data.add(key=key, value=str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_is_read_and_travels_in_a_pickle(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/w").write_bytes(b"odd" + WEIGHT.tobytes())
    path = save_pointing_at(tmp_path / "m.onnx", location="sub/w", offset=3, length=2400)
    pickled = pickle.dumps(open_program(path).source)
    (tmp_path / "sub/w").unlink()
    assert_same(load(pickle.loads(pickled)).run(ZEROS)["y"], WEIGHT)
    with pytest.raises(tallow.ModelError, match="does not exist"):
        load(path)
    with pytest.raises(tallow.ModelError, match="came with no path"):
        load(path.read_bytes())


@pytest.mark.parametrize(
    "entries", [{"offset": 4}, {"offset": -4}, {"length": 8}, {"offset": "x"}, {"offset": 2**70}]
)
def test_external_data_must_be_all_there(tmp_path, entries):
    (tmp_path / "w").write_bytes(WEIGHT.tobytes())
    with pytest.raises(tallow.ModelError, match="'w'"):
        load(save_pointing_at(tmp_path / "m.onnx", location="w", **entries))


@pytest.mark.parametrize(
    "location", ["../secret", "a/../../secret", "..\\secret", "{}/secret", "link", "up/secret", ""]
)
def test_external_data_stays_inside_the_folder(tmp_path, location):
    (tmp_path / "secret").write_bytes(WEIGHT.tobytes())
    path = save_pointing_at(tmp_path / "model/m.onnx", location=location.format(tmp_path))
    (path.parent / "link").symlink_to("../secret")
    (path.parent / "up").symlink_to("..")
    with pytest.raises(tallow.ModelError, match="outside the model's folder"):
        load(path)


def test_the_links_of_a_hub_cache_are_followed(tmp_path):
    save_pointing_at(tmp_path / "blobs/aa", location="m.onnx_data")
    (tmp_path / "blobs/bb").write_bytes(WEIGHT.tobytes())
    (folder := tmp_path / "snapshots/rev/onnx").mkdir(parents=True)
    (folder / "m.onnx").symlink_to("../../../blobs/aa")
    (folder / "m.onnx_data").symlink_to("../../../blobs/bb")
    assert_same(load(folder / "m.onnx").run(ZEROS)["y"], WEIGHT)


def test_a_description_needs_no_support():
    found = describe(
        parsed('(float[n, 600] x) => (float[n, 600] y) { a = Add(x, w) ["odd"] y = Unheard(a) }', w=WEIGHT)
    )
    assert (found.inputs[0].shape, found.parameter_bytes) == (("n", 600), 2400)
    assert (found.op_counts, found.unsupported) == ({"Add": 1, "Unheard": 1}, {"Unheard": ["odd"]})


def test_an_ordinary_model_loads_without_the_slow_imports(tmp_path):
    onnx.save(adder(), tmp_path / "m.onnx")
    code = "import sys, tallow; tallow.load(sys.argv[1]); print({'onnx', 'ml_dtypes'} & set(sys.modules))"
    assert (
        subprocess.check_output([sys.executable, "-c", code, tmp_path / "m.onnx"], text=True).strip()
        == "set()"
    )


@pytest.mark.parametrize(
    "name, entries",
    [
        ("value_ints", [0, 64, 127, 128, -1, 2**63 - 1, -(2**63), 64 << 7] * 200),
        ("value_floats", np.arange(-600, 600, dtype=np.float32).tolist()),
        ("value_strings", ["J", "", "naïve"] * 300 + ["long" * 40, "after a long one"]),
    ],
)
@pytest.mark.parametrize("note", ["", "after the list"])
def test_a_long_list_in_an_attribute(name, entries, note):
    model, _ = one_node("Constant", [], **{name: entries})
    model.graph.node[0].attribute[0].doc_string = note
    assert on_tallow(model, {})[0].tolist() == entries


def test_an_attribute_may_have_more_entries_than_other_lists(monkeypatch):
    monkeypatch.setattr("tallow.formats.protobuf.MAX_REPEATS", 100)
    for name, entry in (("value_ints", 300), ("value_floats", 0.5), ("value_strings", "LEAF")):
        assert (
            on_tallow(one_node("Constant", [], **{name: [entry] * 999})[0], {})[0].tolist() == [entry] * 999
        )
