"""`tallow info`."""

from __future__ import annotations

import json
import sys

import click

from tallow.cli import options
from tallow.cli.terminal import byte_size, printable, say, say_table
from tallow.frontends.onnx import Description
from tallow.frontends.onnx.hub import local_source
from tallow.ir.program import TensorInfo
from tallow.model.loading import describe

_MAX_NAMES = 5


@click.command("info")
@options.model
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(model: str, as_json: bool) -> None:
    """Show a model's inputs, outputs, size and ops.

    Every op that tallow can't run is listed, and makes the exit status 1.
    """
    found = describe(local_source(model))
    if as_json:
        click.echo(json.dumps(_as_data(found), indent=2))
    else:
        _show(model, found)
    if found.unsupported:
        sys.exit(1)


def _show(model: str, found: Description) -> None:
    opsets = ", ".join(f"{domain} {version}".strip() for domain, version in found.opsets.items())
    say_table(
        [
            ("model", model),
            ("made by", f"{found.metadata.producer} {found.metadata.producer_version}".strip() or "?"),
            ("opset", opsets),
            ("weights", f"{found.parameter_count:,} ({byte_size(found.parameter_bytes)})"),
            ("nodes", f"{found.node_count:,}"),
        ]
    )
    for title, infos in (("inputs", found.inputs), ("outputs", found.outputs)):
        say(f"\n{title}")
        say_table(map(_row, infos), indent="  ")
    if found.overridable:
        say(f"\n{len(found.overridable)} more inputs have defaults")
    say("\nops")
    say_table(found.op_counts.items(), indent="  ", right=[1])
    say("\ntallow can't run" if found.unsupported else "\ntallow has every op")
    for what, nodes in found.unsupported.items():
        more = f" and {len(nodes) - _MAX_NAMES} more" if len(nodes) > _MAX_NAMES else ""
        say(printable(f"  {what}: {', '.join(map(repr, nodes[:_MAX_NAMES]))}{more}"))


def _row(info: TensorInfo) -> tuple[str, str, str]:
    sizes = ", ".join("?" if size is None else str(size) for size in info.shape or ())
    kind = f"{info.container} {'?' if info.dtype is None else info.dtype}".strip()
    return info.name, kind, "any shape" if info.shape is None else f"[{sizes}]"


def _as_data(found: Description) -> dict[str, object]:
    def tensors(infos: list[TensorInfo]) -> list[dict[str, object]]:
        return [info._asdict() | {"dtype": None if info.dtype is None else str(info.dtype)} for info in infos]

    return {
        "version": 1,
        "inputs": tensors(found.inputs),
        "outputs": tensors(found.outputs),
        "opsets": found.opsets,
        "weights": found.parameter_count,
        "weight_bytes": found.parameter_bytes,
        "ops": found.op_counts,
        "unsupported": found.unsupported,
    }
