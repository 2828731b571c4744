import onnx
import pytest
from PIL import Image
from user_files import classifier, photo


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TALLOW_THREADS", "1")


@pytest.fixture
def model(tmp_path):
    onnx.save(classifier(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def photos(tmp_path):
    """Makes a folder of that many pictures."""

    def make(count, height=12, width=16):
        (tmp_path / "in").mkdir()
        for number in range(count):
            Image.fromarray(photo(height, width, seed=number)).save(tmp_path / f"in/{number:03}.png")
        return tmp_path / "in"

    return make
