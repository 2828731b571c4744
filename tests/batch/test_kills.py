import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from job_results import finished, results
from user_files import cli

COMMANDS = {
    "upscale": ["upscale", "in"],
    "map": ["map", "model.onnx", "in", "--part-rows", "3", "--resize", "200"],
}


DIES_AT_A_RENAME = """
import itertools, os, sys
from tallow.cli import main

replace, renames, when = os.replace, itertools.count(1), sys.argv.pop(1)

def dying(partial, path):
    is_last = str(partial).endswith(".partial") and next(renames) == 3
    if not is_last or when == "after":
        replace(partial, path)
    if is_last:
        os.kill(os.getpid(), 9)

os.replace = dying
main()
"""


def assert_resumes(command, count):
    before = finished("out")
    assert f"{len(results('out'))} done before" in cli(*command, "-o", "out")
    assert before.items() <= finished("out").items(), "finished work was done again"
    cli(*command, "-o", "unbroken")
    assert results("out") == results("unbroken") and len(results("out")) == count
    assert not list(Path("out").rglob("*.partial"))


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_kill_on_either_side_of_a_rename(command, model, photos):
    photos(14)
    for when in ("after", "before"):
        job = subprocess.run([sys.executable, "-c", DIES_AT_A_RENAME, when, *command, "-o", "out"])
        assert job.returncode and 0 < len(results("out")) < 14
    assert list(Path("out").rglob("*.partial"))
    assert_resumes(command, 14)


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_kills_at_random_moments(command, model, photos):
    photos(900, 60, 80)
    moments = random.Random(0)
    for _ in range(20):
        before = finished("out")
        job = subprocess.Popen([sys.executable, "-m", "tallow", *command, "-o", "out"])
        while job.poll() is None and finished("out") == before:
            time.sleep(0.002)
        time.sleep(moments.uniform(0, 0.03))
        job.kill()
        job.wait()
        assert before.items() <= finished("out").items(), "finished work was done again"
    assert len(results("out")) < 900
    assert_resumes(command, 900)


@pytest.mark.skipif(not hasattr(signal, "SIGXFSZ"), reason="needs a limit on file sizes")
@pytest.mark.parametrize(
    "flags", [*(f"upscale in --format {kind}" for kind in ["jpg", "png", "tif", "bmp"]), "map model.onnx in"]
)
def test_a_file_that_does_not_fit_never_appears(flags, model, photos):
    import resource

    photos(3, 60, 80)
    cli(*flags.split(), "-o", "unbroken")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        printed = cli(*flags.split(), "-o", "out", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "make room" in printed and os.listdir("out") == [".tallow"]
    cli(*flags.split(), "-o", "out")
    assert results("out") == results("unbroken")
