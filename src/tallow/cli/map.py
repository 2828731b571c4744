"""`tallow map`."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from tallow import hub
from tallow.cli import job_options, options
from tallow.cli.job_report import mention_strays, run_job
from tallow.jobs import suffixes
from tallow.jobs.folder import job_folder, model_digest
from tallow.jobs.mapping import BATCH_SIZE
from tallow.jobs.preprocessing import Preprocessing
from tallow.jobs.sources import find_sources

_COUNT: dict[str, Any] = {"type": click.IntRange(1), "metavar": "N", "show_default": True}


@click.command("map")
@options.model
@click.argument("inputs", nargs=-1, required=True, type=click.Path(path_type=Path, readable=False))
@click.option("-o", "--out", required=True, type=Path, metavar="FOLDER", help="For the Parquet parts.")
@click.option("--outputs", metavar="NAME,NAME", help="The outputs to keep.  [default: all]")
@click.option("--batch-size", default=BATCH_SIZE, help="The most samples in one call.", **_COUNT)
@click.option(
    "--part-rows", default=256, help="Files in a part; a kill loses at most a part's work.", **_COUNT
)
@options.device
@options.threads
@job_options.overwrite
@job_options.ray
@job_options.preprocessing
def command(
    model: str,
    inputs: tuple[Path, ...],
    out: Path,
    outputs: str | None,
    batch_size: int,
    part_rows: int,
    device: str | None,
    threads: int | None,
    overwrite: bool,
    ray: str | None,
    preprocessing: Preprocessing,
) -> None:
    """Run a model over pictures or arrays, into Parquet. Run it again to resume."""
    from tallow.jobs.parts import Mapping, plan_parts

    out = out.absolute()
    sources, strays = find_sources(inputs, [*suffixes.PICTURES, *suffixes.ARRAYS], out)
    path = Path(hub.local_source(model)).absolute()
    job = Mapping(str(path), preprocessing, batch_size, outputs.split(",") if outputs else None, device)
    with ThreadPoolExecutor(1) as pool:
        digest = pool.submit(model_digest, path)
        worker = job.start(threads)
    deciding = {
        "command": "map",
        "model": digest.result(),
        "outputs": job.outputs,
        **asdict(preprocessing),
    }
    with job_folder(out, deciding, overwrite=overwrite) as record:
        plan = plan_parts(sources, out, record, part_rows, overwrite=overwrite)
        mention_strays(strays)
        run_job(plan, replace(job, model=job_options.portable(model, ray)).start, worker, ray, threads)
