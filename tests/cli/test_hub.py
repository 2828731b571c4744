import pickle
import shutil

import huggingface_hub
import numpy as np
import onnx
import pytest
from user_files import classifier, cli

import tallow
from tallow.hub import external_files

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
        tensor.external_data.add(key="location", value=name)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert external_files(tmp_path / "m.onnx") == ["sub/w"]
