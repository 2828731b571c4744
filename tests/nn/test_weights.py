import argparse
import contextlib
import io
import json
import os
import pickle
import random
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tallow
from tallow import nn

torch = pytest.importorskip("torch")


def state():
    grid = torch.arange(24.0).reshape(2, 3, 4) / 7
    return {
        "body.0.weight": grid,
        "body.0.bias": torch.nn.Parameter(grid[0, 0].clone()),
        "half": grid.half(),
        "brain": grid.bfloat16(),
        "brain_scalar": torch.tensor(1.5).bfloat16(),
        "double": grid.double(),
        "count": torch.tensor(7),
        "flags": grid > 1,
        "empty": torch.zeros(0, 3),
    }


def check(weights, expected):
    assert sorted(weights) == sorted(expected)
    for key, value in expected.items():
        wanted = (value.float() if value.is_floating_point() else value).detach().numpy()
        assert_array_equal(weights[key].numpy(), wanted, strict=True)


def test_safetensors_are_opened_and_saved_again(tmp_path):
    from safetensors.torch import load_file, save_file

    path = tmp_path / "m.safetensors"
    save_file(state(), path)
    weights = nn.Weights.open(path)
    check(weights, state())
    # Over the very file that is mapped, where the system allows that.
    weights.save(saved := tmp_path / "other.safetensors" if sys.platform == "win32" else path)
    check(weights, state())
    check(weights, load_file(saved))
    assert set(os.listdir(tmp_path)) == {path.name, saved.name}


def test_a_layer_is_saved_over_the_file_that_it_came_from(tmp_path):
    nn.Linear(1, 1).save(path := tmp_path / "m.safetensors")
    layer = nn.Linear(1, 1, weights=nn.Weights.open(path))
    layer.bias = tallow.tensor([5.0])
    layer.save(path)
    assert nn.Weights.open(path)["bias"].item() == 5


@pytest.mark.parametrize("mode, is_in_place", [(0o444, True), (0o644, False)])
def test_a_file_that_nobody_may_write_is_used_where_it_lies(tmp_path, mode, is_in_place):
    nn.Linear(3, 2).save(path := tmp_path / "m.safetensors")
    path.chmod(mode)
    weights = nn.Weights.open(path)
    pages = np.frombuffer(weights._file.pages, np.uint8)
    assert np.shares_memory(np.asarray(weights["weight"]), pages) == is_in_place


@pytest.mark.skipif(sys.platform == "win32", reason="Windows lets nothing overwrite a mapped file")
@pytest.mark.parametrize("size", [1, 50_000])
def test_overwriting_the_file_neither_changes_taken_weights_nor_crashes(tmp_path, size):
    path = tmp_path / "m.pth"
    torch.save({"taken": torch.ones(50_000), "left": torch.ones(50_000)}, path)
    os.utime(path, (0, 0))  # Two quick writes can share a time stamp.
    weights = nn.Weights.open(path)
    taken, pickled = weights["taken"], pickle.dumps(weights)
    torch.save({"taken": torch.zeros(size), "left": torch.zeros(size)}, path)
    assert taken.sum().item() == pickle.loads(pickled)["left"].sum().item() == 50_000
    for read in (lambda: weights["left"], lambda: weights.save(tmp_path / "m.safetensors")):
        with pytest.raises(tallow.ModelError, match="has been overwritten"):
            read()


def test_nested_dicts_and_pytorch_tensors_as_weights():
    layer = nn.Linear(1, 1, weights=nn.Weights({"net": {"weight": [[2.0]], "bias": [1.0]}}) / "net")
    layer.bias = torch.tensor([5.0])
    assert layer(tallow.ones(1)).item() == 7 and layer.state_dict()["bias"].tolist() == [5]
    with pytest.raises(tallow.InputError, match=r"'net\.name' is not a weight"):
        nn.Weights({"net": {"name": "text"}})


def test_a_strict_load_counts_keys_that_other_layers_took():
    nn.Linear(1, 1, weights=(weights := nn.Weights.fresh()))
    with pytest.raises(tallow.ModelError, match="no place for 1"):
        nn.Linear(1, 1, bias=False).load_state_dict(weights)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
