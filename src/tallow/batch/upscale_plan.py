"""Gives each picture an output of its own, and finds what an earlier run left to do."""

from __future__ import annotations

import itertools
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePath

from tallow.batch.files import refuse_overwriting, stamp
from tallow.batch.folder import START_AGAIN, JobFolder
from tallow.batch.sources import InputFile
from tallow.batch.upscale import UpscaleTask
from tallow.batch.work import JobPlan
from tallow.errors import InputError
from tallow.samples import suffixes


def plan_upscaling(
    sources: Sequence[InputFile], out: Path, folder: JobFolder, suffix: str | None, *, overwrite: bool
) -> JobPlan:
    """Notes, by source: its output's name, its own stamp, and the stamp of the file that is to be replaced.

    They are saved before any work. So a picture is done as soon as its output has appeared.
    """
    notes = folder.notes
    for path in [path for path, note in notes.items() if not _is_sound(note)]:
        del notes[path]
    taken = {_folded(note[0]) for note in notes.values()}
    new = [source for source in sources if source.path not in notes]
    # Those that keep their suffix choose first, so that a.png stays a.png beside a.jpg.
    for source in sorted(new, key=lambda source: PurePath(source.name).suffix.lower() != suffix):
        notes[source.path] = [_free_name(PurePath(source.name), suffix, taken), None, ""]
    tasks = [UpscaleTask(Path(source.path), out / notes[source.path][0]) for source in sources]
    refuse_overwriting((task.source for task in tasks), (task.output for task in tasks))
    left = []
    for task in tasks:
        name, source_was, replaced = notes[str(task.source)]
        source_is, output_is = stamp(task.source), stamp(task.output)
        if source_was is None and output_is and not overwrite:
            raise InputError(f"{str(task.output)!r} exists, and this job did not make it", remedy=START_AGAIN)
        if source_is != source_was or output_is in ("", replaced):
            notes[str(task.source)] = [name, source_is, output_is]
            left.append(task)
    folder.save()
    outputs = {task.output for task in tasks}
    earlier = {source: out / note[0] for source, note in folder.earlier_notes.items() if _is_sound(note)}
    others = [source for source, output in earlier.items() if output not in outputs and output.exists()]
    return JobPlan(left, len(left), len(tasks) - len(left), others)


def _is_sound(note: object) -> bool:
    if not isinstance(note, list) or [type(each) for each in note] != [str] * 3:
        return False
    name = PurePath(note[0])
    return not name.anchor and ".." not in name.parts and name.suffix.lower() in suffixes.PICTURES


def _folded(name: str) -> str:
    """Many file systems take names that differ only in case or in accents' encoding for one."""
    return unicodedata.normalize("NFC", name).casefold()


def _free_name(name: PurePath, suffix: str | None, taken: set[str]) -> str:
    suffix = suffix or (name.suffix if name.suffix.lower() in suffixes.PICTURES else ".png")
    stem = name.with_suffix("")
    telling = [f"{name}{suffix}"] if name.suffix.lower() != suffix.lower() else []
    numbered = (f"{stem}-{number}{suffix}" for number in itertools.count(2))
    choices = itertools.chain([f"{stem}{suffix}"], telling, numbered)
    free = next(choice for choice in choices if _folded(choice) not in taken)
    taken.add(_folded(free))
    return free
