"""Contests as JSON, and whether one shows a regression from another."""

from __future__ import annotations

import hashlib
import json
import math
import platform
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from tallow.bench.comparison import Result, RuntimeResult
from tallow.bench.inputs import shape_of
from tallow.bench.peers import TALLOW, BenchmarkTask
from tallow.driver import registry
from tallow.errors import InputError
from tallow.timing.wording import duration

VERSION = 1
MIN_REGRESSION = 1.1
_SETTINGS = ("shapes", "threads", "precision", "device")


def settings_of(task: BenchmarkTask) -> dict[str, Any]:
    shapes = {name: list(shape_of(value)) for name, value in task.feeds.items()}
    return {"shapes": shapes, "threads": task.threads, "precision": task.precision, "device": task.device}


def run_data(task: BenchmarkTask, result: Result) -> dict[str, Any]:
    with open(task.model, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    best = result.speedup()
    return {
        "version": VERSION,
        "model": task.model.name,
        "sha256": digest,
        **settings_of(task),
        "machine": f"{registry.device(task.device).description}, {platform.system()}",
        "reference": result.reference,
        "runtimes": {name: _entry_data(entry) for name, entry in result.entries.items()},
        "speedup": {"over": best[0], **best[1]._asdict()} if best else None,
    }


def _entry_data(entry: RuntimeResult) -> dict[str, Any]:
    data = {"version": entry.version, "error": entry.error, "problem": entry.problem}
    if not (timing := entry.timing):
        return data
    figures = {name: getattr(timing, name) for name in ("median", "interval", "min", "mean", "max")}
    return (
        data | figures | {"calls": len(timing.samples), "rounds": timing.medians, "warnings": timing.warnings}
    )


def read_baseline(path: Path, task: BenchmarkTask) -> dict[str, Any]:
    """A saved run that `task` can be judged against."""
    remedy = "save one with tallow bench --json FILE"
    try:
        saved = json.loads(path.read_bytes())
        if saved["version"] != VERSION:
            raise InputError(
                f"the baseline {str(path)!r} has format version {saved['version']!r}", remedy=remedy
            )
        timed = [entry for entry in saved["runtimes"].values() if "median" in entry]
        times = [
            time for entry in timed for time in (entry["median"], entry["interval"][0], entry["interval"][1])
        ]
        if saved["runtimes"][TALLOW.name] not in timed or not all(0 < time < math.inf for time in times):
            raise InputError(f"the baseline {str(path)!r} has no time for tallow", remedy=remedy)
        recorded = {name: saved[name] for name in (*_SETTINGS, "sha256")}
    except OSError as error:
        raise InputError(f"can't read the baseline {str(path)!r}: {error.strerror}", remedy=remedy) from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"the baseline {str(path)!r} is not a saved run", remedy=remedy) from error
    for name, value in settings_of(task).items():
        if recorded[name] != value:
            cause = f"the baseline was run with {name} {recorded[name]}, and this run has {value}"
            raise InputError(cause, remedy="give the same options, or save a new baseline")
    return saved


class BaselineVerdict(NamedTuple):
    is_regression: bool
    text: str


def judge(now: dict[str, Any], baseline: dict[str, Any]) -> BaselineVerdict:
    """A regression is over 10%, beyond both runs' intervals, and more than the peers have slowed too."""
    new, old = (run["runtimes"][TALLOW.name] for run in (now, baseline))
    change, drift = new["median"] / old["median"], max(1.0, _drift(now, baseline))
    times = f"{duration(old['median'])} then, {duration(new['median'])} now"
    text = f"tallow takes {change:.2f}x the baseline's time ({times})"
    if drift >= MIN_REGRESSION:
        text += f", on a machine where its peers take {drift:.2f}x"
    if change / drift < MIN_REGRESSION:
        return BaselineVerdict(False, f"{text}: no regression.")
    if new["interval"][0] / drift <= old["interval"][1]:
        return BaselineVerdict(False, f"{text}: within the noise of the two runs.")
    return BaselineVerdict(True, f"{text}: a regression.")


def _drift(now: dict[str, Any], baseline: dict[str, Any]) -> float:
    """How much slower the machine has become, going by peers that ran the very same thing in both."""
    changes = [
        entry["median"] / old["median"]
        for name, entry in now["runtimes"].items()
        if name != TALLOW.name
        and "median" in entry
        and "median" in (old := baseline["runtimes"].get(name, {}))
        if entry["version"] == old.get("version")
    ]
    return statistics.geometric_mean(changes) if changes and now["sha256"] == baseline["sha256"] else 1.0
