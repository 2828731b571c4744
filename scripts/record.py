"""Writes the kernels and schedules that tallow generates, and compares them with another commit's.

    python scripts/record.py --against main                  # The working tree against main.
    python scripts/record.py --against HEAD~3 resnet18 random

Nothing is compiled, and no GPU is needed. A record holds no name from the source: a kernel is the digest
of its code, a buffer is a number, and a size is its values at a few input sizes. So moving and renaming
leave it unchanged. Each commit is recorded by its own copy of this script, if it has one.
"""

# The tallow that is recorded is the one beside this script, whichever is installed.
# ruff: noqa: E402
from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import hashlib
import io
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / folder) for folder in ("src", "benchmarks", "tests")]
os.environ["TALLOW_PLAN_CACHE"] = "0"

import exported
import numpy as np
import onnx
import workloads
from frontends.onnx.node_cases import node_cases
from random_graphs.generating import generate
from reference_device import ReferenceDevice

import tallow
from tallow.driver.device import Executable, PlanOptions, variables_of
from tallow.ir.graph import Graph
from tallow.ir.memory import Buffer, View
from tallow.ir.sizes import Sym, evaluator
from tallow.targets.cpu.isa import ISAS
from tallow.targets.cpu.lowering.rules import lower as lower_for_cpu
from tallow.targets.cpu.steps import KernelStep
from tallow.targets.gpu.executor.executable import _decompose
from tallow.targets.gpu.lowering import lower as lower_for_gpu
from tallow.targets.gpu.partition import partition
from tallow.targets.gpu.profiles import PROFILES
from tallow.targets.shared.steps import Packed, Work
from tallow.targets.wgpu.wgsl import render

WORKLOADS = {name: each for name, each in workloads.WORKLOADS.items() if name not in exported.NETWORKS}
NAMES = [*WORKLOADS, "random", "operators"]
TARGETS = [*ISAS, "bf16", "gpu"]
DEFAULT_TARGETS = "avx512,avx2,gpu"
RANDOM_SEEDS = range(0, 100 * 997, 997)  # Seeds that are far apart have different themes.
THREADS = 4
MAX_DIGESTED_BYTES = 64 << 10  # Folding and packing larger weights would take most of the time.


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


class Printer:
    """Writes the parts of one schedule, without the names of classes, fields, functions or variables."""

    def __init__(self, graph: Graph) -> None:
        hints = {symbol: graph.facts.hints.get(symbol, 64) for symbol in variables_of(graph)}
        self._evaluators = [
            evaluator(hints),
            evaluator(dict.fromkeys(hints, 1)),
            evaluator({symbol: 3 * hint + at for at, (symbol, hint) in enumerate(hints.items())}),
        ]
        self._buffers: dict[Buffer, str] = {}

    def __call__(self, x: Any) -> str:
        if isinstance(x, Sym):
            return "|".join(self._values(x))
        if isinstance(x, Buffer):
            return self._buffer(x)
        if isinstance(x, Packed):
            data = self._data(x.view.buffer)
            packed = None if data is None else x.pack(x.view.read_from(data), *x.options)
            return f"packed{self((x.view, x.options, packed))}"
        if isinstance(x, View):
            return f"{self(x.buffer)}+{self(x.offset)} {x.dtype}{self(x.shape)}{self(x.strides)}"
        if isinstance(x, Work):
            origins = " ".join(origin.name or origin.kind for origin in x.origins)
            return f"{x.algorithm} [{origins}] {self((x.flops, x.traffic, x.declined))}"
        if isinstance(x, np.ndarray):
            return digest(repr(x.tolist()).encode() if x.dtype.hasobject else x.tobytes())
        if dataclasses.is_dataclass(x):
            return self([getattr(x, field.name) for field in dataclasses.fields(x)])
        if isinstance(x, tuple | list | dict):
            return f"({', '.join(map(self, x.items() if isinstance(x, dict) else x))})"
        if isinstance(x, int | np.integer):
            return str(int(x))
        return str(x) if isinstance(x, str | float | np.generic | np.dtype | None) else "..."

    def argument(self, x: Any) -> str:
        """Of a view, a CPU kernel is given only the address."""
        return f"{self(x.buffer)}+{self(x.offset * x.dtype.itemsize)}" if isinstance(x, View) else self(x)

    def _values(self, size: Sym) -> Iterator[str]:
        for evaluate in self._evaluators:
            try:
                yield str(evaluate(size))
            except (ArithmeticError, ValueError):  # The graph's guards would refuse these sizes.
                yield "?"

    def _buffer(self, buffer: Buffer) -> str:
        if buffer in self._buffers:
            return self._buffers[buffer]
        name = self._buffers[buffer] = f"{buffer.kind}{len(self._buffers)}"
        return name + self((buffer.size, buffer.position, self._data(buffer)))

    def _data(self, buffer: Buffer) -> np.ndarray | None:
        is_small = buffer.value and buffer.value.is_constant and buffer.size <= MAX_DIGESTED_BYTES
        return np.ascontiguousarray(buffer.value.data) if is_small else None


