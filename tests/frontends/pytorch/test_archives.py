import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from click.testing import CliRunner

import tallow
from frontends.pytorch.archives import edited, parts_of, saved, zipped
from tallow.cli import main

torch = pytest.importorskip("torch")
nn = torch.nn

from frontends.pytorch.programs import PROGRAMS, Calling, assert_same, pair  # noqa: E402


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.head, self.shift = nn.Linear(8, 4), torch.arange(8.0)[::2]
        self.register_buffer("gain", torch.full((4,), 2.0), persistent=False)

    def forward(self, image):
        pooled = self.features(image).mean((2, 3))
        return {"logits": self.head(pooled) * self.gain + self.shift, "pooled": pooled}


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    module = Network().eval().requires_grad_(False)
    return module, saved(module, torch.randn(2, 3, 6, 7), open_axes=(0, 2, 3))


@pytest.mark.parametrize("function", PROGRAMS)
def test_programs(function):
    model = tallow.load(saved(Calling(function), *pair(4)), threads=1)
    for inputs in (pair(4, 1), pair(5, -1)):
        assert_same(model(*inputs), function(*inputs))


def test_a_network_keeps_its_names_and_its_open_sizes(network):
    (module, archive), x = network, torch.randn(1, 3, 9, 4)
    model = pickle.loads(pickle.dumps(tallow.load(archive)))
    assert_same(model.run({"image": x}), module(x))
    assert_same(model(image=x).pooled, module(x)["pooled"])
    report = str(model.explain({"image": x}))
    assert "features.0" in report and "test_archives.py:" in report


def test_a_decomposed_network(network):
    module, x = network[0], torch.randn(3, 3, 6, 7)
    assert_same(tallow.load(saved(module, x[:2], decomposed=True)).run({"image": x}), module(x))


def test_it_runs_where_torch_cannot_be_imported(network, tmp_path):
    (module, archive), x = network, torch.ones(1, 3, 5, 5)
    (tmp_path / "model.pt2").write_bytes(archive)
    code = """
import sys
sys.modules["torch"] = sys.modules["sympy"] = None
import numpy, tallow
print(*tallow.load(sys.argv[1])(numpy.ones((1, 3, 5, 5), "f4")).logits[0])
"""
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model.pt2"])
    np.testing.assert_allclose(list(map(float, printed.split())), module(x)["logits"][0], 1e-5)


@pytest.mark.parametrize(
    "command, expected",
    [("info", "aten.conv2d"), ("explain", "conv2d"), ("run {0}/x.npz", "logits")],
)
def test_commands(network, tmp_path, command, expected):
    (tmp_path / "model.pt2").write_bytes(network[1])
    np.savez(tmp_path / "x.npz", image=np.ones((1, 3, 5, 5), np.float32))
    name, *options = command.format(tmp_path).split()
    result = CliRunner().invoke(main, [name, str(tmp_path / "model.pt2"), *options])
    assert result.exit_code == 0 and expected in result.output, result.output


def test_sizes_that_the_export_ruled_out_are_refused():
    def function(x, y):
        is_usual = x.shape[0] % 3 == 1 and x.shape[0] < 10 and y.shape[0] ** 0.5 > 2
        return x.repeat(2, 1) + y if is_usual else x

    model = tallow.load(saved(Calling(function), pair(4)[0], pair(8)[0]))
    assert_same(model(pair(7)[0], pair(14)[0]), function(pair(7)[0], pair(14)[0]))
    for rows, others, reason in [(5, 10, "% 3"), (10, 20, "<= 9"), (4, 9, "2 \\*"), (1, 2, "0.5")]:
        with pytest.raises(tallow.ShapeError, match=f"exported only for .*{reason}"):
            model(pair(rows)[0], pair(others)[0])


def test_an_op_that_we_lack_is_named_with_its_module_and_line():
    module = nn.Module()
    module.inner = Calling(lambda x, y: x.lgamma() + y)
    module.forward = lambda x, y: module.inner(x, y)
    with pytest.raises(tallow.ModelError, match=r"(?s)lgamma in inner at .*\.py:\d+.*aten.lgamma.*To fix"):
        tallow.load(saved(module, *pair(2)))


def test_a_program_with_state_is_refused():
    with pytest.raises(tallow.ModelError, match=r"(?s)num_batches_tracked.*eval"):
        tallow.load(saved(nn.BatchNorm1d(6), pair(3)[0]))


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda model: model["schema_version"].update(major=9), r"schema version 9\.\d+"),
        (lambda model: model["schema_version"].update(minor=999), r"schema version 8\.999"),
        (lambda model: model["guards_code"].append("__import__('os').getpid()"), "size expression"),
        (lambda model: model["guards_code"].append("(" * 5000 + "1" + ")" * 5000), "size expression"),
        (lambda model: model["graph_module"]["graph"]["nodes"].reverse(), "damaged"),
        (lambda model: model["graph_module"]["graph"]["nodes"][0].update(target="os.system"), "can't run"),
    ],
)
def test_hostile_programs(network, change, message):
    with pytest.raises(tallow.ModelError, match=message):
        tallow.load(edited(network[1], change))


def test_a_huge_power_in_a_guard_takes_no_time(network):
    archive = edited(network[1], lambda model: model["guards_code"].append("9 ** 9 ** 9 ** 9 < 0"))
    with pytest.raises(tallow.ShapeError):
        tallow.load(archive)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda entry: entry.update(use_pickle=True), "runs no code"),
        (lambda entry: entry.update(path_name="../../elsewhere"), "missing"),
        (lambda entry: entry["tensor_meta"].update(storage_offset={"as_int": 1}), "past the end"),
    ],
)
def test_hostile_weights(network, change, message):
    part = "data/weights/model_weights_config.json"
    with pytest.raises(tallow.ModelError, match=message):
        tallow.load(edited(network[1], lambda weights: change(weights["config"]["head.weight"]), part))


def test_damaged_files(network, tmp_path):
    archive, path = network[1], tmp_path / "model.pt2"
    for content, message in [
        (archive[:1000], "cut off"),
        (zipped(parts_of(archive), zipfile.ZIP_DEFLATED), "compressed"),
    ]:
        path.write_bytes(content)
        with pytest.raises(tallow.ModelError, match=message):
            tallow.load(path)
