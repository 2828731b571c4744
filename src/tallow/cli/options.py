"""Arguments and options that several commands share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

import tallow

if TYPE_CHECKING:
    from tallow.ir.program import TensorInfo

Shapes = dict[str, tuple[int, ...]]


def _shapes(ctx: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> Shapes:
    shapes = {}
    for text in texts:
        name, _, listed = text.rpartition("=")
        sizes = [size.strip() for size in listed.replace("x", ",").split(",")] if listed else []
        if not all(size.isdecimal() and len(size) < 19 for size in sizes):
            raise click.BadParameter(f"{text!r} is not like x=1,3,224,224")
        shapes[name] = tuple(map(int, sizes))
    return shapes


def named_shapes(shapes: Shapes, inputs: Sequence[TensorInfo]) -> Shapes:
    """What `--shape` gave, by input name: a shape without a name belongs to the model's only input."""
    names = [info.name for info in inputs]
    named = {names[0] if not name and len(names) == 1 else name: shape for name, shape in shapes.items()}
    for name in named.keys() - set(names):
        cause = f"the model has no input called {name!r}" if name else "--shape does not name an input"
        raise tallow.InputError(cause, remedy=f"write --shape NAME=SIZES, where NAME is one of {names}")
    return named


model = click.argument("model")  # A path or hf:owner/repo/file, as `tallow.load` takes it.
device = click.option("--device", metavar="NAME", help="cpu (the default) or gpu; see `tallow devices`.")
threads = click.option("--threads", type=int, metavar="N", help="CPU threads to use.  [default: all]")
shape = click.option(
    "--shape",
    "shapes",
    multiple=True,
    callback=_shapes,
    metavar="NAME=1,3,224,224",
    help="The sizes of an input. Repeat it for each input whose sizes the model leaves open.",
)
