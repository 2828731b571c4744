"""A warm start maps the model and its packed weights, and never meets stale or damaged ones."""

import os
import pickle
import pickletools
import time

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from small_models import declared, model_of

import tallow
from tallow.driver import kernel_cache, snapshots
from tallow.runtime import plan_cache
from tallow.support import system

WIDTH = 600
X = np.eye(2, WIDTH, dtype=np.float32)
both_ways = pytest.mark.parametrize("external", [False, True])


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TALLOW_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TALLOW_PLAN_CACHE", "1")
    monkeypatch.delenv("TALLOW_GUARD", raising=False)
    monkeypatch.setattr(plan_cache, "MIN_NODES", 1)


def save(folder, fill, external=False):
    """The model's path, and that of the file with its weights. Rows of the identity give `2 * fill`."""
    nodes = [("MatMul", "x w", "a", {}), ("Mul", "a scale", "y", {}), ("MatMul", "x v", "z", {})]
    weights = {"w": np.full((WIDTH, WIDTH), fill, np.float32), "v": np.full((WIDTH, 9), fill, np.float32)}
    outputs = [declared("y", ["n", WIDTH]), declared("z", ["n", 9])]
    proto = model_of(nodes, [declared("x", ["n", WIDTH])], outputs, scale=np.float32([2] * WIDTH), **weights)
    (folder / "data").unlink(missing_ok=True)
    onnx.save(proto, folder / "m.onnx", save_as_external_data=external, location="data")
    return folder / "m.onnx", folder / ("data" if external else "m.onnx")


def start(source, fill):
    """How many plans were made and weights packed for a right answer."""
    before = tallow.stats()
    with tallow.load(source, threads=1) as model:
        assert_array_equal(model.run({"x": X})["y"], np.full(X.shape, 2 * fill))
    return tallow.stats().plans - before.plans, tallow.stats().weights_packed - before.weights_packed


def overwrite(path, old, new):
    """In place, with the size and the modification time that it had."""
    status, content = path.stat(), path.read_bytes()
    with open(path, "r+b") as file:
        file.write(content.replace(np.float32(old).tobytes(), np.float32(new).tobytes()))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def cached_weights():
    return [entry.path for entry in kernel_cache.entries(kernel_cache.WEIGHTS)]


@both_ways
def test_a_warm_start_neither_reads_nor_packs_until_the_file_changes(tmp_path, monkeypatch, external):
    path, weights = save(tmp_path, 3, external)
    if not system.records_changes(weights.stat()):
        pytest.skip("this file system's timestamps prove nothing")
    monkeypatch.setattr(snapshots, "SETTLED_SECONDS", 0.02)
    time.sleep(0.03)
    assert start(path, 3) == (1, 2)
    read, sizes = snapshots._read, []
    monkeypatch.setattr(snapshots, "_read", lambda f: sizes.append(os.fstat(f.fileno()).st_size) or read(f))
    assert start(path, 3) == (0, 0) and sum(sizes) < 1000
    overwrite(weights, 3, 5)
    assert [start(path, 5), start(path, 5)] == [(1, 2), (0, 0)]


@both_ways
def test_a_rewrite_within_one_tick_of_the_clock_is_seen(tmp_path, monkeypatch, external):
    monkeypatch.setattr(snapshots, "_stamp", lambda status: f"{status.st_ino}-{status.st_size}")
    monkeypatch.setattr(snapshots, "SETTLED_SECONDS", 600)  # However slow this test is.
    path, weights = save(tmp_path, 3, external)
    start(path, 3)
    overwrite(weights, 3, 5)
    start(path, 5)


@pytest.mark.parametrize("damage", ["cut", "emptied", "changed", "deleted"])
@pytest.mark.parametrize("which", [0, 1])
def test_a_damaged_file_is_made_again(tmp_path, damage, which):
    path, _ = save(tmp_path, 3)
    start(path, 3)
    victim = sorted(cached_weights())[which]
    time.sleep(0.02)
    if damage == "changed":
        overwrite(victim, 3, 5)
    elif damage == "deleted":
        victim.unlink()
    else:
        os.truncate(victim, 4096 if damage == "cut" else 0)
    start(path, 3)
    assert start(path, 3) == (0, 0)
    assert [snapshots.digest_of(memoryview(p.read_bytes())) for p in cached_weights()].count(victim.stem) == 1


@both_ways
@pytest.mark.parametrize("is_warm", [False, True])
def test_the_files_and_the_cache_may_go_after_load(tmp_path, external, is_warm):
    path, weights = save(tmp_path, 3, external)
    if is_warm:
        start(path, 3)
    model = tallow.load(path, threads=1)
    overwrite(weights, 3, 5)
    os.truncate(weights, 0)
    path.unlink()
    kernel_cache.clear()
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert (each.run({"x": X}, ["z"])["z"] == 3).all() and (each.run({"x": X})["y"] == 6).all()


def test_a_missing_external_file_is_an_error_even_with_a_saved_plan(tmp_path):
    path, weights = save(tmp_path, 3, external=True)
    start(path, 3)
    weights.unlink()
    with pytest.raises(tallow.ModelError, match="does not exist"):
        tallow.load(path, threads=1)


@pytest.mark.parametrize(("megabytes", "kept"), [(8, True), (2, False)])
def test_the_cache_keeps_to_its_limit_and_its_plans(tmp_path, monkeypatch, megabytes, kept):
    monkeypatch.setenv("TALLOW_CACHE_LIMIT", f"{megabytes}M")
    for fill in range(1, 6):
        start(save(tmp_path, fill)[0], fill)
        assert sum(path.stat().st_size for path in kernel_cache.folder().iterdir()) <= megabytes << 20
    assert len(kernel_cache.entries(kernel_cache.PLAN)) == 5
    assert start(tmp_path / "m.onnx", 5) == (0, 0 if kept else 2)


def test_no_weights_are_left_of_bytes_or_without_the_cache(tmp_path, monkeypatch):
    path, _ = save(tmp_path, 3)
    assert [start(path.read_bytes(), 3) for _ in range(2)] == [(1, 2), (0, 2)]
    monkeypatch.setenv("TALLOW_PLAN_CACHE", "0")
    assert start(path, 3) == (1, 2) and not cached_weights()
    monkeypatch.setenv("TALLOW_PLAN_CACHE", "1")
    monkeypatch.setenv("TALLOW_CACHE_DIR", str(path))  # No folder can be made there.
    assert start(path, 3) == (1, 2)


def test_a_saved_plan_holds_no_bytecode(tmp_path):
    start(save(tmp_path, 3)[0], 3)
    (entry,) = kernel_cache.entries(kernel_cache.PLAN)
    _, content = pickle.loads(kernel_cache.read(entry.path.stem, kernel_cache.PLAN))
    words = {argument for _, argument, _ in pickletools.genops(content) if isinstance(argument, str)}
    assert "tallow.ir.size_program" in words and "marshal" not in words