class Recorded(Exception):
    """Ends a call once its graph is recorded."""


class Recorder(ReferenceDevice):
    """A device that lowers each graph for every target. If it `runs` them too, it meets later stages."""

    def __init__(self, folder: Path, targets: list[str], *, runs: bool) -> None:
        self._folder, self._runs = folder, runs
        self.lines: dict[str, list[str]] = {target: [] for target in targets}

    def plan(self, graph: Graph, options: PlanOptions) -> Executable:
        for target, lines in self.lines.items():
            lines += self._gpu(graph.copy()) if target == "gpu" else self._cpu(graph.copy(), target)
        if not self._runs:
            raise Recorded
        return super().plan(graph, options)

    def _cpu(self, graph: Graph, target: str) -> Iterator[str]:
        show = Printer(graph)
        isa, precision = ("avx512", "bf16") if target == "bf16" else (target, "f32")
        schedule = lower_for_cpu(graph, ISAS[isa], threads=THREADS, precision=precision)
        for step in schedule.steps:
            yield show(step.work)
            if isinstance(step, KernelStep):
                yield f"  kernel {cpu_kernel(self._folder, step.kernel, isa)}"
                yield f"  jobs {show(step.jobs)}, scratch {show(step.scratch)}"
                yield f"  arguments {', '.join(map(show.argument, step.arguments))}"
            else:
                yield f"  on the host {show((step.op, step.inputs, step.outputs))}"
        yield from (f"table {show((buffer, op))}" for buffer, (op, _) in schedule.tables.items())

    def _gpu(self, graph: Graph) -> Iterator[str]:
        show, profile = Printer(graph), PROFILES["discrete"]
        _decompose(graph, profile.limits)
        for part, reasons, reads, writes in partition(graph, profile.limits):
            yield f"segment {show((reads, writes, reasons))}"
            if reasons:
                continue
            schedule = lower_for_gpu(part, profile)
            for kernel, groups, work in schedule.steps:
                yield show(work)
                yield f"  kernel {gpu_kernel(self._folder, kernel.program)}"
                yield f"  groups {show(groups)}, iterations {show(kernel.iterations)}"
                yield f"  arguments {show((kernel.words, kernel.buffers))}"
            yield from (show(each) for each in schedule.packed.items())
            yield from (f"table {show((buffer, op))}" for buffer, (op, _) in schedule.tables.items())


def _stored(folder: Path, source: str, suffix: str) -> str:
    name = digest(source.encode()) + suffix
    (folder / "kernels" / name).write_text(source + "\n", "utf-8")
    return name


@functools.cache
def cpu_kernel(folder: Path, kernel: Any, isa: str) -> str:
    return _stored(folder, kernel.source("kernel", ISAS[isa]), ".ll")


@functools.cache
def gpu_kernel(folder: Path, program: Any) -> str:
    return _stored(folder, render(program), ".wgsl")


