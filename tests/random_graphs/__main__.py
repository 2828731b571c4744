"""The long search: `cd tests && python -m random_graphs --count 20000`."""

import argparse
import collections
import faulthandler
import multiprocessing
import sys
import time
from pathlib import Path

import numpy as np

import tallow
from random_graphs.comparing import OracleRefused, Setup, compare
from random_graphs.generating import generate
from random_graphs.shrinking import shrink

MAX_REPORTS = 2  # Of one kind of exception.


def _arguments():
    parser = argparse.ArgumentParser("python -m random_graphs", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--step", type=int, default=1, help="between seeds; a large one meets more themes")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--isa", help="avx512, avx2, neon or generic")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument(
        "--guard", choices=["after", "before", "both"], help="put a guard page beside every buffer"
    )
    parser.add_argument("--oracle", choices=["references", "onnxruntime"], default="references")
    parser.add_argument("--save", type=Path, help="a folder for the shrunk models and their inputs")
    parser.add_argument("--most-failures", type=int, default=20)
    return parser.parse_args()


def _report(seed, case, difference, folder):
    print(f"seed {seed}: {difference.kind}: {difference.detail}\n{case}\n", flush=True)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{seed}.onnx").write_bytes(case.model().SerializeToString())
        for run, feeds in enumerate(case.feeds):
            np.savez(folder / f"{seed}-{run}.npz", **feeds)


def _search(arguments, seeds, done, failed, skipped):
    faulthandler.enable()
    setup, seen = Setup(*(getattr(arguments, field) for field in Setup._fields)), collections.Counter()
    while done.value < len(seeds) and failed.value < arguments.most_failures:
        seed = seeds[done.value]
        case = generate(seed)
        try:
            if difference := compare(case, setup):
                failed.value += 1
                seen[difference.kind] += 1
                if difference.kind == "wrong output" or seen[difference.kind] <= MAX_REPORTS:
                    _report(seed, *shrink(case, difference, setup), arguments.save)
        except OracleRefused:
            skipped.value += 1
        done.value += 1
        if done.value % 1000 == 0:
            print(f"{done.value} graphs, {time.process_time():.0f} CPU seconds", flush=True)
    stats = tallow.stats()
    print(
        f"{stats.kernels_compiled} kernels compiled, {time.process_time():.0f} CPU seconds", dict(seen) or ""
    )


def main():
    arguments = _arguments()
    seeds = range(arguments.first, arguments.first + arguments.count * arguments.step, arguments.step)
    done, failed, skipped = counters = [multiprocessing.RawValue("q") for _ in range(3)]
    # The search runs in a child, so that a crash is one more finding.
    while done.value < len(seeds) and failed.value < arguments.most_failures:
        child = multiprocessing.Process(target=_search, args=(arguments, seeds, *counters), daemon=True)
        child.start()
        child.join()
        if child.exitcode and done.value < len(seeds):
            print(f"seed {seeds[done.value]}: exit code {child.exitcode}\n{generate(seeds[done.value])}\n")
            failed.value += 1
            done.value += 1
    print(f"{done.value} graphs: {failed.value} failed, {skipped.value} refused by the oracle")
    return bool(failed.value)


if __name__ == "__main__":
    sys.exit(main())
