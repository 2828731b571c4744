"""The inputs of the commands that only need to run a model: from a file, or else made up."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

import tallow
from tallow.cli import options
from tallow.cli.terminal import printable, say

if TYPE_CHECKING:
    import numpy as np

    from tallow.ir.program import TensorInfo

inputs = click.option(
    "--inputs",
    "archive",
    metavar="FILE.npz",
    help="Arrays by input name; or a .json file. Those that it lacks are made up.",
    **options.ONCE,
)


def feeds_for(
    infos: Sequence[TensorInfo], shapes: options.Shapes, archive: str | None
) -> dict[str, np.ndarray]:
    """Says on standard error what it had to assume."""
    from tallow.bench.inputs import make_feeds, shape_of

    named = options.named_shapes(shapes, infos)
    feeds, assumptions = make_feeds(infos, named, _read(archive, infos) if archive else {})
    for name, shape in named.items():
        if name not in feeds:
            options.warn_of_ignored(
                {"shape": f"{name!r} is optional, and is left out unless --inputs has it"}
            )
        elif (given := shape_of(feeds[name])) != shape:
            options.warn_of_ignored({"shape": f"--inputs has {name!r}, of shape {list(given)}"})
    for assumption in assumptions:
        say(printable(assumption), err=True)
    return feeds


def _read(path: str, infos: Sequence[TensorInfo]) -> dict[str, np.ndarray]:
    import numpy as np

    from tallow.cli.json_feeds import is_json_file, read_json_feeds

    if is_json_file(Path(path)):
        return read_json_feeds(Path(path), infos)
    try:
        with np.load(path) as archive:
            return dict(archive)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        cause = f"{path!r} is not an .npz file of arrays"
        raise tallow.InputError(cause, remedy="write it with numpy.savez(path, NAME=array)") from error