def models(name: str) -> Iterator[tuple[str, bytes, dict[str, np.ndarray]]]:
    if name == "random":
        for seed in RANDOM_SEEDS:
            case = generate(seed)
            yield f"random-{seed}", case.model().SerializeToString(), case.feeds[0]
    elif name == "operators":  # One of ONNX's node tests for each.
        by_operator = {}
        for test in node_cases():
            first, *others = onnx.load_from_string(test.model).graph.node
            if not others and not test.is_random:
                by_operator.setdefault(first.op_type, test)
        yield from ((test.name, test.model, test.calls[0][0]) for test in by_operator.values())
    else:
        yield name, WORKLOADS[name].build().SerializeToString(), WORKLOADS[name].feeds()


def write(folder: Path, names: list[str], targets: list[str]) -> None:
    (folder / "kernels").mkdir(parents=True)
    for name in names:
        for label, model, feeds in models(name):
            recorder = Recorder(folder, targets, runs=name not in WORKLOADS)
            # Some node tests are refused. If that changes, so does the record.
            expected = tallow.TallowError if name == "operators" else Recorded
            with contextlib.suppress(expected), np.errstate(all="ignore"):
                tallow.load(model, recorder, THREADS).run(feeds)
            for target, lines in recorder.lines.items():
                (folder / f"{label}.{target}.txt").write_text("\n".join(lines) + "\n", "utf-8")


def git(*arguments: str) -> bytes:
    done = subprocess.run(["git", *arguments], cwd=ROOT, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        raise SystemExit(done.returncode)
    return done.stdout


def record_of(commit: str, cache: Path, names: list[str], targets: list[str]) -> Path:
    """A commit's record is kept, as it can't change."""
    commit = git("rev-parse", "--verify", f"{commit}^{{commit}}").decode().strip()
    folder = cache / f"{commit[:12]}-{digest(repr((names, targets)).encode())}"
    if not folder.exists():
        tree = cache / "tree"
        shutil.rmtree(tree, ignore_errors=True)
        with tarfile.open(fileobj=io.BytesIO(git("archive", commit))) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(tree)
        script = tree / Path(__file__).resolve().relative_to(ROOT)
        if not script.exists():
            shutil.copy(__file__, script)
        options = ["--folder", str(tree / "record"), "--targets", ",".join(targets)]
        if subprocess.run([sys.executable, script, *options, *names], check=False).returncode:
            raise SystemExit(f"{commit[:12]} could not be recorded")
        (tree / "record" / "current").rename(folder)
        shutil.rmtree(tree)
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"all by default: {', '.join(NAMES)}")
    parser.add_argument("--against", metavar="COMMIT", help="exits with 1 if its record differs")
    parser.add_argument("--targets", default=DEFAULT_TARGETS, help=f"some of {','.join(TARGETS)}")
    parser.add_argument("--folder", type=Path, default=ROOT / ".cache" / "record", help="where records go")
    arguments = parser.parse_args()
    names, targets = arguments.names or NAMES, arguments.targets.split(",")
    for given, known in ((names, NAMES), (targets, TARGETS)):
        if unknown := set(given) - set(known):
            parser.error(f"nothing is called {unknown.pop()!r}; choose among {', '.join(known)}")

    cache = arguments.folder.resolve()
    theirs = arguments.against and record_of(arguments.against, cache, names, targets)
    ours = cache / "current"
    shutil.rmtree(ours, ignore_errors=True)
    write(ours, names, targets)
    kernels, schedules = len(list(ours.glob("kernels/*"))), len(list(ours.glob("*.txt")))
    print(f"{kernels} kernels and {schedules} schedules in {ours}", flush=True)
    if not theirs:
        return 0
    diff = ["git", "--no-pager", "diff", "--no-index", "-M", theirs.name, ours.name]
    differs = subprocess.run([*diff[:4], "--stat=110", "--stat-count=40", *diff[4:]], cwd=cache, check=False)
    print(f"To read the changes: cd {cache} && {' '.join(diff)}" if differs.returncode else "No difference.")
    return differs.returncode


if __name__ == "__main__":
    sys.exit(main())
