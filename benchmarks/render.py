"""Turns runs saved by run.py into a Markdown table, and a chart."""

from __future__ import annotations

import argparse
import json
import math
import sys
from html import escape
from pathlib import Path
from typing import Any

VERSION = 1
Data = dict[str, Any]

_TITLES = {"openvino": "OpenVINO", "torch": "PyTorch", "mnn": "MNN", "opencv": "OpenCV"}
_DIRECT = ("onnxruntime", "openvino")  # They convolve directly, where tallow, ncnn and MNN use Winograd.


def _title(runtime: str) -> str:
    return _TITLES.get(runtime, runtime)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{max(0, 2 - math.floor(math.log10(seconds * 1e3)))}f}"


def _speedup(result: Data) -> str:
    best = result["speedup"]
    return f"{best['value']:.2f} ({best['low']:.2f} to {best['high']:.2f})" if best else "-"


def summary(result: Data) -> str:
    ours, best = result["runtimes"]["tallow"], result["speedup"]
    if ours["problem"]:
        return f"tallow: {ours['problem']}"
    return f"{_milliseconds(ours['median'])} ms" + (
        f", {_speedup(result)} over {best['over']}" if best else ""
    )


def _over_direct(result: Data) -> str:
    ours, *direct = (result["runtimes"].get(name, {}).get("median") for name in ("tallow", *_DIRECT))
    return f"{min(filter(None, direct)) / ours:.2f}" if ours and any(direct) else "-"


def _conditions(run: Data) -> str:
    first, options = next(iter(run["workloads"].values())), run["options"]
    threads = f"{first['threads']} thread{'s' * (first['threads'] > 1)}"
    extras = ["held to AVX2"] * options["avx2"] + ["ten times the input"] * options["ten_times"]
    return ", ".join([threads, "bfloat16" if options["bf16"] else "float32", *extras])


def markdown(run: Data) -> str:
    results = run["workloads"]
    first = next(iter(results.values()))
    runtimes = list(dict.fromkeys(name for result in results.values() for name in result["runtimes"]))
    has_direct = set(_DIRECT) < set(runtimes) - {"tallow"}
    headings = ["Workload", *map(_title, runtimes), "Speedup"]
    rows = [headings + ["Over onnxruntime and OpenVINO"] * has_direct + ["tallow's error"]]
    rows.append(["---"] + ["--:"] * (len(rows[0]) - 1))
    problems: dict[tuple[str, str], list[str]] = {}
    versions: dict[str, str] = {}
    for workload, result in results.items():
        entries, cells = result["runtimes"], []
        best = min((entry["median"] for entry in entries.values() if "median" in entry), default=None)
        for name in runtimes:
            entry = entries.get(name, {"problem": "not run"})
            if entry["problem"]:
                problems.setdefault((name, entry["problem"]), []).append(f"`{workload}`")
                cells.append("-")
                continue
            versions[name] = entry["version"].partition("-")[0]
            text = _milliseconds(entry["median"])
            cells.append(f"**{text}**" if entry["median"] == best else text)
        error = entries["tallow"]["error"]
        ending = [_over_direct(result)] * has_direct + [
            "-" if error is None else f"{error:.0e}" if error else "0"
        ]
        rows.append([f"`{workload}`", *cells, _speedup(result), *ending])
    software = ", ".join(f"{_title(name)} {version}".strip() for name, version in versions.items())
    caption = (
        f"Median milliseconds; {_conditions(run)}. Speedup is the fastest peer's time over tallow's, with "
        f"the range that {run['options']['rounds']} rounds support. Machine: {first['machine']}. {software}."
    )
    notes = [
        f"- {_title(name)} on {', '.join(where)}: {problem}" for (name, problem), where in problems.items()
    ]
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", caption, "", *notes]).rstrip()


_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 720, 120, 150, 52, 24
_STYLE = (
    "text{font:13px system-ui,sans-serif;fill:#1d2329;dominant-baseline:middle}.faint{fill:#66707a}"
    "line{stroke:#dde1e5}.ink{stroke:#1d2329}.win{fill:#4a90d9}.loss{fill:#e8895a}"
)


def chart(run: Data) -> str:
    """A bar for each workload's speedup, with its interval. It has a background, to suit dark pages too."""
    speedups = {name: result["speedup"] for name, result in run["workloads"].items() if result["speedup"]}
    most = max([1.5, *(best["high"] for best in speedups.values())])
    bottom = _TOP + _ROW * len(speedups)

    def x_of(ratio: float) -> float:
        return round(_LEFT + ratio / most * (_WIDTH - _LEFT - _RIGHT), 1)

    def line(x1: float, y1: float, x2: float, y2: float, style: str = "") -> str:
        return f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" class="{style}"/>'

    def text(x: float, y: float, content: str, anchor: str = "start", style: str = "") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" class="{style}">{escape(content)}</text>'

    parts = [text(12, 18, f"How many times as fast tallow is as the fastest peer ({_conditions(run)})")]
    step = 0.5 if most <= 4 else math.ceil(most / 8)
    for tick in (step * count for count in range(int(most / step) + 1)):
        parts += [
            line(x_of(tick), _TOP - 4, x_of(tick), bottom),
            text(x_of(tick), 40, f"{tick:g}", "middle", "faint"),
        ]
    for row, (name, best) in enumerate(speedups.items()):
        y, style = _TOP + _ROW * row + _ROW // 2, "win" if best["value"] >= 1 else "loss"
        length = x_of(best["value"]) - _LEFT
        parts += [
            text(_LEFT - 8, y, name, "end"),
            f'<rect x="{_LEFT}" y="{y - 8}" width="{length:.1f}" height="16" class="{style}"/>',
            line(x_of(best["low"]), y, x_of(best["high"]), y, "ink"),
            text(_WIDTH - _RIGHT + 12, y, f"{best['value']:.2f}"),
            text(_WIDTH - _RIGHT + 52, y, _title(best["over"]), style="faint"),
        ]
    parts.append(line(x_of(1), _TOP - 4, x_of(1), bottom, "ink"))
    size = f'width="{_WIDTH}" height="{bottom + 12}"'
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size}>',
        f"<style>{_STYLE}</style>",
        f'<rect {size} fill="#fff"/>',
    ]
    return "\n".join([*head, *parts, "</svg>\n"])


def read_runs(paths: list[Path]) -> Data:
    """Parts of one run, as one. A later file's workloads replace an earlier one's."""
    runs = [json.loads(path.read_bytes()) for path in paths]
    for path, run in zip(paths, runs, strict=True):
        if run.get("version") != VERSION or not run.get("workloads"):
            sys.exit(f"error: {path} is not a run that this version of run.py saved")
    kinds = {(_conditions(run), result["machine"]) for run in runs for result in run["workloads"].values()}
    if len(kinds) > 1:
        sys.exit("error: these runs differ in their machine or options; render each alone")
    return runs[-1] | {"workloads": {name: each for run in runs for name, each in run["workloads"].items()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN.json")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="where to write the chart")
    arguments = parser.parse_args()
    run = read_runs(arguments.runs)
    print(markdown(run))
    if arguments.svg:
        arguments.svg.write_text(chart(run), encoding="utf-8")


if __name__ == "__main__":
    main()
