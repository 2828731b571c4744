"""`hf:owner/repo/file`: a file on the Hugging Face hub."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from tallow.errors import InputError, ModelError
from tallow.support.extras import needs

PREFIX = "hf:"
_COMMIT = re.compile("[0-9a-f]{40}")
_FORMS = "write hf:owner/repo/file, or hf:owner/repo@revision/file"


def is_hub_address(source: Any) -> bool:
    return isinstance(source, str) and source.startswith(PREFIX)


def local_path(source: Any, companions: Callable[[str], list[str]]) -> Any:
    """A hub address becomes the path of the file in the hub's cache. Other sources stay as they are.

    `companions` lists the files in the downloaded one's folder that must come with it.
    """
    if not is_hub_address(source):
        return source
    folder = Folder(source)
    if not (name := folder.path.name):
        raise InputError(f"{source!r} does not name a file on the hub", remedy=_FORMS)
    folder.path = folder.path.parent
    path = folder.get(name)
    for location in companions(path):
        folder.get(location)
    return path


class _Absent(ModelError):
    """The repository is there, and has no such file."""


class Folder:
    """`path` in a repository. All files come from the commit of the first, though its branch moves on."""

    def __init__(self, address: str) -> None:
        parts = address.removeprefix(PREFIX).replace("\\", "/").removesuffix("/").split("/")
        if len(parts) < 2 or {"", ".", ".."} & set(parts):
            raise InputError(f"{address!r} does not name anything on the hub", remedy=_FORMS)
        self.repo, _, self._revision = "/".join(parts[:2]).partition("@")
        self.path = PurePosixPath(*parts[2:])

    def get(self, name: str) -> str:
        """Downloads a file, unless it is in the hub's cache, and gives its path there."""
        path = _download(self.repo, self._revision, file := self.path / name)
        snapshot = Path(path).parents[len(file.parts) - 1].name  # The cache names a folder after the commit.
        self._revision = snapshot if _COMMIT.fullmatch(snapshot) else self._revision
        return path

    def find(self, name: str) -> Path | None:
        try:
            return Path(self.get(name))
        except _Absent:
            return None


def _download(repo: str, revision: str, file: PurePosixPath) -> str:
    with needs("hub", f"an {PREFIX} address"):
        from huggingface_hub import constants, hf_hub_download

    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        return hf_hub_download(repo, str(file), revision=revision or None)
    except Exception as error:  # Its errors come from several HTTP libraries, and share no base.
        reason = next(iter(str(error).strip().splitlines()), "")
        raise (_Absent if _is_absent(error, repo, revision, file) else ModelError)(
            f"can't get {str(file)!r} from the hub's {repo!r}: {type(error).__name__}: {reason}",
            remedy="check the address and the network; for a private or gated model, set HF_TOKEN",
        ) from error


def _is_absent(error: Exception, repo: str, revision: str, file: PurePosixPath) -> bool:
    """As against out of reach, which must not pass for a model without a chat template."""
    from huggingface_hub import constants, errors, try_to_load_from_cache

    if not isinstance(error, errors.LocalEntryNotFoundError):
        return isinstance(error, errors.EntryNotFoundError)
    # A mirror's 404 lacks the header by which the library knows a missing file.
    status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
    was_absent = try_to_load_from_cache(repo, str(file), revision=revision or None) is not None
    return status == 404 or was_absent or constants.HF_HUB_OFFLINE
