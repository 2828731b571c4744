"""`tallow warm`."""

from __future__ import annotations

import time

import click
import numpy as np

import tallow
from tallow.cli import language_options, options
from tallow.cli.terminal import say
from tallow.driver import kernel_cache
from tallow.ir.program import TensorInfo


@click.command("warm")
@options.model
@options.shape
@options.device
@options.threads
@click.option("--winograd/--no-winograd", default=True, help="As the model will be loaded.")
@click.option("--precision", default="f32", show_default=True, help="As the model will be loaded.")
@language_options.quantize
@click.option("--tune", is_flag=True, help="Also time a GPU's alternative kernels, and keep the best.")
def command(
    model: str,
    shapes: options.Shapes,
    device: str | None,
    threads: int | None,
    winograd: bool,
    precision: str,
    quantize: str | None,
    tune: bool,
) -> None:
    """Compile a model's kernels into the cache, so that its first call compiles nothing.

    Most models need no --shape. One whose graph depends on its inputs is run once, on zeros.
    """
    began, before, failures = time.perf_counter(), tallow.stats(), len(kernel_cache.write_failures)
    if language_options.is_language_model(model):
        options.warn_of_given(("shapes", "winograd", "precision", "tune"), "it is for an ONNX model")
        language_options.load(model, device, threads, quantize=quantize).close()
        is_complete = True
    else:
        options.warn_of_given(("quantize",), "it is for a language model")
        with tallow.load(model, device, threads, winograd=winograd, precision=precision) as loaded:
            named = options.named_shapes(shapes, loaded.inputs)
            options.check_precision(precision, device)
            if tune and loaded.device.name == "cpu":
                options.warn_of_ignored({"tune": "it is for a GPU, which --device gpu chooses"})
            for line in loaded.device.tune() if tune else ():
                say(line)
            is_complete = loaded.warm()
            if named or not is_complete:
                loaded.run(
                    {info.name: _zeros(info, named) for info in loaded.inputs if _is_needed(info, named)}
                )
    if len(kernel_cache.write_failures) > failures:
        raise tallow.TallowError(
            f"the kernels could not be stored in {kernel_cache.folder()}: {kernel_cache.write_failures[-1]}",
            remedy="set TALLOW_CACHE_DIR to a folder that can be written",
        )
    after = tallow.stats()
    compiled, cached = (
        after.kernels_compiled - before.kernels_compiled,
        after.kernels_loaded - before.kernels_loaded,
    )
    say(f"{compiled} compiled, {cached} already cached, in {time.perf_counter() - began:.1f} s")
    say(f"cache: {kernel_cache.folder()}")
    if not is_complete:
        say("This model's graph depends on its inputs, so other inputs may still need a few more kernels.")


def _is_needed(info: TensorInfo, shapes: options.Shapes) -> bool:
    return info.name in shapes or "optional" not in info.container


def _zeros(info: TensorInfo, shapes: options.Shapes) -> np.ndarray | list[np.ndarray] | dict:
    if info.map_keys:
        return [] if "sequence" in info.container else {}
    shape = shapes.get(info.name, info.shape)
    sizes = [size for size in shape or () if isinstance(size, int)]
    if shape is None or len(sizes) < len(shape):
        raise tallow.InputError(
            f"this model has to be run once, and it leaves sizes of the input {info.name!r} open",
            remedy=f"add --shape {info.name}=SIZES; `tallow info` shows the inputs",
        )
    dtype = np.dtype(np.float32) if info.dtype is None else info.dtype
    try:
        array = np.full(sizes, "", object) if dtype.hasobject else np.zeros(sizes, dtype)
    except ValueError as error:
        raise tallow.InputError(
            f"no array can have the shape {sizes}", remedy="give smaller sizes"
        ) from error
    return [array] if "sequence" in info.container else array
