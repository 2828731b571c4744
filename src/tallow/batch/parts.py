"""`tallow map`'s Parquet parts. Each says which files it holds, and so records what is done."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tallow
from tallow.batch.files import stamp, whole_file
from tallow.batch.folder import START_AGAIN, JobFolder, state_folder
from tallow.batch.sources import InputFile
from tallow.batch.work import Advance, JobPlan, Outcome
from tallow.errors import InputError, TallowError
from tallow.samples.batching import Feeds
from tallow.samples.mapping import Mapper
from tallow.samples.preprocessing import Preprocessing
from tallow.support.extras import needs

with needs("parquet", "`tallow map`"):
    import pyarrow as pa
    import pyarrow.parquet as pq

VERSION = 1
SOURCE = "source"
_KEY = b"tallow"
_ROW_GROUP_BYTES = 32 << 20


class Part(NamedTuple):
    path: Path
    stamps: dict[str, str]  # By source.


def plan_parts(
    sources: Sequence[InputFile], out: Path, folder: JobFolder, rows: int, *, overwrite: bool
) -> JobPlan:
    """Parts are cut from the whole listing, so that a resumed run makes those that an unbroken one would.

    Rows of files that are no longer given stay, unless the files are gone and `overwrite` is set.
    """
    stamps = {source.path: stamp(Path(source.path)) for source in sources}
    done: set[str] = set()
    for path in sorted(out.glob("part-*.parquet")):
        if not folder.is_resumed and not overwrite:
            raise InputError(f"{str(path)!r} exists, and this job did not make it", remedy=START_AGAIN)
        held = _held(path) if folder.is_resumed else {}
        changed = {source for source, was in held.items() if stamps.get(source, was) != was}
        if overwrite:
            changed |= {source for source in held if source not in stamps and not os.path.exists(source)}
        if changed:
            _drop_rows(path, held, changed)
        elif not held:
            path.unlink()
        done |= held.keys() - changed
    folder.save()
    parts = []
    for number, first in enumerate(range(0, len(sources), rows)):
        left = {
            each.path: stamps[each.path] for each in sources[first : first + rows] if each.path not in done
        }
        if left:
            digest = hashlib.sha256(json.dumps(left).encode()).hexdigest()[:12]
            parts.append(Part(out / f"part-{number:06}-{digest}.parquet", left))
    to_do = sum(len(part.stamps) for part in parts)
    return JobPlan(parts, to_do, len(sources) - to_do, sorted(done - stamps.keys()))


def _held(path: Path) -> dict[str, str]:
    """Nothing if the part is damaged."""
    with (
        open(path, "rb") as file,
        contextlib.suppress(pa.ArrowException, OSError, ValueError, KeyError, TypeError),
    ):
        return dict(json.loads(pq.read_metadata(file).metadata[_KEY])["sources"])
    return {}


def _drop_rows(path: Path, held: dict[str, str], changed: set[str]) -> None:
    kept = {source: was for source, was in held.items() if source not in changed}
    if not kept:
        return path.unlink()
    with open(path, "rb") as file:
        table = pq.ParquetFile(file).read().filter([source in kept for source in held])
    _write(path, [table.replace_schema_metadata()], kept)


def _write(path: Path, tables: Iterable[pa.Table], stamps: dict[str, str]) -> None:
    """Writes no file for no tables. `stamps` are read after the last table."""
    with contextlib.ExitStack() as stack:
        writer = None
        for table in tables:
            if writer is None:
                file = stack.enter_context(whole_file(path, state_folder(path.parent)))
                writer = stack.enter_context(pq.ParquetWriter(file, table.schema, use_dictionary=False))
            writer.write_table(table)
        if writer is not None:
            writer.add_key_value_metadata({_KEY: json.dumps({"version": VERSION, "sources": stamps})})


@dataclass(frozen=True)
class Mapping:
    model: str
    preprocessing: Preprocessing
    batch_size: int | None
    outputs: Sequence[str] | None = None
    device: str | None = None

    def start(self, threads: int | None) -> PartWriter:
        model = tallow.load(self.model, self.device, threads)
        return PartWriter(Mapper(model, self.preprocessing, self.batch_size, self.outputs, threads))


class PartWriter:
    def __init__(self, mapper: Mapper) -> None:
        self.mapper = mapper
        self._schema: pa.Schema | None = None

    def work(self, tasks: Iterable[Part], advance: Advance) -> Iterator[Outcome]:
        for part in tasks:
            outcomes: list[Outcome] = []
            written: dict[str, str] = {}
            _write(part.path, self._row_groups(part, advance, outcomes, written), written)
            yield from outcomes

    def _row_groups(
        self, part: Part, advance: Advance, outcomes: list[Outcome], written: dict[str, str]
    ) -> Iterator[pa.Table]:
        rows, size = [], 0
        for source, result in zip(part.stamps, self.mapper.results(part.stamps), strict=True):
            try:
                rows.append(self._row(source, result))
            except TallowError as error:
                outcomes.append(Outcome(source, str(error)))
                continue
            outcomes.append(Outcome(source))
            written[source] = part.stamps[source]
            advance(1)
            if (size := size + rows[-1].nbytes) >= _ROW_GROUP_BYTES:
                yield pa.Table.from_batches(rows).combine_chunks()
                rows, size = [], 0
        if rows:
            yield pa.Table.from_batches(rows).combine_chunks()

    def _row(self, source: str, result: Feeds | TallowError) -> pa.RecordBatch:
        if isinstance(result, TallowError):
            raise result
        columns = {SOURCE: _text(os.fsencode(source).decode(errors="backslashreplace"))}
        for name, value in result.items():
            columns[f"{name}_output" if name == SOURCE else name] = _cell(name, value)
        row = pa.record_batch(columns)
        self._schema = self._schema or row.schema
        if row.schema != self._schema:
            remedy = "save one sample in each file, or map this one to another folder"
            raise InputError(
                "its outputs differ in rank or type from those of the other files", remedy=remedy
            )
        return row


def _cell(name: str, value: Any) -> pa.Array:
    """One value: a number, lists nested as deep as the array's rank, or a struct with a map's entries."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
        (value,) = value
    if isinstance(value, dict) and value:
        return pa.StructArray.from_arrays(
            [_cell(name, np.array(each)) for each in value.values()], list(map(str, value))
        )
    if not isinstance(value, np.ndarray) or value.dtype.kind == "c":
        raise InputError(f"Parquet can't hold the output {name!r}", remedy="choose others with --outputs")
    is_narrow = value.dtype.kind == "V" or (value.dtype.kind == "f" and value.itemsize < 4)
    flat = (value.astype(np.float32) if is_narrow else value).ravel()
    cell = (
        _numbers(flat)
        if flat.dtype.kind in "fiu"
        else pa.array(flat, pa.string() if flat.dtype.hasobject else None)
    )
    for axis in reversed(range(value.ndim)):
        count = int(np.prod(value.shape[:axis]))
        cell = pa.ListArray.from_arrays(
            _numbers(np.arange(count + 1, dtype=np.int32) * value.shape[axis]), cell
        )
    return cell


def _numbers(flat: np.ndarray) -> pa.Array:
    """`pa.array` would import pandas, wherever that is installed."""
    return pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), len(flat), [None, pa.py_buffer(flat)])


def _text(text: str) -> pa.Array:
    data = text.encode()
    return pa.StringArray.from_buffers(
        1, pa.py_buffer(np.array([0, len(data)], np.int32)), pa.py_buffer(data)
    )
