"""`tallow bench`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

import tallow
from tallow.cli import feeds, options
from tallow.cli.terminal import printable, say, say_table

if TYPE_CHECKING:
    from tallow.bench.comparison import Result
    from tallow.bench.peers import BenchmarkTask, Runtime

_ROUNDS = 8


@click.command("bench")
@options.model
@options.shape
@feeds.inputs
@options.device
@options.threads
@click.option("--precision", default="f32", metavar="f32|bf16|f16", help="For tallow and its peers alike.")
@click.option(
    "--vs",
    metavar="PEERS",
    help="Any of onnxruntime,openvino,opencv, or none.  [default: those installed]",
    **options.ONCE,
)
@click.option(
    "--seconds",
    type=click.FloatRange(0.001, 3600),
    default=1.5,
    help="To time each runtime for.  [default: 1.5]",
)
@click.option("--json", "json_path", type=Path, metavar="FILE", help="Save the run.")
@click.option("--baseline", type=Path, metavar="FILE", help="Exit with 1 if slower than this saved run.")
def command(
    model: str,
    shapes: options.Shapes,
    archive: str | None,
    device: str | None,
    threads: int | None,
    precision: str,
    vs: str | None,
    seconds: float,
    json_path: Path | None,
    baseline: Path | None,
) -> None:
    """Time a model on tallow and on other runtimes.

    Outputs are checked first. Each runtime has a process of its own, and they take turns.
    """
    from tallow.batch.files import refuse_overwriting
    from tallow.bench import runs
    from tallow.bench.comparison import Benchmark
    from tallow.bench.peers import TALLOW, BenchmarkTask
    from tallow.frontends.onnx.hub import local_source
    from tallow.model.loading import describe
    from tallow.runtime.planned import plan_options
    from tallow.timing.export import write_json

    peers, path = _peers(vs), Path(local_source(model))
    refuse_overwriting([path, Path(archive or path)], [json_path] if json_path else [])
    found, threads = describe(path), plan_options(threads, precision=precision).threads
    if vs is None and not found.metadata.ir_version:  # The peers read only ONNX.
        peers = []
    options.check_precision(precision, device)
    arrays = feeds.feeds_for(found.inputs, shapes, archive)
    outputs = list(dict.fromkeys(info.name for info in found.outputs))
    task = BenchmarkTask(path, arrays, outputs, threads, precision, tallow.device(device).name)
    saved = runs.read_baseline(baseline, task) if baseline else None
    with Benchmark(peers) as contest:
        result = contest.run(task, _ROUNDS, seconds / _ROUNDS)
    _show(task, result)
    data, failed = runs.run_data(task, result), result.entries[TALLOW.name].timing is None
    if saved and not failed:
        failed, verdict = runs.judge(data, saved)
        say(verdict)
    # A failed run must not replace the baseline that it failed against.
    if json_path and not (failed and baseline and json_path.exists() and json_path.samefile(baseline)):
        write_json(json_path, data, indent=1)
    if failed:
        sys.exit(1)


def _peers(listed: str | None) -> list[Runtime]:
    import importlib.util

    from tallow.bench.peers import PEERS

    if listed is None:
        return [peer for peer in PEERS.values() if importlib.util.find_spec(peer.module)]
    names = [
        name for name in dict.fromkeys(map(str.strip, listed.lower().split(","))) if name not in ("", "none")
    ]
    for name in names:
        if name not in PEERS:
            raise tallow.InputError(f"{name!r} is not a peer", remedy=f"choose among {', '.join(PEERS)}")
    return [PEERS[name] for name in names]


def _show(task: BenchmarkTask, result: Result) -> None:
    from tallow.bench.runs import settings_of
    from tallow.timing.wording import counted, duration

    sizes = ", ".join(
        f"{name}={','.join(map(str, shape))}" for name, shape in settings_of(task)["shapes"].items()
    )
    say(printable(f"{task.model.name}, {sizes}, {counted(task.threads, 'thread')}, {task.precision}") + "\n")
    rows = [("runtime", "version", "median", "95% interval", "error", "")]
    warnings = []
    for name, entry in result.entries.items():
        version, error = entry.version.partition("-")[0], "" if entry.error is None else f"{entry.error:.0e}"
        if not entry.timing:
            rows.append((name, version, "-", "", error, entry.problem))
            continue
        verdict = ""
        if speedup := result.speedup([name]):
            ratio = speedup[1]
            verdict = f"tallow is {ratio} as fast" + ("" if ratio.is_real else ": too close to tell")
        interval = " to ".join(map(duration, entry.timing.interval))
        rows.append((name, version, duration(entry.timing.median), interval, error, verdict))
        warnings += [f"warning: {name}: {warning}" for warning in entry.timing.warnings]
    say_table(rows, right=[2, 4])
    checked = f"Errors are against {result.reference}, as shares of the largest output."
    say(
        "\n".join(
            ["", checked if result.reference else "No peer ran, so the outputs are unchecked.", *warnings]
        )
    )
