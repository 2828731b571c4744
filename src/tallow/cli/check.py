"""`tallow check`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import click

import tallow
from tallow.cli import feeds, options
from tallow.cli.terminal import printable, say, say_table

if TYPE_CHECKING:
    from tallow.checking import Culprit


@click.command("check")
@options.model
@feeds.inputs
@options.shape
@click.option(
    "--against",
    type=click.Choice(["onnxruntime", "references"]),
    help="The oracle.  [default: onnxruntime if it runs the model, else tallow's NumPy references]",
)
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    help="Of a float tensor's largest element.  [default: 1e-4, and 1e-2 for 16-bit floats]",
)
@click.option("--every-node", is_flag=True, help="Compare every node even if the outputs agree.")
@options.device
@options.threads
def command(
    model: str,
    archive: str | None,
    shapes: options.Shapes,
    against: str | None,
    tolerance: float | None,
    every_node: bool,
    device: str | None,
    threads: int | None,
) -> None:
    """Compare a model's results with onnxruntime's.

    If they differ it names the first node whose output departs, and the exit status is 1.
    """
    from tallow.checking import ONNXRUNTIME, REFERENCES, Checker, OracleError, has_onnxruntime
    from tallow.hub import local_source

    if against == ONNXRUNTIME and not has_onnxruntime():
        raise tallow.InputError("onnxruntime is not installed", remedy="install it, or leave --against out")
    path = local_source(model)
    with tallow.load(path, device, threads) as loaded:
        arrays = feeds.feeds_for(loaded.inputs, shapes, archive)
    for oracle in [against] if against else [ONNXRUNTIME] * has_onnxruntime() + [REFERENCES]:
        checker = Checker(path, arrays, oracle, tolerance, device=device, threads=threads)
        try:
            outputs = checker.outputs()
            break
        except OracleError as error:
            if against:
                raise
            say(printable(error.cause), err=True)
    label = oracle if oracle == ONNXRUNTIME else "the NumPy references"
    rows = [(each.name, f"{each.error:.1e}", each.departure or "agrees") for each in outputs]
    say_table([("output", "error", ""), *rows])
    departed = [each.name for each in outputs if each.departure]
    culprit = checker.first_departure(departed) if departed or every_node else None
    if not departed and not culprit:
        say(f"\ntallow agrees with {label}{' at every node' * every_node}.")
        return
    say(f"\ntallow departs from {label}.")
    if culprit:
        _name(culprit)
    else:
        say("No single node does: it takes these outputs being computed together.")
    sys.exit(1)


def _name(culprit: Culprit) -> None:
    say(printable(f"The first to depart is {culprit.origin}, in its output {culprit.comparison.name!r}:"))
    say(printable(f"  {culprit.comparison.departure}"))
    if culprit.only_when_fused:
        say("It departs only when it is fused with the nodes before it.")
    if culprit.is_random:
        say("This op draws random numbers, which differ between runtimes.")
