"""`tallow map`."""

from __future__ import annotations

import os
from collections import ChainMap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from tallow.batch.folder import job_folder, model_digest
from tallow.batch.sources import find_sources
from tallow.cli import job_options, options
from tallow.cli.job_report import mention_strays, run_job
from tallow.cli.terminal import warn
from tallow.frontends.onnx.hub import local_source
from tallow.samples import suffixes
from tallow.samples.batching import BATCH_SIZE
from tallow.samples.preprocessing import Preprocessing
from tallow.samples.reading import is_array_file
from tallow.timing.wording import counted

_COUNT: dict[str, Any] = {"type": click.IntRange(1), "metavar": "N", "show_default": True}


@click.command("map")
@options.model
@click.argument("inputs", nargs=-1, required=True, type=click.Path(path_type=Path, readable=False))
@click.option("-o", "--out", required=True, type=Path, metavar="FOLDER", help="For the Parquet parts.")
@options.outputs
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
    from tallow.batch.parts import Mapping, plan_parts

    out = out.absolute()
    sources, strays = find_sources(inputs, [*suffixes.PICTURES, *suffixes.ARRAYS], out)
    path = Path(local_source(model)).absolute()
    most = batch_size if options.is_given("batch_size") else None
    job = Mapping(str(path), preprocessing, most, outputs.split(",") if outputs else None, device)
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
        one_of_each_kind = {is_array_file(Path(source.path)): source.path for source in sources}
        ignored = [worker.mapper.ignored_options(path) for path in one_of_each_kind.values()]
        options.warn_of_ignored(dict(ChainMap(*ignored)))
        _mention_other_rows(plan.others)
        run_job(plan, replace(job, model=job_options.portable(model, ray)).start, worker, ray, threads)


def _mention_other_rows(sources: Sequence[str]) -> None:
    gone = [source for source in sources if not os.path.exists(source)]
    if gone:
        rows = counted(len(gone), "row")
        warn(f"keeping {rows} of files that are gone, like {gone[0]}; --overwrite drops them")
    if len(sources) > len(gone):
        warn(f"keeping {counted(len(sources) - len(gone), 'row')} from the inputs of earlier runs")
