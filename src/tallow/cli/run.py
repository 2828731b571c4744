"""`tallow run`."""

from __future__ import annotations

import os
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

import tallow
from tallow.batch.files import refuse_overwriting, whole_file
from tallow.cli import job_options, options
from tallow.cli.json_feeds import is_json_file, read_json_feeds
from tallow.cli.terminal import say, say_table
from tallow.ir.program import TensorInfo
from tallow.runtime.maps import as_arrays
from tallow.samples.preprocessing import Preprocessing
from tallow.samples.reading import ignored_options, is_array_file, read_arrays, value_of


@click.command("run")
@options.model
@click.argument("inputs", nargs=-1, metavar="[NAME=]FILE...")
@click.option("-o", "--out", type=Path, metavar="OUT.npz", help="Save the outputs; .npy holds a single one.")
@options.outputs
@options.device
@options.threads
@job_options.preprocessing
def command(
    model: str,
    inputs: tuple[str, ...],
    out: Path | None,
    outputs: str | None,
    device: str | None,
    threads: int | None,
    preprocessing: Preprocessing,
) -> None:
    """Run a model once, on .npy, .npz, .json or picture files."""
    loaded = tallow.load(model, device, threads)
    wanted = outputs.split(",") if outputs else [info.name for info in loaded.outputs]
    if out:
        if out.suffix.lower() not in ((".npz", ".npy") if len(wanted) == 1 else (".npz",)):
            raise tallow.InputError(
                f"can't save the outputs as {out.name!r}", remedy="end the name with .npz"
            )
        refuse_overwriting([Path(model), *(_named_file(text, loaded.inputs)[1] for text in inputs)], [out])
    feeds = read_feeds(inputs, loaded.inputs, preprocessing)
    named = (_named_file(text, loaded.inputs) for text in inputs)
    pictures = ((name, path) for name, path in named if not is_array_file(path) and not is_json_file(path))
    files = {name or loaded.inputs[0].name: path for name, path in pictures}
    options.warn_of_ignored(ignored_options(files, loaded.inputs, preprocessing))
    began = time.perf_counter()
    results = _flattened(loaded.run(feeds, wanted))
    seconds = time.perf_counter() - began
    if out:
        _save(out, results)
    say_table((name, array.dtype, list(array.shape), _glimpse(array)) for name, array in results.items())
    say(f"one call, with its planning and compiling, took {seconds * 1e3:,.0f} ms", err=True)


def read_feeds(
    files: Sequence[str], inputs: list[TensorInfo], preprocessing: Preprocessing
) -> dict[str, Any]:
    """Each of `files` is FILE or NAME=FILE."""
    feeds: dict[str, Any] = {}
    for name, path in (_named_file(text, inputs) for text in files):
        for key, array in _read(name, path, inputs, preprocessing).items():
            if key in feeds:
                raise tallow.InputError(f"the input {key!r} is given twice", remedy="give each input once")
            feeds[key] = array
    return feeds


def _named_file(text: str, inputs: list[TensorInfo]) -> tuple[str | None, Path]:
    """Both names and paths may hold an equals sign."""
    for name in sorted((info.name for info in inputs), key=len, reverse=True):
        if text.startswith(f"{name}="):
            return name, Path(text[len(name) + 1 :]).expanduser()
    name, equals, file = text.partition("=")
    return (name, Path(file)) if equals and not os.path.exists(text) else (None, Path(text))


def _read(
    name: str | None, path: Path, inputs: list[TensorInfo], preprocessing: Preprocessing
) -> dict[str, Any]:
    if is_json_file(path):
        return read_json_feeds(path, inputs, name)
    if name is None and path.suffix.lower() == ".npz":
        arrays = read_arrays(path)
        if isinstance(arrays, dict):
            is_only = len(arrays) == len(inputs) == 1
            return {inputs[0].name: next(iter(arrays.values()))} if is_only else arrays
    if name is None and len(inputs) != 1:
        remedy = "write " + " ".join(f"{info.name}=FILE" for info in inputs)
        cause = f"the model has {len(inputs)} inputs, and {str(path)!r} is not named as one"
        raise tallow.InputError(cause, remedy=remedy if inputs else "leave it out")
    # The model itself refuses a name that it does not know, and suggests the nearest.
    info = next((info for info in inputs if name in (None, info.name)), TensorInfo(name or "", None, None))
    array = value_of(path, info, preprocessing)
    needs_batch_axis = not is_array_file(path) and len(info.shape or ()) != array.ndim
    return {info.name: array[None] if needs_batch_axis else array}


def _flattened(results: dict[str, Any]) -> dict[str, np.ndarray]:
    """Arrays that NumPy can load again without pickle."""
    arrays = as_arrays(results)
    for name, array in arrays.items():
        is_foreign = array.dtype.type.__module__ != "numpy"
        arrays[name] = array.astype(
            str if array.dtype.hasobject else np.float32 if is_foreign else array.dtype, copy=False
        )
    return arrays


def _save(out: Path, arrays: dict[str, np.ndarray]) -> None:
    is_single = out.suffix.lower() == ".npy"
    if is_single and len(arrays) != 1:
        cause = f"the output is {len(arrays)} arrays, and {out.name!r} holds one"
        raise tallow.InputError(cause, remedy="end the name with .npz")
    with whole_file(out) as file:
        if is_single:
            return np.save(file, next(iter(arrays.values())))
        # `numpy.savez` would take outputs called "file" or "allow_pickle" for its own arguments.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{_member_name(name, archive)}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def _member_name(name: str, archive: zipfile.ZipFile) -> str:
    """The output's own name, unless unzipping it would lead out of the folder."""
    name = name.replace("\0", "_").replace("../", "__/").replace("..\\", "__\\")
    while f"{name}.npy" in archive.NameToInfo:
        name += "_"
    return name


def _glimpse(array: np.ndarray) -> str:
    if array.size <= 6 or array.dtype.kind not in "fiu":
        return np.array2string(array.ravel(), threshold=6, precision=4, max_line_width=1000)
    return f"from {array.min():.4g} to {array.max():.4g}, the largest at {array.argmax()}"
