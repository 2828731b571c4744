"""Arguments and options that several commands share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

import tallow
from tallow.cli.terminal import warn

if TYPE_CHECKING:
    from tallow.ir.program import TensorInfo

Shapes = dict[str, tuple[int, ...]]


def is_given(name: str) -> bool:
    """Whether the user wrote the option, which may have its default's value."""
    source = click.get_current_context().get_parameter_source(name)
    return source is click.core.ParameterSource.COMMANDLINE


def warn_of_ignored(reasons: Mapping[str, str]) -> None:
    """`reasons` say why each option, named as a keyword, can have no effect."""
    for name, reason in reasons.items():
        warn(f"--{name.replace('_', '-')} is ignored: {reason}")


def warn_of_given(names: Iterable[str], reason: str) -> None:
    """Of those among these options that the user wrote."""
    flags = {each.name: each.opts[0][2:] for each in click.get_current_context().command.params}
    warn_of_ignored({flags[name]: reason for name in names if is_given(name)})


def check_precision(precision: str, device: str | None) -> None:
    from tallow.targets.cpu.isa import chosen_isa
    from tallow.targets.cpu.kernels import bfloat

    name = tallow.device(device).name
    if precision == "bf16" and not (name == "cpu" and bfloat.is_available(chosen_isa())):
        warn_of_ignored({"precision": f"tallow has no bfloat16 kernels for this {name}, and runs in float32"})
    profile = getattr(tallow.device(device), "profile", None)
    if precision == "f16" and not (profile and profile.limits.has_halves):
        warn_of_ignored({"precision": f"f16 is for GPUs with shader-f16, and this {name} runs in float32"})


def _last(ctx: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> str | None:
    if len(texts) > 1:
        warn(f"{parameter.opts[-1]} is given {len(texts)} times, and only the last counts")
    return texts[-1] if texts else None


# For an option that lists things, which a user may repeat in the belief that the lists add up.
ONCE: dict[str, Any] = {"multiple": True, "callback": _last}


def _shapes(ctx: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> Shapes:
    shapes = {}
    for text in texts:
        name, _, listed = text.rpartition("=")
        sizes = [size.strip() for size in listed.replace("x", ",").split(",")] if listed else []
        if not all(size.isdecimal() and len(size) < 19 for size in sizes):
            raise click.BadParameter(f"{text!r} is not like x=1,3,224,224")
        if name in shapes:
            warn(f"--shape is given again for {name or 'the input'}, and only the last counts")
        shapes[name] = tuple(map(int, sizes))
    return shapes


def named_shapes(shapes: Shapes, inputs: Sequence[TensorInfo]) -> Shapes:
    """What `--shape` gave, by input name: a shape without a name belongs to the model's only input."""
    names = [info.name for info in inputs]
    named = {names[0] if not name and len(names) == 1 else name: shape for name, shape in shapes.items()}
    for name in named.keys() - set(names):
        cause = f"the model has no input called {name!r}" if name else "--shape does not name an input"
        raise tallow.InputError(cause, remedy=f"write --shape NAME=SIZES, where NAME is one of {names}")
    if len(named) < len(shapes):
        warn(f"--shape is given again for {names[0]}, and only the last counts")
    return named


model = click.argument("model")  # A path or hf:owner/repo/file, as `tallow.load` takes it.
device = click.option("--device", metavar="NAME", help="cpu (the default) or gpu; see `tallow devices`.")
threads = click.option("--threads", type=int, metavar="N", help="CPU threads to use.  [default: all]")
outputs = click.option("--outputs", metavar="NAME,NAME", help="The outputs to keep.  [default: all]", **ONCE)
shape = click.option(
    "--shape",
    "shapes",
    multiple=True,
    callback=_shapes,
    metavar="NAME=1,3,224,224",
    help="The sizes of an input. Repeat it for each input whose sizes the model leaves open.",
)
