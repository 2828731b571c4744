"""Options of the commands that read pictures and run jobs."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click

from tallow.batch.work import LOCAL
from tallow.formats.hub import is_hub_address
from tallow.frontends.onnx.hub import local_source
from tallow.samples.preprocessing import FILTERS, LAYOUTS, Preprocessing

_UNITS = {"K": 10, "M": 20, "G": 30, "T": 40}


def byte_count(text: str) -> int:
    match = re.fullmatch(r"([0-9]+\.?[0-9]*) ?([KMGT])(?:I?B)?", text.upper())
    if not match or not float(match[1]):
        raise ValueError(f"{text!r} is not like 512M or 1.5G")
    return int(float(match[1]) * 2 ** _UNITS[match[2]])


def _size(text: str) -> int | tuple[int, int]:
    match = re.fullmatch(r"([0-9]+)(?:[x,]([0-9]+))?", text.lower())
    if not match:
        raise ValueError(f"{text!r} is not like 224 or 640x480")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def _numbers(text: str) -> tuple[float, ...]:
    return tuple(map(float, text.split(",")))


_PREPROCESSING = [
    click.option("--resize", type=_size, metavar="N|WxH", help="Resize pictures: the shorter side, or both."),
    click.option("--crop", type=_size, metavar="N|WxH", help="Then keep this much of the centre."),
    click.option("--mean", type=_numbers, metavar="R,G,B", help="Subtract from values in 0..1."),
    click.option("--std", type=_numbers, metavar="R,G,B", help="Then divide by this."),
    click.option("--layout", type=click.Choice(LAYOUTS, False), help="[default: as the model declares]"),
    click.option("--filter", type=click.Choice(FILTERS), help="For resizing.  [default: bilinear]"),
    click.option("--bgr", is_flag=True, help="Put blue first; --mean and --std follow that order."),
]


def preprocessing(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options for pictures, which reach the command as one `preprocessing`."""

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        values = {field.name: given.pop(field.name) for field in fields(Preprocessing)}
        chosen = {name: value for name, value in values.items() if value is not None}
        command(preprocessing=Preprocessing(**chosen), **given)

    return functools.reduce(lambda inner, option: option(inner), reversed(_PREPROCESSING), gathered)


def portable(model: str, ray: str | None) -> str:
    """How actors find a model. Other machines each fetch one from the hub into their own cache."""
    if is_hub_address(model) and ray != LOCAL:
        return model
    return os.path.abspath(local_source(model))


overwrite = click.option("--overwrite", is_flag=True, help="Replace outputs that were made in another way.")
ray = click.option(
    "--ray",
    is_flag=False,
    flag_value=LOCAL,
    metavar="[ADDRESS]",
    help="Run on a Ray cluster, with --threads for each actor. With no address, start a local one.",
)
