"""Runs the checks and the timings, and gathers them as plain data."""

from __future__ import annotations

import functools
import importlib.metadata
import platform
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import tallow
from tallow import nn
from tallow.driver.device import Device
from tallow.selftest import decoding, kernels, networks, pytorch
from tallow.targets.gpu.device import GpuDevice
from tallow.timing.peaks import measured_peaks

VERSION = 1
MAX_NETWORK_ERROR = 1e-4
_MIN_GFLOPS_FOR_FULL_SIZE = 100
_LIBRARIES = ("llvmlite", "numpy", "torch", "wgpu")

Entry = dict[str, Any]  # Each has a "name", and a "problem" that is None if all went well.


def _attempt(name: str, work: Callable[[], Entry]) -> Entry:
    try:
        return {"name": name, "problem": None, **work()}
    except Exception as error:  # Whatever a driver does to one kernel, the others still get their turn.
        return {"name": name, "problem": f"{type(error).__name__}: {error}"}


def _peaks(device: Device) -> Entry:
    peaks = measured_peaks(device.name, 1)
    return {"gflops": peaks.gflops, "gigabytes_per_second": peaks.gbytes}


def _on_tallow(network: networks.SeededNetwork, x: np.ndarray, device: Device) -> Callable[[], np.ndarray]:
    layers = networks.Layers(nn.functional, tallow.concat, lambda array: nn.Parameter(array, device=device))
    compiled = tallow.compile(network.build(layers), assume_constant=True)
    return lambda: compiled(tallow.tensor(x, device=device)).numpy()


def _beside_pytorch(
    network: networks.SeededNetwork, x: np.ndarray, ours: Callable[[], Any], expected: np.ndarray, device: str
) -> Entry:
    import torch

    forms = pytorch.forms(
        lambda upload: network.build(networks.Layers(torch.nn.functional, torch.cat, upload)), x, device
    )
    right = {
        name: run
        for name, run in forms.items()
        if kernels.relative_error(run(), expected) <= MAX_NETWORK_ERROR
    }
    if not right:
        return {"problem": "its result differs from that of tallow's CPU back end"}
    times = tallow.compare({"tallow": ours, **right})
    best = min(right, key=lambda name: times[name].median)
    return {"form": best, "seconds": times[best].median, "speedup": times.ratio(best, "tallow")._asdict()}


def _time(network: networks.SeededNetwork, device: Device, peer: str | None) -> Entry:
    x = np.random.default_rng(0).random(network.shape, np.float32)
    expected, ours = _on_tallow(network, x, tallow.device("cpu"))(), _on_tallow(network, x, device)
    entry = _checked_and_timed(ours, expected)
    if peer and "seconds" in entry:
        entry["pytorch"] = _attempt(peer, lambda: _beside_pytorch(network, x, ours, expected, peer))
    return entry


def _time_decoding(decoder: decoding.Decoder, device: Device) -> Entry:
    """PyTorch has no such weights to set beside it."""
    graph = decoding.graph_of(decoder)
    expected = decoding.token_on(graph, tallow.device("cpu"))()
    return _checked_and_timed(decoding.token_on(graph, device), expected)


def _checked_and_timed(ours: Callable[[], np.ndarray], expected: np.ndarray) -> Entry:
    began = time.perf_counter()
    error = kernels.relative_error(ours(), expected)
    first = time.perf_counter() - began
    if not error <= MAX_NETWORK_ERROR:
        return {"problem": f"the relative error is {error:.1e}, over {MAX_NETWORK_ERROR:.0e}"}
    return {"error": error, "first_call_seconds": first, "seconds": tallow.timeit(ours).median}


def _versions() -> dict[str, str]:
    installed = {
        each.name.lower().replace("_", "-"): each for each in importlib.metadata.distributions() if each.name
    }
    found = {name: installed[name].version for name in _LIBRARIES if name in installed}
    return {"tallow": tallow.__version__, "python": platform.python_version(), **found}


def test_device(device: Device, progress: Callable[[Entry], None]) -> dict[str, Any]:
    """`progress` gets each entry as it is finished."""
    if not isinstance(device, GpuDevice):
        raise tallow.InputError(
            "the test compares a GPU with the CPU", remedy="give --device the name of a GPU"
        )

    def attempt(name: str, work: Callable[..., Entry], *arguments: Any) -> Entry:
        progress(entry := _attempt(name, functools.partial(work, *arguments)))
        return entry

    device.tune_once()
    checked = [attempt(case.name, kernels.check, device, case) for case in kernels.cases(device.profile)]
    peaks, peer = attempt("peak rates", _peaks, device), pytorch.same_gpu(device.description)
    is_quick = peaks.get("gflops", 0) >= _MIN_GFLOPS_FOR_FULL_SIZE
    chosen, decoder = (
        (networks.FULL_SIZE, decoding.FULL_SIZE) if is_quick else (networks.REDUCED, decoding.REDUCED)
    )
    timed = [attempt(network.name, _time, network, device, peer) for network in chosen]
    timed.append(attempt(decoder.name, _time_decoding, decoder, device))
    profile = device.profile._asdict() | {
        "tiles": {str(tile): speed for tile, speed in device.profile.tiles},
        "limits": device.profile.limits._asdict(),
    }
    return {
        "version": VERSION,
        "passed": not any(entry["problem"] for entry in (*checked, peaks, *timed)),
        "system": platform.platform(),
        "versions": _versions(),
        "device": {"name": device.name, "description": device.description, "profile": profile},
        "kernels": checked,
        "peaks": peaks,
        "networks": timed,
    }