def test_pytorch_files(tmp_path, zipped, protocol):
    saved, path = state(), tmp_path / "m.pth"
    saved |= {"turned": saved["body.0.weight"][1:, ::2].permute(2, 0, 1), "wide": torch.ones(1).expand(3, 5)}
    options = {"_use_new_zipfile_serialization": zipped, "pickle_protocol": protocol}
    torch.save(saved, path, **options)
    check(nn.Weights.open(path), saved)

    plain = torch.nn.BatchNorm2d(2).state_dict()
    others = {"arguments": argparse.Namespace(rate=0.1, seen={1}), "loss": np.float64(0.5), "epoch": 3}
    torch.save({"params": plain, "params_ema": saved, "optimizer": {0: plain}, **others}, path, **options)
    check(nn.Weights.open(path), saved)
    check(nn.Weights.open(path) / "params_ema", saved)
    check(nn.Weights.open(path) / "params", plain)
    check(nn.Weights.open(path, "optimizer.0"), plain)
    with pytest.raises(tallow.ModelError, match=r"nothing under 'model'[\s\S]*'params_ema'"):
        nn.Weights.open(path, "model")

    torch.save({"generator": plain, "step": 5}, path, **options)
    check(nn.Weights.open(path), plain)


def test_opening_imports_nothing_heavy(tmp_path):
    torch.save(state(), tmp_path / "m.pth")
    code = (
        "import sys, tallow; tallow.nn.Weights.open('m.pth')['brain'].numpy();"
        "assert not {'torch', 'ml_dtypes', 'onnx'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_fresh_weights_are_seeded_and_can_be_saved(tmp_path):
    def network(weights):
        return nn.Sequential(nn.Conv2d(16, 8, 3, weights=weights / 0), nn.BatchNorm2d(8, weights=weights / 1))

    fresh = nn.Weights.fresh(seed=1)
    first = network(fresh)
    assert 0.9 / 12 < np.abs(first[0].weight).max() <= 1 / 12 and first[1].running_var.tolist() == [1] * 8
    fresh.save(tmp_path / "a.safetensors")
    first.save(tmp_path / "b.safetensors")
    loaded = network(nn.Weights.fresh()).load_state_dict(nn.Weights.open(tmp_path / "b.safetensors"))
    for twin in (
        network(nn.Weights.fresh(seed=1)),
        network(nn.Weights.open(tmp_path / "a.safetensors")),
        loaded,
    ):
        assert twin.state_dict().keys() == first.state_dict().keys()
        for key, value in twin.state_dict().items():
            assert_array_equal(value, first.state_dict()[key])
    with pytest.raises(tallow.InputError, match="can't write"):
        first.save(tmp_path / "absent" / "c.safetensors")


def test_a_wrong_weight_names_its_key_both_shapes_and_the_nearest_keys():
    weights = nn.Weights({"body.0.conv1.weight": np.zeros((4, 3, 3, 3)), "body.0.conv1.bias": np.zeros(4)})
    missing = (
        r"no weight 'body.0.conv.weight' of shape \[4, 3, 1, 1\][\s\S]*'body.0.conv1.weight' \[4, 3, 3, 3\]"
    )
    with pytest.raises(tallow.ModelError, match=missing):
        nn.Conv2d(3, 4, 1, weights=weights / "body.0" / "conv")
    misshapen = (
        r"'body.0.conv1.weight' has the shape \[4, 3, 3, 3\].*\[4, 3, 1, 1\][\s\S]*'body.0.conv1.bias'"
    )
    with pytest.raises(tallow.ModelError, match=misshapen):
        nn.Conv2d(3, 4, 1, weights=weights / "body.0" / "conv1")
    nn.Conv2d(3, 4, 3, bias=False, weights=weights / "body.0.conv1")
    assert weights.unused() == ["body.0.conv1.bias"]


def test_a_failed_load_changes_nothing():
    layer = nn.Linear(2, 2)
    weight, ones = layer.weight, np.ones((2, 2))
    for source in ({"weight": ones}, {"weight": ones, "bias": ones[0], "other": ones}):
        with pytest.raises(tallow.ModelError, match=r"no weight 'bias'|no place for 1 .*'other'"):
            layer.load_state_dict(source)
        assert layer.weight is weight
    assert layer.load_state_dict({"weight": ones}, strict=False).weight.tolist() == ones.tolist()


def archive(pickled, data=bytes(16), compression=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as zipped:
        zipped.writestr("m/data.pkl", pickled)
        zipped.writestr("m/data/0", data)
    return stream.getvalue()


def one_tensor(count=4, offset=0, shape=(2, 2), strides=(2, 1)):
    def pushed(*values):
        return b"".join(pickle.dumps(value, 2)[2:-1] for value in values)

    storage = b"(" + pushed("storage") + b"ctorch\nFloatStorage\n" + pushed("0", "cpu", count) + b"tQ"
    rebuilt = (
        b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + pushed(offset, shape, strides, False, {}) + b"tR"
    )
    return b"\x80\x02}" + pushed("w") + rebuilt + b"s."


def safetensors(size=16, **changes):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16], **changes}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(size)


