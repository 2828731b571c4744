"""Times whole networks on a GPU beside PyTorch at its fastest there: float32, with TF32 off."""

from __future__ import annotations

import argparse
import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch_peer
import workloads

import tallow
from tallow.bench.peers import BenchmarkTask
from tallow.selftest import pytorch
from tallow.selftest.kernels import relative_error

MAX_ERROR = 1e-4


def _caller(model: tallow.Model, feeds: dict[str, np.ndarray]) -> Callable[[], np.ndarray]:
    return lambda: model.run(feeds)[model.outputs[0].name]


def _row(name: str, path: Path, arguments: argparse.Namespace, peer: str | None) -> str:
    feeds = workloads.WORKLOADS[name].feeds(ten_times=arguments.ten_times)
    reference = tallow.load(path, "cpu")
    ours = {device: _caller(tallow.load(path, device), feeds) for device in arguments.devices}
    theirs, expected = {}, _caller(reference, feeds)()
    if peer and len(feeds) == 1:
        task = BenchmarkTask(path, feeds, [reference.outputs[0].name], 1, "f32")
        theirs = pytorch.forms(functools.partial(torch_peer.network, task), *feeds.values(), peer)
    reference.close()
    for key, run in (ours | theirs).items():
        if not (error := relative_error(run(), expected)) < MAX_ERROR:
            sys.exit(f"error: {key} has a relative error of {error:.1e} on {name}")
    times = tallow.compare(ours | theirs, warmup=3, repeat=arguments.repeat)
    best = min(theirs, key=lambda form: times[form].median, default=None)
    eager = min((times[form].median for form in theirs if form.startswith("eager")), default=None)
    cells = [
        f"{eager * 1e3:.3g}" if eager else "-",
        f"{times[best].median * 1e3:.3g} ({best})" if best else "-",
    ]
    for device in ours:
        cells += [f"{times[device].median * 1e3:.3g}", str(times.ratio(best, device)) if best else "-"]
    return f"| `{name}` | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", dest="devices", nargs="+", default=["gpu"], help="names for one GPU")
    parser.add_argument(
        "--workloads",
        nargs="+",
        default=["esrgan", "rrdb", "resnet50"],
        choices=list(workloads.WORKLOADS),
        metavar="NAME",
    )
    parser.add_argument("--ten-times", action="store_true", help="about ten times the pixels or images")
    parser.add_argument(
        "--torch", metavar="DEVICE", help="PyTorch's name for the GPU, if it is not found by itself"
    )
    parser.add_argument("--repeat", type=int, default=40, help="timed calls of each")
    arguments = parser.parse_args()
    descriptions = [tallow.device(name).description for name in arguments.devices]
    peer = arguments.torch or pytorch.same_gpu(descriptions[0])
    columns = ["PyTorch eager, ms", "PyTorch at its best, ms"]
    columns += [heading for name in arguments.devices for heading in (f"`{name}`, ms", "Speedup")]
    print(f"| Workload | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            print(_row(name, workloads.write(name, Path(folder)), arguments, peer), flush=True)
    print(f"\nMedians, NumPy in to NumPy out, on {'; '.join(descriptions)}.")


if __name__ == "__main__":
    main()
