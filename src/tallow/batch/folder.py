"""A job's output folder, which remembers how its contents were made."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tallow.batch.files import PARTIAL, whole_file, writing
from tallow.errors import InputError
from tallow.frontends.onnx.hub import external_files
from tallow.support.extras import needs

VERSION = 1
START_AGAIN = "choose another output folder, or add --overwrite to replace what is there"


def state_folder(out: Path) -> Path:
    return out / ".tallow"


def model_digest(model: Path) -> str:
    digest = hashlib.sha256()
    for path in (model, *(model.parent / name for name in external_files(model))):
        if path.is_file():
            with open(path, "rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"sha256:{digest.hexdigest()[:16]}"


class JobFolder:
    def __init__(self, path: Path, settings: dict[str, Any], *, overwrite: bool) -> None:
        """`settings` hold whatever decides the results."""
        self._file = state_folder(path) / "job.json"
        self._settings = json.loads(json.dumps(settings))
        earlier = self._read()
        self.is_resumed = earlier.get("settings") == self._settings
        self.earlier_notes: dict[str, Any] = earlier.get("notes", {})
        self.notes = dict(self.earlier_notes) if self.is_resumed else {}
        has_results = any(entry != state_folder(path) for entry in path.iterdir())
        if self._file.exists() and has_results and not self.is_resumed and not overwrite:
            cause = f"{str(path)!r} holds the results of {self._difference(earlier)}"
            raise InputError(cause, remedy=f"run it as before to resume, or {START_AGAIN}")

    def save(self) -> None:
        record = {"version": VERSION, "settings": self._settings, "notes": self.notes}
        with whole_file(self._file, self._file.parent) as file:
            file.write(json.dumps(record).encode())

    def _read(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(self._file.read_bytes())
            if record["version"] == VERSION and type(record["settings"]) is type(record["notes"]) is dict:
                return record
        return {}

    def _difference(self, earlier: dict[str, Any]) -> str:
        if not earlier:
            return "a job whose record is damaged, or is from a newer tallow"
        before = earlier["settings"]
        if before.get("command") != self._settings["command"]:
            return f"`tallow {before.get('command')}`"
        changes = [
            f"{name} was {json.dumps(before.get(name))} and is now {json.dumps(value)}"
            for name, value in self._settings.items()
            if before.get(name) != value
        ]
        return f"a job with other settings: {'; '.join(changes)}"


@contextlib.contextmanager
def job_folder(path: Path, settings: dict[str, Any], *, overwrite: bool) -> Iterator[JobFolder]:
    """Keeps other jobs out of `path` for as long as the block, or the process, lasts."""
    with needs("images", "a job"):
        import filelock

    with writing(path):
        state_folder(path).mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(state_folder(path) / "lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            cause = f"another job is writing to {str(path)!r}"
            raise InputError(cause, remedy="wait for it, or choose another output folder") from None
    try:
        for left_by_a_kill in state_folder(path).glob(f"*{PARTIAL}"):
            left_by_a_kill.unlink(missing_ok=True)
        yield JobFolder(path, settings, overwrite=overwrite)
    finally:
        lock.release()
