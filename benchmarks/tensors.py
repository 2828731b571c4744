"""Times lazy tensors and tallow.nn beside NumPy, eager PyTorch and tallow's own ONNX path.

Every contestant takes and gives NumPy arrays, and their results are compared first.
"""

from __future__ import annotations

import argparse
import os
import runpy
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import networks
import numpy as np
import torch
from onnx import ModelProto, numpy_helper

import tallow
from tallow import nn
from tallow.support.settings import thread_count

ROOT = Path(__file__).resolve().parents[1]
RRDBNet = runpy.run_path(str(ROOT / "examples" / "rrdbnet.py"))["RRDBNet"]
torch_rrdbnet = runpy.run_path(str(ROOT / "tests" / "torch_networks.py"))["rrdbnet"]

# A title, and functions by name. The first is the one that the others are compared with.
Contest = tuple[str, dict[str, Callable[[], np.ndarray]]]


def random(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape, np.float32)


def layers_of(model: ModelProto) -> list[np.ndarray]:
    """The weights and biases of its convolutions and products, in order."""
    arrays = {each.name: numpy_helper.to_array(each).copy() for each in model.graph.initializer}
    nodes = [node for node in model.graph.node if node.op_type in ("Conv", "Gemm")]
    return [arrays[name] for node in nodes for name in node.input[1:]]


def with_weights(network: nn.Module, model: ModelProto) -> nn.Module:
    return network.load_state_dict(dict(zip(network.state_dict(), layers_of(model), strict=True)))


def forms(network: nn.Module, model: ModelProto, x: np.ndarray) -> dict[str, Callable[[], np.ndarray]]:
    compiled, loaded = tallow.compile(with_weights(network, model)), tallow.load(model)
    output = loaded.outputs[0].name
    return {
        "compiled": lambda: compiled(tallow.tensor(x)).numpy(),
        "plain call": lambda: network(tallow.tensor(x)).numpy(),
        "ONNX": lambda: loaded.run({"x": x})[output],
    }


def concat() -> Iterator[Contest]:
    a, b = random(1, 6240), random(1, 6)

    def lazily() -> np.ndarray:
        device = tallow.device("cpu")
        return tallow.concat(
            [tallow.tensor(a, device=device), tallow.tensor(b, device=device)], axis=1
        ).numpy()

    yield "concat of (1, 6240) and (1, 6)", {"tallow": lazily, "NumPy": lambda: np.concatenate([a, b], 1)}


def copies() -> Iterator[Contest]:
    shape = 2, 16, 320, 320
    broadcast = lambda x: x.broadcast_to(shape), lambda x: np.broadcast_to(x, shape)
    # The source's shape, the view in tallow and PyTorch, and the view in NumPy.
    views: dict[str, tuple[Any, ...]] = {
        "permute to channels last": (shape, lambda x: x.permute(0, 2, 3, 1), lambda x: np.moveaxis(x, 1, 3)),
        "permute of rows and columns": (shape, lambda x: x.permute(0, 1, 3, 2), lambda x: x.swapaxes(2, 3)),
        "narrow of the channels": (shape, lambda x: x.narrow(1, 4, 8), lambda x: x[:, 4:12]),
        "narrow of the columns": (shape, lambda x: x.narrow(3, 10, 300), lambda x: x[..., 10:310]),
        "broadcast of a channel": ((2, 1, 320, 320), *broadcast),
        "broadcast of a pixel": ((1, 16, 1, 1), *broadcast),
    }
    for title, (source, view, numpy_view) in views.items():
        array = random(*source)
        ours, theirs = tallow.tensor(array), torch.from_numpy(array)
        contestants = {
            "tallow": lambda view=view, x=ours: view(x).numpy(),
            "NumPy": lambda view=numpy_view, x=array: np.ascontiguousarray(view(x)),
            "PyTorch": lambda view=view, x=theirs: view(x).contiguous().numpy(),
        }
        yield title, contestants


