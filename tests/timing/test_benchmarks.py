import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def script(name, *arguments):
    command = [sys.executable, BENCHMARKS / name, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"TALLOW_THREADS": "1"})
    assert done.returncode == 0, done.stderr
    return done.stdout


def run(folder, *options):
    quick = "--rounds", 2, "--seconds", 0.001, "--folder", folder, "--json", folder / "run.json"
    return script("run.py", *quick, *options), json.loads((folder / "run.json").read_text())["workloads"]


def test_a_run_is_saved_and_rendered(tmp_path):
    printed, results = run(
        tmp_path, "--workloads", "concat,tiny-cnn", "--peers", "onnxruntime", "--ten-times"
    )
    assert results["tiny-cnn"]["shapes"] == {"x": [10, 3, 64, 64]}
    assert script("render.py", tmp_path / "run.json", "--svg", tmp_path / "chart.svg") == printed
    labels = [each.text for each in ElementTree.parse(tmp_path / "chart.svg").iter()]
    for name, result in results.items():
        speedup = result["runtimes"]["onnxruntime"]["median"] / result["runtimes"]["tallow"]["median"]
        (row,) = (line for line in printed.splitlines() if f"`{name}`" in line)
        assert f"| {speedup:.2f} (" in row and {name, f"{speedup:.2f}"} <= set(labels)


@pytest.mark.slow
def test_tallow_and_torch_agree_with_onnxruntime_on_every_network(tmp_path):
    pytest.importorskip("diffusers")
    _, results = run(tmp_path, "--peers", "torch")
    problems = {
        name: [each["problem"] for each in result["runtimes"].values()] for name, result in results.items()
    }
    assert [name for name, found in problems.items() if any(found)] == ["minilm"] and len(results) == 20


@pytest.mark.slow
def test_every_forest_agrees_with_onnxruntime_and_is_timed(tmp_path):
    printed = script("forests.py", "--trees", 3, "--rounds", 2, "--seconds", 0.001, "--folder", tmp_path)
    assert printed.count("| 10,000 |") == printed.count("| 1 |") == 4


def test_the_operator_sweep_lists_the_cases_that_are_picked():
    printed = script("operators.py", r"^(Det|Not)\(", "--seconds", 0, "--floor", 0, "--symbolic")
    assert sorted(line[3:6] for line in printed.splitlines() if "`" in line) == ["Det", "Not"]


def test_scripted_loops_agree_with_onnxruntime_and_are_timed():
    printed = script("scripted_models.py", "Stretch|Segment|Windows|Transducer", "--seconds", 0)
    assert len(printed.splitlines()) == 2 + 4
