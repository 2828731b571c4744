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


def kill_at_random(command, count, kills):
    """Each run dies at some moment after it has finished another file. Returns how many were cut short."""
    moments, cut_short = random.Random(0), 0
    for _ in range(kills):
        before = finished("out")
        job = subprocess.Popen(
            [sys.executable, "-m", "tallow", *command, "-o", "out"], stdout=subprocess.DEVNULL
        )
        while job.poll() is None and finished("out") == before:
            time.sleep(0.002)
        time.sleep(moments.uniform(0, 0.03))
        job.kill()
        cut_short += job.wait() != 0
        assert before.items() <= finished("out").items(), "finished work was done again"
        assert len(results("out")) <= count  # Whatever has appeared is whole.
    return cut_short


@pytest.mark.parametrize("count, kills", [(45, 2), pytest.param(900, 25, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", COMMANDS)
def test_killed_runs_end_as_an_unbroken_one_does(name, count, kills, model, photos):
    photos(count, 60, 80)
    cli(*COMMANDS[name], "-o", "unbroken")
    assert kill_at_random(COMMANDS[name], count, kills) >= kills // 2
    assert "done before" in cli(*COMMANDS[name], "-o", "out")
    assert results("out") == results("unbroken") and len(results("out")) == count
    assert not list(Path("out").rglob("*.partial"))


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
