"""Measures the places where a runtime can stall: `python benchmarks/stalls.py FOLDER [MEASURE...]`.

FOLDER holds the models from `workloads.py`; missing ones are written. Times are medians unless named.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import tallow
from tallow.support import system
from tallow.timing.wording import duration

Feeds = dict[str, np.ndarray]


def path_of(folder: Path, name: str) -> Path:
    if not (folder / f"{name}.onnx").exists():
        import workloads

        workloads.write(name, folder)
    return folder / f"{name}.onnx"


def loaded(folder: Path, name: str, threads: int | None = None) -> tuple[tallow.Model, Feeds]:
    model = tallow.load(path_of(folder, name), threads=threads)
    feeds = dict(np.load(folder / f"{name}.npz"))
    np.testing.assert_equal(model.submit(feeds).result(), model.run(feeds))
    return model, feeds


def timed(call: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    began = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - began, result


def call_times(model: tallow.Model, feeds: Feeds, seconds: float = 0.4) -> list[float]:
    times, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        times.append(timed(model.run, feeds)[0])
    return times


def second_process(folder: Path) -> Iterator[str]:
    code = (
        "import sys, numpy, tallow; tallow.load(sys.argv[1]).run(dict(numpy.load(sys.argv[2]))); "
        "print(tallow.stats().kernels_compiled)"
    )
    command = [sys.executable, "-c", code, path_of(folder, "resnet18"), folder / "resnet18.npz"]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TALLOW_CACHE_DIR": cache}
        first, second = (int(subprocess.check_output(command, env=environment)) for _ in range(2))
    yield f"resnet18 compiles {first} kernels in its first process and {second} in its second"


def new_sizes(folder: Path) -> Iterator[str]:
    for name, smallest in (("resnet18", 96), ("rrdb", 16)):
        model, _ = loaded(folder, name)
        before, binding, packing = tallow.stats(), [], []
        for step in range(30):
            x = np.zeros((1, 3, smallest + 3 * step, smallest + 2 * step + 1), np.float32)
            packed = tallow.stats().weights_packed
            added = timed(model.run, {"x": x})[0] - timed(model.run, {"x": x})[0]
            (binding if tallow.stats().weights_packed == packed else packing).append(added)
        compiled = tallow.stats().kernels_compiled - before.kernels_compiled
        typical = duration(statistics.median(binding))
        yield f"{name}: 30 new sizes compile {compiled} kernels, and add {typical} each"
        if packing:
            yield f"  {len(packing)} packed weights for another algorithm, in up to {duration(max(packing))}"


def submitting(folder: Path) -> Iterator[str]:
    model, feeds = loaded(folder, "rrdb")
    run, alone, in_flight = statistics.median(call_times(model, feeds)), [], []
    for _ in range(12):
        model.run(feeds)  # Its helpers still spin, so the queue's thread finds no idle core.
        first, *rest = [timed(model.submit, feeds)[0] for _ in range(4)]
        tallow.synchronize()
        alone.append(first)
        in_flight += rest
    for name, times in (("alone", alone), ("behind others", in_flight)):
        typical, worst = statistics.median(times), max(times)
        yield f"rrdb: submit {name} is {typical / run:.2%} of run's time, and at worst {worst / run:.2%}"

    model, feeds = loaded(folder, "tiny-cnn")
    submits, results = [], []
    for _ in range(500):
        seconds, pending = timed(model.submit, feeds)
        while not pending.done():
            time.sleep(1e-4)
        submits.append(seconds)
        results.append(timed(pending.result)[0])
    submit, result = (duration(statistics.median(times)) for times in (submits, results))
    yield f"tiny-cnn: submit takes {submit}, and result once done {result}"


def busy_caller(folder: Path) -> Iterator[str]:
    """One core is left to the caller, so that only the GIL could slow the queue."""
    model, feeds = loaded(folder, "resnet18", max(1, system.cpu_count() - 1))

    def batch(*, spin: bool) -> None:
        last = [model.submit(feeds) for _ in range(15)][-1]
        while spin and not last.done():
            sum(range(1000))
        last.result()

    pairs = [(timed(lambda: batch(spin=False))[0], timed(lambda: batch(spin=True))[0]) for _ in range(3)]
    waiting, spinning = map(min, zip(*pairs, strict=True))
    yield f"resnet18: beside pure Python, queued calls keep {waiting / spinning:.0%} of their speed"


def _serve_rates(folder: Path, pipe: Any) -> None:
    model, feeds = loaded(folder, "resnet18", 1)
    while seconds := pipe.recv():
        pipe.send(1 / statistics.mean(call_times(model, feeds, seconds)))


def side_by_side(folder: Path) -> Iterator[str]:
    model, feeds = loaded(folder, "resnet18", 1)
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(2)]
    for _, theirs in pipes:
        context.Process(target=_serve_rates, args=(folder, theirs), daemon=True).start()

    def processes(seconds: float) -> float:
        for ours, _ in pipes:
            ours.send(seconds)
        return sum(ours.recv() for ours, _ in pipes) if seconds else 0

    def rate(seconds: float) -> float:
        return 1 / statistics.mean(call_times(model, feeds, seconds))

    with ThreadPoolExecutor(2) as threads:
        pairs = [(sum(threads.map(rate, [0.4, 0.4])), processes(0.4)) for _ in range(4)]
    processes(0)
    by_threads, by_processes = map(max, zip(*pairs, strict=True))
    yield f"resnet18: two threads have {by_threads / by_processes:.0%} of the throughput of two processes"


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    code = "print(flush=True)\nwhile True: pass"
    started = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in range(count)]
    try:
        for process in started:
            process.stdout.readline()
        yield
    finally:
        for process in started:
            process.kill()
            process.communicate()


def crowded(folder: Path) -> Iterator[str]:
    """Means, as a collapse shows in the slow calls."""
    cores = system.cpu_count()
    for name in ("mobilenet", "tiny-cnn"):
        (model, feeds), (crowd, _) = loaded(folder, name, cores), loaded(folder, name, 4 * cores)
        alone = statistics.mean(call_times(model, feeds))
        parts = [f"{statistics.mean(call_times(crowd, feeds)) / alone:.2f}x on {4 * cores} threads"]
        for count in sorted({1, cores}):
            with busy_processes(count):
                parts.append(
                    f"{statistics.mean(call_times(model, feeds, 0.6)) / alone:.2f}x beside {count} busy"
                )
        yield f"{name}: {duration(alone)} on {cores} threads; " + ", ".join(parts)


def idle(folder: Path) -> Iterator[str]:
    import resource

    model, feeds = loaded(folder, "stem-conv")
    call_times(model, feeds, 0.1)
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    calls = len(call_times(model, feeds, 0.2))
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
    yield f"stem-conv: {faults / calls:.2f} page faults for each fresh result"
    time.sleep(1.1)  # The queue's thread looks round once more, a second after its last call.
    began = time.process_time()
    time.sleep(1)
    yield f"an idle model uses {duration(time.process_time() - began)} of CPU in a second"


MEASURES = {
    measure.__name__.replace("_", "-"): measure
    for measure in (second_process, new_sizes, submitting, busy_caller, side_by_side, crowded, idle)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=", ".join(MEASURES))
    arguments = parser.parse_args()
    if unknown := set(arguments.measures) - set(MEASURES):
        parser.error(f"no measure is called {unknown.pop()!r}; choose among {', '.join(MEASURES)}")
    for name in arguments.measures or MEASURES:
        for line in MEASURES[name](arguments.folder):
            print(line, flush=True)


if __name__ == "__main__":
    main()