def opened(tmp_path, content):
    path = tmp_path / "weights"
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    return nn.Weights.open(path)


def test_the_files_that_the_damaged_ones_are_made_from_open(tmp_path):
    for content in (archive(one_tensor()), safetensors()):
        assert opened(tmp_path, content)["w"].tolist() == [[0, 0], [0, 0]]


DAMAGED = {
    "too short": b"",
    "neither": b"version https://git-lfs.github.com/spec/v1",
    "longer than the file": (2**60).to_bytes(8, "little") + b"{}",
    "not JSON": (100_005).to_bytes(8, "little") + b'{"a":' + b"[" * 100_000,
    "ends before its data": safetensors(15),
    "size of its shape": safetensors(shape=[2**40, 2**40]),
    "not a size": safetensors(shape=[-2, -2]),
    "dtype 'F8_E4M3'": safetensors(dtype="F8_E4M3"),
    "directory is damaged": archive(one_tensor())[:-30],
    "compressed": archive(one_tensor(), compression=zipfile.ZIP_DEFLATED),
    "declared size": archive(one_tensor(count=2**40)),
    "past the end": archive(one_tensor(offset=1)),
    "entry that is not a size": archive(one_tensor(strides=(2, -1))),
    "only 4 elements": archive(one_tensor(shape=(2**20, 2**20), strides=(0, 0))),
    "no dict": archive(b"\x80\x02Nr\xff\xff\xff\xff."),  # A memo index of four billion.
    "cut short": archive(b"\x80\x04\x8e" + (2**62).to_bytes(8, "little")),
    "nest over": archive(b"\x80\x02}q\x00K\x00h\x00s."),  # A dict that holds itself.
    "holds no dict": archive(b"\x80\x02}N" + b"\x85" * 100_000 + b"Ns0N."),  # A key of nested tuples.
    "key of over 1024": archive(pickle.dumps({"k" * 2000: 1})),
    "not one that torch.save wrote": pickle.dumps({"weights": 1.0}),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damaged_files_are_refused(tmp_path, message):
    with pytest.raises(tallow.ModelError, match=message):
        opened(tmp_path, DAMAGED[message])


@pytest.mark.parametrize("zipped", [True, False])
def test_no_code_in_a_file_runs(tmp_path, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save(
        {"w": torch.ones(1), "x": MakesAFolder()}, tmp_path / "m.pth", _use_new_zipfile_serialization=zipped
    )
    with pytest.raises(tallow.ModelError, match="mkdir', and tallow runs no code"):
        nn.Weights.open(tmp_path / "m.pth")
    assert not (tmp_path / "made").exists()


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("rounds", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_mutated_files_open_or_raise_our_error(tmp_path, rounds):
    from safetensors.torch import save

    originals, generator, opens = [save(state())], random.Random(0), 0
    for zipped in (True, False):
        torch.save({"params": state()}, stream := io.BytesIO(), _use_new_zipfile_serialization=zipped)
        originals.append(stream.getvalue())
    for original in originals * rounds:
        content = bytearray(original)
        for _ in range(generator.randint(1, 3)):
            at = generator.randrange(len(content))
            content[at] = generator.choice(
                [generator.randrange(256), generator.choice(content), content[at] ^ 1]
            )
        with contextlib.suppress(tallow.TallowError):
            for _, tensor in opened(tmp_path, content).items():
                tensor.numpy()
            opens += 1
    assert 0 < opens < 3 * rounds
