"""Times int8 forms of the workloads, as onnxruntime's quantiser writes them, beside it and OpenVINO.

Quantisation magnifies rounding, so each runtime is checked against the float32 original, from which it may be
1.3 times as far as onnxruntime is. The models are kept with their inputs, for startup.py.
"""

from __future__ import annotations

import argparse
import logging
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import workloads

import tallow
from tallow.bench.comparison import REFERENCE, Benchmark, Result
from tallow.bench.peers import PEERS, BenchmarkTask
from tallow.support.settings import thread_count

MAX_DISTANCE_RATIO = 1.3
_SEVEN_BITS = {"per_channel": True, "reduce_range": True}
# A workload and the quantiser's settings, which are dynamic unless they have an `activation_type`.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "resnet50-int8": ("resnet50", {"activation_type": "QUInt8", **_SEVEN_BITS}),
    "mobilenet-int8": ("mobilenet", {"activation_type": "QUInt8", **_SEVEN_BITS}),
    "minilm-int8": ("minilm", _SEVEN_BITS),
    "resnet18-signed": ("resnet18", {"activation_type": "QInt8"}),
    "efficientnet-int8": ("efficientnet", {"activation_type": "QUInt8", "per_channel": True}),
    "mobilenet-operators": (
        "mobilenet",
        {"activation_type": "QUInt8", "weight_type": "QUInt8", "quant_format": "QOperator"},
    ),
}


def _quantize(source: Path, target: Path, feeds: dict[str, np.ndarray], settings: dict[str, Any]) -> None:
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        left = iter([feeds])

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.left, None)

    names = {**quantization.QuantType.__members__, **quantization.QuantFormat.__members__}
    settings = {key: names.get(value, value) for key, value in settings.items()}
    unfinished = target.with_name("unfinished.onnx")
    if "activation_type" in settings:
        quantization.quant_pre_process(source, unfinished, skip_symbolic_shape=True)
        quantization.quantize_static(unfinished, unfinished, Calibration(), **settings)
    else:
        quantization.quantize_dynamic(source, unfinished, **settings)
    np.savez(target.with_suffix(".npz"), **feeds)
    unfinished.replace(target)


class _AgainstOriginal(Benchmark):
    original: np.ndarray

    def _check(self, result: Result, outputs: dict[str, list[np.ndarray]], precision: str) -> None:
        distances = {name: np.linalg.norm(y.ravel() - self.original) for name, (y,) in outputs.items()}
        for name in result.entries.keys() & outputs.keys():
            entry = result.entries[name]
            entry.error = float(distances[name] / distances[REFERENCE.name])
            if not entry.error <= MAX_DISTANCE_RATIO:
                entry.problem = f"it is {entry.error:.2f} times as far from the original as onnxruntime"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--threads", type=int, help="default: every core")
    parser.add_argument("--avx2", action="store_true", help="hold tallow and OpenVINO to AVX2")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=0.1, help="of each runtime's turn in a round")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / ".cache" / "benchmarks")
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    logging.disable(logging.WARNING)
    peers, folder, failed = [REFERENCE, PEERS["openvino"]], arguments.folder.resolve() / "quantized", False
    if arguments.avx2:
        os.environ["TALLOW_ISA"] = "avx2"
        peers = [peers[1]._replace(environment={"ONEDNN_MAX_CPU_ISA": "AVX2"})]
    print(f"| Model | tallow | {' | '.join(peer.name for peer in peers)} | Speedup | Distance |")
    print("|---|" + "--:|" * (3 + len(peers)))
    with _AgainstOriginal(peers) as contest:
        for name in arguments.models:
            workload, settings = MODELS[name]
            source, path, feeds = (
                folder / f"{workload}.onnx",
                folder / f"{name}.onnx",
                workloads.WORKLOADS[workload].feeds(),
            )
            if not path.exists():
                _quantize(workloads.write(workload, folder), path, feeds, settings)
            with tallow.load(source) as model:
                output, original = next(iter(model.run(feeds).items()))
            contest.original = original.ravel()
            task = BenchmarkTask(path, feeds, [output], thread_count(arguments.threads))
            result = contest.run(task, arguments.rounds, arguments.seconds)
            for runtime, entry in result.entries.items():
                if entry.problem:
                    print(f"{name} on {runtime}: {entry.problem[:200]}", file=sys.stderr)
            ours, speedup = result.entries["tallow"], result.speedup()
            failed |= ours.timing is None
            times = " | ".join(
                f"{x.timing.median * 1e3:.3g}" if x.timing else "-" for x in result.entries.values()
            )
            ratio = "{:.2f} ({:.2f} to {:.2f})".format(*speedup[1]) if speedup else "-"
            print(f"| `{name}` | {times} | {ratio} | {ours.error or np.nan:.2f} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
