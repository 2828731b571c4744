"""`tallow devices --test`."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import tallow
from tallow.cli import main
from tallow.selftest import kernels, networks, report
from tallow.targets.gpu.codegen import elementary
from tallow.targets.gpu.kernels import lookup
from tallow.timing.peaks import Peaks


def run_test(gpu, folder):
    done = CliRunner().invoke(
        main, ["devices", "--test", "--device", gpu.name, "--json", str(folder / "r.json")]
    )
    return done, json.loads((folder / "r.json").read_text())


@pytest.mark.slow
def test_it_passes(gpu, tmp_path):
    done, data = run_test(gpu, tmp_path)
    assert done.exit_code == 0 and data["passed"], done.output


def test_broken_kernels_fail_it_and_stop_no_other(gpu, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("the driver refused it")

    chosen = [case for case in kernels.cases(gpu.profile) if case.name in ("softmax", "gather", "transpose")]
    monkeypatch.setattr(kernels, "cases", lambda profile: chosen)
    monkeypatch.setattr(report, "measured_peaks", lambda *given: Peaks(1, 1, 1))
    monkeypatch.setattr(networks, "REDUCED", networks.REDUCED[-1:])
    monkeypatch.setattr(elementary, "exp", lambda x: x.k.apply("exp", x * 1.001))
    monkeypatch.setattr(lookup, "gather", refuse)
    done, data = run_test(gpu, tmp_path)
    problems = {entry["name"]: entry["problem"] for entry in data["kernels"]}
    assert "relative error" in problems["softmax"] and "refused" in problems["gather"]
    assert problems["transpose"] is None and len(data["networks"]) == 2
    assert done.exit_code == 1 and "FAILED  softmax" in done.output
    assert (data["version"], data["passed"]) == (1, False)


@pytest.mark.parametrize("network", networks.REDUCED, ids=lambda network: network.name.split()[0])
def test_pytorch_runs_the_same_networks(network):
    torch = pytest.importorskip("torch")
    x = np.random.default_rng(0).random(network.shape, np.float32)
    theirs = network.build(networks.Layers(torch.nn.functional, torch.cat, torch.from_numpy))
    ours = report._on_tallow(network, x, tallow.device("cpu"))()
    assert kernels.relative_error(ours, theirs(torch.from_numpy(x)).numpy()) < 1e-5


def test_the_cpu_is_refused():
    done = CliRunner().invoke(main, ["devices", "--test", "--device", "cpu"])
    assert done.exit_code == 1 and "name of a GPU" in done.output
