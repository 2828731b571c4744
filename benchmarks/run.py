"""Times tallow beside its peers on the benchmark's workloads, and saves the figures for render.py."""

from __future__ import annotations

import argparse
import datetime
import hashlib
import os
import sys
from pathlib import Path

import render
import workloads
from converted_peers import MNN, NCNN
from torch_peer import TORCH

from tallow import TallowError
from tallow.bench.comparison import Benchmark
from tallow.bench.peers import PEERS, BenchmarkTask, Runtime, write_for_peers
from tallow.bench.runs import run_data
from tallow.frontends.onnx import describe
from tallow.support.settings import thread_count
from tallow.timing.export import write_json

HERE = Path(__file__).resolve().parent
MODEL_SOURCES = "exported", "layers", "networks", "workloads"
ALL_PEERS = PEERS | {peer.name: peer for peer in (TORCH, NCNN, MNN)}
# The one peer that can be held to AVX2, or told to use bfloat16, and is then still at its best.
OPENVINO = PEERS["openvino"]


def _names(known: dict) -> dict:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        if unknown := set(names) - set(known):
            raise argparse.ArgumentTypeError(f"{unknown.pop()!r} is not one of {', '.join(known)}")
        return names

    return {"type": parse, "metavar": "A,B", "help": f"any of {', '.join(known)} (default: all)"}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", default=list(workloads.WORKLOADS), **_names(workloads.WORKLOADS))
    parser.add_argument("--peers", **_names(ALL_PEERS))
    parser.add_argument("--threads", type=int, help="default: every core")
    parser.add_argument("--avx2", action="store_true", help="hold tallow and OpenVINO to AVX2")
    parser.add_argument("--bf16", action="store_true", help="tallow and OpenVINO in bfloat16")
    parser.add_argument("--ten-times", action="store_true", help="ten times the pixels, images or tokens")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=0.1, help="of each runtime's turn in a round")
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to save the run")
    parser.add_argument(
        "--folder", type=Path, default=HERE.parent / ".cache" / "benchmarks", help="for models"
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.avx2 and arguments.peers not in (None, [OPENVINO.name]):
        parser.error("only OpenVINO can be held to AVX2")
    return arguments


def _peers(arguments: argparse.Namespace) -> list[Runtime]:
    if arguments.avx2:
        os.environ["TALLOW_ISA"] = "avx2"
        return [OPENVINO._replace(environment={"ONEDNN_MAX_CPU_ISA": "AVX2"})]
    return [ALL_PEERS[name] for name in arguments.peers or ([OPENVINO.name] if arguments.bf16 else ALL_PEERS)]


def _prepared(name: str, arguments: argparse.Namespace) -> tuple[BenchmarkTask, Path]:
    """The task, and the model with its sizes fixed for the peers. Files are kept until a network changes."""
    sources = b"".join((HERE / f"{module}.py").read_bytes() for module in MODEL_SOURCES)
    folder = arguments.folder.resolve() / hashlib.sha256(sources).hexdigest()[:12]
    if not (model := folder / f"{name}.onnx").exists():
        workloads.write(name, folder)
    feeds = workloads.WORKLOADS[name].feeds(ten_times=arguments.ten_times)
    outputs = [info.name for info in describe(model).outputs]
    task = BenchmarkTask(
        model, feeds, outputs, thread_count(arguments.threads), "bf16" if arguments.bf16 else "f32"
    )
    if not (fixed := folder / f"{name}-{'large' if arguments.ten_times else 'fixed'}.onnx").exists():
        write_for_peers(task, unfinished := folder / "unfinished.onnx")
        unfinished.replace(fixed)
    return task, fixed


def main() -> int:
    arguments = _arguments()
    results: dict[str, dict] = {}
    run = {
        "version": render.VERSION,
        "date": datetime.date.today().isoformat(),
        "options": {
            name: getattr(arguments, name) for name in ("avx2", "bf16", "ten_times", "rounds", "seconds")
        },
        "workloads": results,
    }
    skipped = False
    with Benchmark(_peers(arguments)) as contest:
        for name in arguments.workloads:
            try:
                task, fixed = _prepared(name, arguments)
            except (OSError, ImportError) as error:
                print(f"{name}: left out, as its model can't be had: {error}", file=sys.stderr)
                skipped = True
                continue
            results[name] = run_data(task, contest.run(task, arguments.rounds, arguments.seconds, fixed))
            print(f"{name}: {render.summary(results[name])}", file=sys.stderr, flush=True)
            if arguments.json:
                write_json(arguments.json, run, indent=1)
    if results:
        print(render.markdown(run))
    return int(skipped or any(result["runtimes"]["tallow"]["problem"] for result in results.values()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except TallowError as error:
        sys.exit(f"error: {error}")
