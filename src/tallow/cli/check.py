"""`tallow check`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import click

import tallow
from tallow.cli import feeds, options
from tallow.cli.terminal import printable, say, say_table

if TYPE_CHECKING:
    from tallow.cli.first_difference import Culprit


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

    If they differ it names the first node whose output departs, and the exit status is 1. It runs that
    node again by itself, to tell a fault from a model that magnifies rounding.
    """
    from tallow.cli.first_difference import ONNXRUNTIME, REFERENCES, Checker, OracleError, has_onnxruntime
    from tallow.frontends.onnx.hub import local_source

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
        _name(culprit, label)
    else:
        say("No single node does: it takes these outputs being computed together.")
    sys.exit(1)


def _name(culprit: Culprit, oracle: str) -> None:
    from tallow.cli.first_difference import Verdict

    if culprit.verdict is Verdict.MAGNIFIES:
        say(
            printable(
                f"The model magnifies earlier rounding at {culprit.origin}, in {culprit.comparison.name!r}:"
            )
        )
        say(printable(f"  {culprit.comparison.departure}"))
        say(f"That node is correct: rerun on the inputs from {oracle}, it agrees.")
        say(f"In the model its inputs differ by {culprit.input_error:.1e} of their largest element.")
        return
    say(printable(f"The first to depart is {culprit.origin}, in its output {culprit.comparison.name!r}:"))
    say(printable(f"  {culprit.comparison.departure}"))
    if culprit.only_when_fused:
        say("It departs only when it is fused with the nodes before it.")
    elif culprit.verdict is Verdict.DEPARTS_ALONE:
        say(f"The difference arises in this node: rerun on the inputs from {oracle}, it still departs.")
    elif culprit.verdict is Verdict.DEPARTS_IN_PLACE:
        say("It agrees when it is rerun alone, but in the model its inputs don't explain its result.")
    else:
        say("It can't be rerun alone, so it may only magnify earlier rounding.")
    if culprit.has_body:
        say("The nodes inside it are not compared one by one, and may magnify each other's rounding.")
    if culprit.is_random:
        say("This op draws random numbers, which differ between runtimes.")
