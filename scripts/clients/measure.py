"""Runs one client on whatever `import onnxruntime` gives: `measure.py CLIENT ROUNDS RESULT_FILE`."""

import pickle
import sys
import time
from pathlib import Path

import onnxruntime
from clients import CLIENTS


def main(name: str, rounds: int, destination: Path) -> None:
    prepare = CLIENTS[name].start()
    results, seconds = [], []
    for round in range(rounds + 1):
        work = prepare(round)
        began = time.perf_counter()
        results.append(work())
        seconds.append(time.perf_counter() - began)
    report = {"runtime": onnxruntime.__name__, "results": results, "seconds": seconds}
    if onnxruntime.__name__ != "onnxruntime":
        import tallow

        # Profiling costs time, so it has rounds of its own.
        works = [prepare(rounds + 1 + round) for round in range(rounds)]
        with tallow.profile() as profile:
            for work in works:
                work()
        # Of the time inside the runtime, so that a library's own Python does not flatter it.
        inside = profile.wall - profile.phases["unaccounted"]
        report |= {"host share": profile.phases["host steps"] / inside, "profile": str(profile)}
    destination.write_bytes(pickle.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
