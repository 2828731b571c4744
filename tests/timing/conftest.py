import onnx
import pytest
from user_files import classifier


@pytest.fixture
def model_file(tmp_path):
    onnx.save(classifier(), path := tmp_path / "model.onnx")
    return path