def stem() -> Iterator[Contest]:
    x, layer = random(2, 3, 320, 320), nn.Conv2d(3, 16, 3, padding=1)
    theirs = torch.nn.Conv2d(3, 16, 3, padding=1)
    layer.load_state_dict(theirs.state_dict())

    def named() -> np.ndarray:
        y = layer(tallow.tensor(x))
        return y.numpy()

    contestants = {
        "plain call": lambda: layer(tallow.tensor(x)).numpy(),
        "keeping the tensor": named,
        "PyTorch": lambda: theirs(torch.from_numpy(x)).numpy(),
    }
    yield "Conv2d, 3 to 16 channels, on 2x3x320x320", contestants


def tiny() -> Iterator[Contest]:
    stages = [
        (nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        for a, b in ((3, 8), (8, 16), (16, 32), (32, 32))
    ]
    body = [layer for stage in stages for layer in stage]
    network = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2))
    yield "a tiny CNN on 1x3x64x64", forms(network, networks.tiny_cnn(), random(1, 3, 64, 64))


def rrdbnet(blocks: int) -> Iterator[Contest]:
    x, network = random(1, 3, 64, 64), RRDBNet(nn.Weights.fresh(), blocks)
    contestants = forms(network, networks.real_esrgan(blocks), x)
    state = {key: torch.from_dlpack(value) for key, value in network.state_dict().items()}
    contestants["PyTorch"] = lambda: torch_rrdbnet(state, torch.from_numpy(x)).numpy()
    yield f"RRDBNet of {blocks} blocks on 1x3x64x64", contestants


def growing() -> list[Contest]:
    """Every size is new, so each is timed once, and there is nothing to hold a contest for."""
    seconds, memory, kernels = [], [], []
    for n in range(1024, 1124):
        began = time.perf_counter()
        tallow.eval(tallow.ones((n, n)) * tallow.ones((n, n)) * n)
        seconds.append(time.perf_counter() - began)
        stats, held = tallow.stats(), tallow.memory()
        memory.append((held.active + held.cached) / 2**20)
        kernels.append(stats.kernels_compiled + stats.kernels_loaded)
    median = statistics.median(seconds[1:])
    print("ones((n, n)) * ones((n, n)) * n for n from 1024 to 1123")
    print(f"  median {median * 1e3:.3f} ms; slowest after the first {max(seconds[1:]) / median:.2f}x that")
    print(f"  {kernels[-1] - kernels[0]} further kernels; {memory[0]:.1f} to {memory[-1]:.1f} MiB")
    return []


CONTESTS: dict[str, Callable[[], Iterable[Contest]]] = {
    "growing": growing,
    "concat": concat,
    "copies": copies,
    "stem": stem,
    "tiny": tiny,
    "rrdb": lambda: rrdbnet(2),
    "esrgan": lambda: rrdbnet(23),
}


def hold(title: str, contestants: dict[str, Callable[[], np.ndarray]], seconds: float) -> None:
    expected, *others = (function() for function in contestants.values())
    for name, result in zip(list(contestants)[1:], others, strict=True):
        if (
            result.shape != expected.shape
            or not np.abs(result - expected).max() <= 1e-4 * np.abs(expected).max()
        ):
            sys.exit(f"{title}: the result of {name} differs")
    comparison = tallow.compare(contestants, seconds=seconds)
    medians = {name: comparison[name].median for name in contestants}
    print(title)
    for name, median in medians.items():
        print(f"  {name:20}{median * 1e3:10.4f} ms{median / next(iter(medians.values())):8.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contests", nargs="*", metavar="CONTEST", help=f"any of {', '.join(CONTESTS)}")
    parser.add_argument("--threads", type=int, help="default: every core")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each contestant")
    arguments = parser.parse_args()
    if unknown := set(arguments.contests) - set(CONTESTS):
        parser.error(f"there is no contest called {unknown.pop()!r}")
    threads = thread_count(arguments.threads)
    os.environ["TALLOW_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    with torch.inference_mode():
        for name in arguments.contests or CONTESTS:
            for title, contestants in CONTESTS[name]():
                hold(title, contestants, arguments.seconds)


if __name__ == "__main__":
    main()
