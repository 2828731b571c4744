"""What shows only across processes: the cache on disk, the commands that tend it, and multiprocessing."""

import multiprocessing
import subprocess
import sys

import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal
from small_models import classifier, image, positives

import tallow
from tallow.cli import main
from tallow.driver import kernel_cache

FIRST_CALLS = """
import sys, numpy, tallow
model = tallow.load(sys.argv[1])
model.run({"x": numpy.ones((2, 3, 77, 9), "float32")})
model.submit({"x": numpy.ones((1, 3, 5, 5), "float32")}).result()
print(tallow.stats().kernels_compiled, *sorted({"onnx", "ml_dtypes", "rich", "click"} & set(sys.modules)))
"""


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=600)


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.fixture
def model_path(tmp_path):
    (tmp_path / "model.onnx").write_bytes(classifier())
    return tmp_path / "model.onnx"


def test_after_warm_a_new_process_compiles_nothing_and_imports_nothing_heavy(model_path, monkeypatch):
    monkeypatch.setenv("TALLOW_CACHE_DIR", str(model_path.parent))
    monkeypatch.setenv("TALLOW_LOG", "kernels")
    assert "0 already cached" in python("-m", "tallow", "warm", model_path).stdout
    second = python("-c", FIRST_CALLS, model_path)
    assert second.stdout.split() == ["0"] and "loaded" in second.stderr and "compiled" not in second.stderr

    count = len(kernel_cache.entries())
    listing = command("cache", "list").output.splitlines()
    assert len(listing) == count + 1 and listing[-1].startswith(f"{count} kernels")
    assert f"deleted {count} kernels" in command("cache", "clear").output
    assert not list(kernel_cache.folder().iterdir())
    assert command("cache", "list").output.startswith("0 kernels")


def test_an_unusable_cache_costs_a_run_only_time_but_fails_warm(model_path, monkeypatch):
    monkeypatch.setenv("TALLOW_CACHE_DIR", str(model_path))  # A file, where a folder should be.
    done = python("-m", "tallow", "warm", model_path, "--shape", "1,3,9,9")
    assert done.returncode == 1 and "could not be stored" in done.stderr


def test_warm_asks_for_a_shape_only_if_it_must_run_the_model(tmp_path):
    (tmp_path / "staged.onnx").write_bytes(positives())
    refused = command("warm", tmp_path / "staged.onnx")
    assert refused.exit_code == 1 and "--shape x=" in refused.output
    assert command("warm", tmp_path / "staged.onnx", "--shape", "x=4").exit_code == 0


FORK_WHILE_PLANNING = """
import os, signal, sys, time, numpy, tallow
model, feeds = tallow.load(sys.argv[1]), {"x": numpy.ones((1, 3, 9, 9), "float32")}
pending = model.submit(feeds)
while "tallow.passes.pipeline" not in sys.modules:  # The queue's thread is then in the middle of imports.
    time.sleep(1e-4)
if os.fork() == 0:
    signal.alarm(120)
    os._exit(model.run(feeds)["y"].size)
print(os.waitstatus_to_exitcode(os.wait()[1]), pending.result()["y"].size)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_child_forked_while_another_thread_plans_can_run_the_model(model_path):
    assert python("-c", FORK_WHILE_PLANNING, model_path).stdout.split() == ["5", "5"]


def test_the_devices_command_lists_the_cpu():
    assert command("devices").output.split()[0] == "cpu"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", [m for m in multiprocessing.get_all_start_methods() if m != "forkserver"])
def test_a_model_works_in_a_process_pool(method):
    model, feeds = tallow.load(classifier(), threads=2), [{"x": image(seed=seed)} for seed in range(3)]
    expected = [model.run(each)["y"] for each in feeds]
    with multiprocessing.get_context(method).Pool(1) as workers:
        assert_array_equal([each["y"] for each in workers.map_async(model.run, feeds).get(600)], expected)
        with pytest.raises(tallow.InputError, match=r"(?s)missing 'x'.*To fix"):
            workers.apply_async(model.run, [{}]).get(600)
