"""Times tallow beside other runtimes: outputs checked, equal threads and precision, taking turns."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from tallow.bench.peers import PEERS, TALLOW, BenchmarkTask, Runtime, write_for_peers
from tallow.bench.workers import Failure, RuntimeProcess
from tallow.timing.samples import Ratio, Timing
from tallow.timing.timer import turns

REFERENCE = PEERS["onnxruntime"]
# Errors are shares of the reference's largest value. Some peers' Winograd errs by several times 1e-4.
TALLOWS_TOLERANCE, PEERS_TOLERANCE, REDUCED_TOLERANCE = 1e-4, 1e-3, 5e-2


@dataclasses.dataclass
class RuntimeResult:
    """A runtime has a timing, or else the problem that kept it from one."""

    version: str = ""
    error: float | None = None
    timing: Timing | None = None
    problem: str = ""


@dataclasses.dataclass
class Result:
    entries: dict[str, RuntimeResult]
    reference: str = ""  # Whose outputs the others' were checked against.

    def speedup(self, among: Iterable[str] | None = None) -> tuple[str, Ratio] | None:
        """The fastest peer, and its time over tallow's."""
        ours = self.entries[TALLOW.name].timing
        names = (set(self.entries) if among is None else self.entries.keys() & set(among)) - {TALLOW.name}
        timed = {name: timing for name in names if (timing := self.entries[name].timing)}
        if not (ours and timed):
            return None
        fastest = min(timed, key=lambda name: timed[name].median)
        return fastest, Ratio.of(timed[fastest], ours)


def relative_error(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The worst over all outputs. Peers may add or drop axes of size 1."""
    if [np.squeeze(each).shape for each in found] != [np.squeeze(each).shape for each in expected]:
        return math.inf
    return max((_error(a.ravel(), b.ravel()) for a, b in zip(found, expected, strict=True)), default=0.0)


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    if expected.dtype.kind in "biuOU":
        return 0.0 if np.array_equal(found, expected) else math.inf
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return math.inf
    worst, largest = (np.abs(x).max(initial=0) for x in (found[finite] - expected[finite], expected[finite]))
    return float(worst / (largest or 1)) if np.isfinite(worst) else math.inf


class Benchmark:
    """Keeps a process for each runtime, for any number of models. tallow is the first runtime."""

    def __init__(self, peers: Sequence[Runtime], tallow: Runtime = TALLOW) -> None:
        self._players = [RuntimeProcess(runtime) for runtime in (tallow, *peers)]
        names = [player.runtime.name for player in self._players]
        self._judge = (
            self._players[names.index(REFERENCE.name)]
            if REFERENCE.name in names
            else RuntimeProcess(REFERENCE)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in (*self._players, self._judge):
            worker.close()

    def run(self, task: BenchmarkTask, rounds: int, seconds: float, for_peers: Path | None = None) -> Result:
        """Each runtime has `rounds` turns of `seconds`. `for_peers` is from `write_for_peers`."""
        result = Result({player.runtime.name: RuntimeResult() for player in self._players})
        with tempfile.TemporaryDirectory(prefix="tallow-bench-", ignore_cleanup_errors=True) as scratch:
            for_peers = for_peers or _best_for_peers(task, Path(scratch))
            self._check(result, self._load(result, task, for_peers), task.precision)

            def playing(players: Iterable[RuntimeProcess]) -> Iterator[RuntimeProcess]:
                return (player for player in players if not result.entries[player.runtime.name].problem)

            for player in playing(self._players):
                _ask(result, player, "warm_up", seconds)
            for player in playing(player for _, player in turns(self._players, rounds)):
                _ask(result, player, "take_turn", seconds)
            for player in playing(self._players):
                timing = result.entries[player.runtime.name].timing = _ask(result, player, "unload")
                if timing and player.keeps_spinning:
                    timing.faults.append("Its threads never went idle, so they slowed the other runtimes.")
        return result

    def _load(self, result: Result, task: BenchmarkTask, for_peers: Path) -> dict[str, list[np.ndarray]]:
        """All at once, as this is not timed. The outputs, by runtime."""
        loading = []
        for worker in dict.fromkeys([*self._players, self._judge]):
            runtime, own = (
                worker.runtime,
                task if worker is self._players[0] else task._replace(model=for_peers),
            )
            if task.precision not in runtime.precisions:
                result.entries.get(runtime.name, RuntimeResult()).problem = f"has no {task.precision}"
                if worker is not self._judge:
                    continue
                own = own._replace(precision="f32")
            worker.send("load", own)
            loading.append(worker)
        outputs = {}
        for worker in loading:
            entry = result.entries.get(worker.runtime.name, RuntimeResult())
            with _noting_failure(entry):
                entry.version, outputs[worker.runtime.name] = worker.receive()
        return outputs

    def _check(self, result: Result, outputs: dict[str, list[np.ndarray]], precision: str) -> None:
        peers = [name for name in outputs if name != TALLOW.name]
        if not peers:
            return
        result.reference = REFERENCE.name if REFERENCE.name in peers else peers[0]
        expected = outputs[result.reference]
        is_reduced = precision != "f32" or any(each.dtype == np.float16 for each in expected)
        for name in result.entries.keys() & outputs.keys() - {result.reference}:
            entry, is_strict = result.entries[name], (name, result.reference) == (TALLOW.name, REFERENCE.name)
            tolerance = (
                REDUCED_TOLERANCE if is_reduced else TALLOWS_TOLERANCE if is_strict else PEERS_TOLERANCE
            )
            error = relative_error(outputs[name], expected)
            entry.error = error if math.isfinite(error) else None
            if error > tolerance:
                amount = f" by {error:.1e} of the largest value" if entry.error else ""
                entry.problem = f"its outputs differ from {result.reference}'s{amount}"


def _best_for_peers(task: BenchmarkTask, folder: Path) -> Path:
    try:
        write_for_peers(task, folder / "model.onnx")
    except Exception:  # The onnx package refuses some files that runtimes take, such as linked weights.
        return task.model
    return folder / "model.onnx"


@contextlib.contextmanager
def _noting_failure(entry: RuntimeResult) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        entry.problem = str(failure)


def _ask(result: Result, worker: RuntimeProcess, method: str, *arguments: Any) -> Any:
    with _noting_failure(result.entries[worker.runtime.name]):
        return worker.ask(method, *arguments)
