"""`tallow devices`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

import tallow
from tallow.cli import options
from tallow.cli.terminal import say, say_table


@click.command("devices")
@click.option("--test", is_flag=True, help="Check a GPU's kernels against the CPU, and time it.")
@click.option("--device", default="gpu", show_default=True, metavar="NAME", help="The GPU to test.")
@click.option(
    "--json",
    "json_path",
    type=Path,
    default="tallow-gpu-report.json",
    show_default=True,
    metavar="FILE",
    help="Where the test's report goes.",
)
def command(test: bool, device: str, json_path: Path) -> None:
    """List the devices that models can run on, or test a GPU."""
    if not test:
        given = [
            name
            for name, keyword in (("device", "device"), ("json", "json_path"))
            if options.is_given(keyword)
        ]
        options.warn_of_ignored(dict.fromkeys(given, "it is for --test"))
        say_table((one.name, one.description) for one in tallow.devices())
        return

    from tallow.selftest.report import test_device
    from tallow.timing.export import write_json

    chosen = tallow.device(device)
    say(f"{chosen.name}: {chosen.description}\n")
    report = test_device(chosen, lambda entry: say(_line(entry)))
    write_json(json_path, report, indent=1)
    say(f"\n{'Passed' if report['passed'] else 'Failed'}. The report is in {json_path}")
    if not report["passed"]:
        sys.exit(1)


def _line(entry: dict[str, Any]) -> str:
    from tallow.timing.samples import Ratio
    from tallow.timing.wording import duration

    if entry["problem"]:
        return f"FAILED  {entry['name']:34}  {entry['problem']}"
    if "gflops" in entry:
        facts = [f"{entry['gflops']:,.0f} GFLOP/s in a matmul, {entry['gigabytes_per_second']:,.1f} GB/s"]
    else:
        facts = [duration(entry["seconds"])] if "seconds" in entry else []
        facts.append(f"relative error {entry['error']:.0e}")
    if (peer := entry.get("pytorch")) and peer["problem"]:
        facts.append(f"PyTorch failed: {peer['problem']}")
    elif peer:
        facts.append(f"{Ratio(**peer['speedup'])} as fast as PyTorch ({peer['form']})")
    return f"ok      {entry['name']:34}  {', '.join(facts)}"
