import hashlib
import os
import pickle
import shutil

import huggingface_hub
import numpy as np
import onnx
import pytest
from user_files import classifier, cli

import tallow
from tallow.frontends.onnx.hub import external_files

FEEDS = {"x": np.ones((1, 3, 8, 8), np.float32)}


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Stands in for the hub, whose one repository holds onnx/m.onnx with its weights beside it."""
    (tmp_path / "hub/onnx").mkdir(parents=True)
    (tmp_path / "cache/onnx").mkdir(parents=True)
    onnx.save(classifier(), tmp_path / "hub/onnx/m.onnx", save_as_external_data=True, location="w" * 150)
    asked = []

    def download(repo, file, revision):
        asked.append((repo, file, revision))
        return str(shutil.copy(tmp_path / "hub" / file, tmp_path / "cache" / file))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return asked


def test_a_model_comes_with_its_external_weights(downloads):
    model = tallow.load("hf:owner/repo@v1/onnx/m.onnx", threads=1)
    assert downloads == [("owner/repo", "onnx/m.onnx", "v1"), ("owner/repo", "onnx/" + "w" * 150, "v1")]
    expected = tallow.load(classifier(), threads=1).run(FEEDS)["y"]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).run(FEEDS)["y"], expected)
    assert "2,912" in cli("info", "hf:owner/repo/onnx/m.onnx")


@pytest.mark.parametrize("address", ["hf:", "hf:a/b", "hf:a/b/../c", "hf:a//c", "hf:a/b/absent.onnx"])
def test_bad_addresses(address, downloads):
    with pytest.raises(tallow.TallowError, match="hub"):
        tallow.load(address)
    assert len(downloads) == ("absent" in address)


@pytest.mark.parametrize("location", ["../w", "/etc/w", "C:\\w", "a\\..\\..\\w"])
def test_no_file_outside_the_folder_is_asked_for(location, tmp_path):
    model = classifier()
    for tensor, name in zip(model.graph.initializer, [location, "sub/w"], strict=False):
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value=name)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert external_files(tmp_path / "m.onnx") == ["sub/w"]


def test_files_are_found_wherever_a_tensor_can_be_and_nowhere_else(tmp_path):
    model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 21, "local": 1]>
    g (bool c) => (float[2] y, float[2] z) <uint8[1] decoy = {0}> {
        y = If(c) <then_branch = a () => (float[2] p) <float[2] w = {1, 2}> { p = Neg(w) },
                   else_branch = b () => (float[2] q) { q = Constant<value = float[2] {3, 4}>() }>
        z = local.F()
    }
    <domain: "local", opset_import: ["": 21]> F () => (r) { r = Constant<value = float[2] {5, 6}>() }""")
    then, otherwise = (each.g for each in model.graph.node[0].attribute)
    tensors = then.initializer[0], otherwise.node[0].attribute[0].t, model.functions[0].node[0].attribute[0].t
    for tensor, name in zip(tensors, ["a", "größe.bin", "z" * 200], strict=True):
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value=name)
    lookalike = tensors[0].SerializeToString().replace(b"\x01a", b"\x01b")
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.frombuffer(lookalike, "u1"), "decoy"))
    (tmp_path / "model.bin").write_bytes(model.SerializeToString())
    assert external_files(tmp_path / "model.bin") == ["a", "größe.bin", "z" * 200]
    (tmp_path / "weights.pth").write_bytes(b"PK\x03\x04" + lookalike)
    assert external_files(tmp_path / "weights.pth") == external_files(tmp_path / "absent.onnx") == []


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    try:
        path.symlink_to(os.path.relpath(target, path.parent))
    except OSError:
        pytest.skip("this account can't make links")
    return path


def cached(root, shared, repo="models--owner--repo"):
    """A model as huggingface_hub 2 leaves it. The files named in `shared` are in the store of all repos."""
    (made := root / "made" / repo).mkdir(parents=True)
    onnx.save(classifier(), made / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    folder = root / "cache" / repo / "snapshots" / ("a" * 40) / "onnx"
    for file in made.iterdir():
        digest = hashlib.sha256(repo.encode() + file.read_bytes()).hexdigest()
        blob = root / "cache" / repo / "blobs" / digest
        stored = root / "cache/blobs" / digest[:2] / digest if file.name in shared else blob
        stored.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, stored)
        link(folder / file.name, blob if stored == blob else link(blob, stored))
    return folder


@pytest.mark.parametrize("shared", [[], ["m.data"], ["m.onnx"], ["m.onnx", "m.data"]], ids=str)
def test_every_layout_of_the_cache_loads(shared, tmp_path, monkeypatch):
    folder, revisions = cached(tmp_path, shared), []
    for file in list(folder.iterdir()):
        link(tmp_path / "mine" / file.name, file)

    def download(repo, file, revision):
        revisions.append(revision)
        return str(folder.parent / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    expected = tallow.load(classifier(), threads=1).run(FEEDS)["y"]
    others = tmp_path / "mine/m.onnx", link(tmp_path / "linked", folder) / "m.onnx"
    for source in ("hf:owner/repo/onnx/m.onnx", folder / "m.onnx", *others):
        np.testing.assert_array_equal(tallow.load(source, threads=1).run(FEEDS)["y"], expected)
    assert revisions == [None, "a" * 40]
    assert "agrees with onnxruntime" in cli(
        "check", folder / "m.onnx", "--shape", "x=1,3,8,8", "--every-node"
    )


@pytest.mark.parametrize("way", ["snapshot", "blob", "store", "other repo", "other repo's entry"])
def test_links_out_of_the_cache_or_to_another_repo_are_refused(way, tmp_path):
    folder, other = cached(tmp_path, ["m.data"]), cached(tmp_path, ["m.data"], "models--other--repo")
    weights, private = folder / "m.data", shutil.copy(folder / "m.data", tmp_path / "private")
    start, target = {
        "snapshot": (weights, private),
        "blob": (folder / weights.readlink(), private),
        "store": (weights.resolve(), private),
        "other repo": (weights, other / "m.data"),
        "other repo's entry": (weights, (other / "m.data").resolve()),
    }[way]
    link(start.parent.resolve() / start.name, target)
    with pytest.raises(tallow.ModelError, match="outside the model's folder"):
        tallow.load(folder / "m.onnx")
