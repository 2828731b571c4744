"""`tallow serve`."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import click

import tallow
from tallow.cli import language_options, options
from tallow.cli.terminal import say, warn
from tallow.formats import hub
from tallow.support.extras import needs

if TYPE_CHECKING:
    from tallow.server.app import Service

_LANGUAGE_BODY_MIB, _TENSOR_BODY_MIB = 8, 64
_WARM_UP_SECONDS = 120


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"{record.levelname.lower()}: {self.format(record)}", err=True)


@click.command("serve")
@options.model
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", default=8000, type=click.IntRange(0, 65535), show_default=True, help="0 takes a free one."
)
@click.option(
    "--api-key",
    metavar="KEY",
    envvar="TALLOW_API_KEY",
    show_envvar=True,
    help="Require it as a bearer token.",
)
@click.option("--name", help="What clients call the model.  [default: the file's name, without its suffix]")
@click.option(
    "--max-queue",
    default=256,
    type=click.IntRange(0),
    show_default=True,
    help="Requests that may wait (429).",
)
@click.option(
    "--max-body",
    type=click.IntRange(1),
    metavar="MIB",
    help=f"The largest request (413).  [default: {_TENSOR_BODY_MIB}, or {_LANGUAGE_BODY_MIB} for language]",
)
@options.device
@options.threads
@language_options.context
@click.option(
    "--parallel", default=8, show_default=True, metavar="N", help="Answers that are generated at once."
)
@language_options.quantize
@click.option(
    "--max-batch", default=1, type=click.IntRange(1), metavar="ROWS", help="Batch an ONNX model's requests."
)
@click.option("--precision", default="f32", show_default=True, help="An ONNX model's: f32 or bf16.")
@options.shape
def command(
    model: str,
    host: str,
    port: int,
    api_key: str | None,
    name: str | None,
    max_queue: int,
    max_body: int | None,
    device: str | None,
    threads: int | None,
    context: int | None,
    parallel: int,
    quantize: str | None,
    max_batch: int,
    precision: str,
    shapes: options.Shapes,
) -> None:
    """Serve a model over HTTP.

    A language model (a GGUF file, a transformers folder or hf:owner/repo) speaks OpenAI's API. An ONNX model
    speaks the Open Inference Protocol, as Triton and KServe do, and is warmed up at the sizes of --shape.
    """
    with needs("serve", "tallow serve"):
        from tallow.server import running
    if not api_key and "" in (api_key, os.environ.get("TALLOW_API_KEY")):  # As from an unset variable.
        raise tallow.InputError("the API key is empty", remedy="give a key, or leave it out to require none")
    is_language = language_options.is_language_model(model)
    if name is not None and (not name or ("/" in name and not is_language)):
        raise click.BadParameter("it can't be empty, nor have a slash for an ONNX model", param_hint="--name")
    others = ("max_batch", "precision", "shapes") if is_language else ("context", "parallel", "quantize")
    reason = "it is for an ONNX model" if is_language else "it is for a language model"
    options.warn_of_given(others, reason)
    logging.basicConfig(handlers=[_Warnings()], format="%(message)s")

    name = name or _name_of(model)
    service: Service
    with running.listen(host, port) as listener:
        if not api_key and not running.is_loopback(listener):
            warn(f"anyone who can reach {host} can use the model: set --api-key")
        if is_language:
            from tallow.server.generation import GenerationService

            settings = {"context": context, "quantize": quantize, "parallel": parallel}
            load = functools.partial(language_options.load, model, device, threads, **settings)
            service = GenerationService(name, load, max_queue, (max_body or _LANGUAGE_BODY_MIB) << 20)
        else:
            from tallow.server.inference import InferenceService

            opener = functools.partial(_load_warm, model, device, threads, precision, shapes, max_batch)
            service = InferenceService(name, opener, max_batch, (max_body or _TENSOR_BODY_MIB) << 20)
        server = running.Server(
            service, listener, api_key, max_queue + (parallel if is_language else max_batch)
        )
        url = running.url_of(listener) + ("/v1" if is_language else f"/v2/models/{name}")
        server.run(on_ready=lambda: say(f"ready at {url}", err=True))


def _name_of(source: str) -> str:
    path = PurePosixPath(source) if hub.is_hub_address(source) else Path(os.path.abspath(source))
    path = path.parent if path.suffix in (".safetensors", ".json") else path
    return path.stem if path.suffix.lower() in (".gguf", ".onnx", ".pt2") else path.name


def _load_warm(
    source: str,
    device: str | None,
    threads: int | None,
    precision: str,
    shapes: options.Shapes,
    max_batch: int,
) -> tallow.Model:
    """Packs the weights for all sizes, unless `shapes` are given. A first call compiles whatever is left."""
    import numpy as np

    from tallow.bench.inputs import make_feeds

    model = tallow.load(source, device, threads, precision=precision)
    options.check_precision(precision, device)
    named = options.named_shapes(shapes, model.inputs)
    model.warm(weights=not named)
    try:
        model.run(feeds := make_feeds(model.inputs, named).feeds, timeout=_WARM_UP_SECONDS)
    except tallow.TallowError as error:
        if named:
            raise
        warn(f"the first request may be slow, as the model did not run on made-up inputs: {error.cause}")
        return model
    if max_batch > 1 and all(array.shape[:1] == (1,) for array in feeds.values()):
        with contextlib.suppress(tallow.TallowError):  # The server says why, if it can't batch.
            batch = {name: np.repeat(array, max_batch, 0) for name, array in feeds.items()}
            model.run(batch, timeout=_WARM_UP_SECONDS)
    return model
