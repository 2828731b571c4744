"""`tallow upscale`."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tallow.batch.files import refuse_overwriting
from tallow.batch.folder import job_folder, model_digest, state_folder
from tallow.batch.network import model_path
from tallow.batch.sources import find_sources
from tallow.cli import job_options, options
from tallow.cli.job_report import mention_strays, progress_bar, run_job
from tallow.cli.terminal import printable, say, warn
from tallow.errors import InputError, TallowError
from tallow.samples import suffixes
from tallow.support import settings
from tallow.timing.wording import counted

if TYPE_CHECKING:
    from tallow.batch.upscale import Upscaler, UpscaleTask, Upscaling

_FORMATS = [suffix[1:] for suffix in suffixes.PICTURES]
_USUAL_MEMORY = 4 << 30


@click.command("upscale")
@click.argument("inputs", nargs=-1, required=True, type=click.Path(path_type=Path, readable=False))
@click.option("-o", "--out", required=True, metavar="OUT", help="A folder, or a file for one picture.")
@click.option("--model", help="ONNX, Real-ESRGAN .pth or .safetensors, or hf:...  [default: built-in 2x]")
@click.option("--format", "kind", type=click.Choice(_FORMATS, False), help="[default: each input's own]")
@click.option("--quality", type=click.IntRange(1, 100), default=95, help="For JPEG and WebP.  [default: 95]")
@click.option(
    "--memory", type=job_options.byte_count, metavar="SIZE", help="For tiles and pictures.  [default: 4G]"
)
@click.option("--tile", type=click.IntRange(0), metavar="N", help="The side of a tile; 0 for no tiling.")
@click.option("--overlap", type=click.IntRange(0), metavar="N", help="Pixels of context around a tile.")
@options.device
@options.threads
@job_options.overwrite
@job_options.ray
def command(
    inputs: tuple[Path, ...],
    out: str,
    kind: str | None,
    memory: int | None,
    threads: int | None,
    overwrite: bool,
    ray: str | None,
    **chosen: Any,
) -> None:
    """Enlarge pictures, given as files or folders. Run it again to resume."""
    from tallow.batch.upscale import Upscaling
    from tallow.batch.upscale_plan import plan_upscaling

    job = Upscaling(memory=memory or min(_USUAL_MEMORY, settings.memory_limit() // 2), **chosen)
    folder = Path(out).absolute()
    if _names_a_file(out, inputs):
        if ray:
            options.warn_of_ignored({"ray": "a single output file is made here; give a folder after -o"})
        return _upscale_one(job, inputs[0], Path(out), kind, threads)
    sources, strays = find_sources(inputs, suffixes.PICTURES, folder)
    job = replace(job, scratch=state_folder(folder))
    worker, model = job.start(threads), model_path(job.model)
    deciding = {"model": model_digest(model), "format": kind, "quality": job.quality}
    deciding |= {"command": "upscale", "tile": job.tile, "overlap": job.overlap}
    with job_folder(folder, deciding, overwrite=overwrite) as record:
        plan = plan_upscaling(sources, folder, record, kind and f".{kind}", overwrite=overwrite)
        mention_strays(strays)
        _warn_of_ignored(worker, plan.tasks)
        if overwrite and plan.others:  # They may be the only copies of pictures that were deleted since.
            warn(f"keeping {counted(len(plan.others), 'earlier picture')}, like that of {plan.others[0]}")
        run_job(
            plan,
            replace(job, model=job.model and job_options.portable(job.model, ray)).start,
            worker,
            ray,
            threads,
        )


def _warn_of_ignored(worker: Upscaler, tasks: list[UpscaleTask]) -> None:
    options.warn_of_ignored(worker.tiler.ignored_options())
    if options.is_given("quality") and tasks and not any(task.is_lossy() for task in tasks):
        options.warn_of_ignored({"quality": "it is for JPEG, and for WebP made from a lossy picture"})


def _names_a_file(out: str, inputs: tuple[Path, ...]) -> bool:
    suffix, is_one = Path(out).suffix.lower(), len(inputs) == 1 and not inputs[0].is_dir()
    if os.path.isdir(out) or out.endswith(("/", os.sep)):
        return False
    if suffix in suffixes.PICTURES and not is_one:
        raise InputError(f"{out!r} names one picture, but there may be many", remedy="give a folder after -o")
    if suffix and suffix not in suffixes.PICTURES and is_one:
        remedy = f"end the name with one of {', '.join(suffixes.PICTURES)}, or with / for a folder"
        raise InputError(f"tallow can't write {suffix} files", remedy=remedy)
    return suffix in suffixes.PICTURES


def _upscale_one(job: Upscaling, source: Path, out: Path, kind: str | None, threads: int | None) -> None:
    from tallow.batch.upscale import UpscaleTask

    began, task = time.perf_counter(), UpscaleTask(source, out)
    if kind and suffixes.PICTURES[f".{kind}"] != task.kind:
        raise InputError(f"--format is {kind}, but the output is {out.name!r}", remedy="leave out --format")
    refuse_overwriting([source], [out])
    worker = job.start(threads)
    _warn_of_ignored(worker, [task])
    with progress_bar(1) as advance:
        (outcome,) = worker.work([task], advance)
    if outcome.error:
        raise TallowError(outcome.error)
    if outcome.warning:
        say(f"warning: {outcome.warning}", err=True)
    say(printable(f"wrote {out} in {time.perf_counter() - began:.1f} s"))
