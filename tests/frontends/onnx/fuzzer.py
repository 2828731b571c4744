"""Loads and runs mutated models in subprocesses under a memory cap.

    PYTHONPATH=tests python -m frontends.onnx.fuzzer --count 50000
    PYTHONPATH=tests python -m frontends.onnx.fuzzer --replay 1234
    PYTHONPATH=tests python -m frontends.onnx.fuzzer --gguf   # Or --pt2.

A finding is a crash, an exception other than TallowError, or a load or a call that takes too long.
Time is the worker's CPU time, so a busy machine finds nothing that an idle one would not.
"""

import argparse
import collections
import faulthandler
import functools
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import onnx
from llm import mutations as gguf_mutations

import tallow
from frontends.onnx import mutations
from frontends.pytorch import mutations as pt2_mutations

MEMORY_CAP = 2 << 30  # Of the address space. The library is told of a quarter of it.
TIMEOUT = 0.5
SECONDS_TO_KILL = 20
BATCH = 1000  # Cases for each worker, since compiled code is never freed.
GUARDS = ["", "after", "before"]  # Batches take turns; against guard pages, a stray access is a crash.


def all_seeds(is_gguf=False):
    if is_gguf:
        return gguf_mutations.make_seeds()
    from frontends.onnx.seeds import make_seeds  # Workers are spared its imports.

    return make_seeds()


def load_onnx(encoded):
    return functools.partial(tallow.load(encoded, "cpu", threads=1).run, timeout=TIMEOUT)


def kind_of(seeds):
    """How such models are mutated, and loaded."""
    if isinstance(seeds[0], bytes):
        return gguf_mutations.mutated, gguf_mutations.load
    return (pt2_mutations if isinstance(seeds, pt2_mutations.Seeds) else mutations).mutated, load_onnx


def attempt(load, encoded, calls, grace):
    """How far the case got. A finding is raised."""

    def timed(what, allowed, action):
        start = time.process_time()
        try:
            return action()
        except tallow.TallowError as error:
            assert str(error), "an error without a message"
            return None
        finally:
            if (spent := time.process_time() - start) > allowed:
                raise TimeoutError(f"{what} took {spent:.1f} s")

    model = timed("loading", 2 * grace, lambda: load(encoded))
    if model is None:
        return "refused at load"
    results = [timed("a call", TIMEOUT + grace, lambda f=f: model(f) is not None) for f in calls]
    return "ran" if any(results) else "refused at run"


def work(seeds_file, first, stop, grace):
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    warnings.simplefilter("ignore")
    seeds = pickle.loads(Path(seeds_file).read_bytes())
    mutated, load = kind_of(seeds)
    for number in range(first, stop):
        encoded, calls, story = mutated(number, seeds)
        signal.setitimer(signal.ITIMER_PROF, SECONDS_TO_KILL)
        try:
            outcome, detail = attempt(load, encoded, calls, grace), ""
        except Exception:
            outcome, detail = "finding", f"{story}\n{traceback.format_exc(-4)}"
        print(json.dumps([outcome, detail]), flush=True)


def fuzz(first, count, grace=1.0, seeds=None, report=None):
    """The number of cases by outcome, and the findings by case."""
    outcomes, findings, number = collections.Counter(), {}, first
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(
            str(Path(file).parents[up]) for file, up in [(__file__, 2), (tallow.__file__, 1)]
        ),
        "TALLOW_MEMORY_LIMIT": str(MEMORY_CAP // 4),
        "OPENBLAS_NUM_THREADS": "1",
    }
    with tempfile.TemporaryDirectory() as folder:
        seeds, seeds_file = seeds or all_seeds(), Path(folder, "seeds")
        seeds_file.write_bytes(pickle.dumps(seeds))
        while number < first + count:
            stop = min((number // BATCH + 1) * BATCH, first + count)
            environment["TALLOW_GUARD"] = GUARDS[number // BATCH % len(GUARDS)]
            arguments = f"{str(seeds_file)!r}, {number}, {stop}, {grace}"
            code = f"from frontends.onnx.fuzzer import work; work({arguments})"
            worker = subprocess.run(
                [sys.executable, "-c", code], env=environment, capture_output=True, text=True
            )
            results = [json.loads(line) for line in worker.stdout.splitlines()]
            if worker.returncode:
                story = kind_of(seeds)[0](number + len(results), seeds)[2]
                results.append(
                    ["finding", f"{story}\nexit status {worker.returncode}\n{worker.stderr[:1500]}"]
                )
            for outcome, detail in results:
                outcomes[outcome] += 1
                if detail:
                    findings[number] = detail
                    if report:
                        report(f"case {number}: {detail}")
                number += 1
    return outcomes, findings


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--replay", type=int, help="print one case, and run it in this process without a cap")
    parser.add_argument("--gguf", action="store_true", help="mutate language models, not ONNX ones")
    parser.add_argument("--pt2", action="store_true", help="mutate PyTorch's archives")
    arguments = parser.parse_args()
    seeds = pt2_mutations.make_seeds() if arguments.pt2 else all_seeds(arguments.gguf)
    if arguments.replay is not None:
        mutated, load = kind_of(seeds)
        encoded, calls, story = mutated(arguments.replay, seeds)
        print(story, calls, sep="\n")
        if "damage_bytes" not in story and not arguments.gguf and not arguments.pt2:
            print(onnx.printer.to_text(onnx.load_from_string(encoded)))
        print(attempt(load, encoded, calls, 1.0))
        return 0
    outcomes, findings = fuzz(arguments.first, arguments.count, seeds=seeds, report=print)
    print(dict(outcomes))
    return int(bool(findings))


if __name__ == "__main__":
    sys.exit(main())
