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


def is_hub_address(source: Any) -> bool:
    return isinstance(source, str) and source.startswith(PREFIX)


def local_path(source: Any, companions: Callable[[str], list[str]]) -> Any:
    """A hub address becomes the path of the file in the hub's cache. Other sources stay as they are.

    `companions` lists the files in the downloaded one's folder that must come with it.
    """
    if not is_hub_address(source):
        return source
    parts = source.removeprefix(PREFIX).replace("\\", "/").split("/")
    if len(parts) < 3 or {"", ".", ".."} & set(parts):
        remedy = "write hf:owner/repo/file, or hf:owner/repo@revision/file"
        raise InputError(f"{source!r} does not name a file on the hub", remedy=remedy)
    repo, _, revision = "/".join(parts[:2]).partition("@")
    file = PurePosixPath(*parts[2:])
    path = _download(repo, revision, file)
    # The cache names a folder after the commit. Weights must come from that one, though the branch moves on.
    snapshot = Path(path).parents[len(file.parts) - 1].name
    for location in companions(path):
        _download(repo, snapshot if _COMMIT.fullmatch(snapshot) else revision, file.parent / location)
    return path


def _download(repo: str, revision: str, file: PurePosixPath) -> str:
    with needs("hub", f"an {PREFIX} address"):
        from huggingface_hub import constants, hf_hub_download

    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        return hf_hub_download(repo, str(file), revision=revision or None)
    except Exception as error:  # Its errors come from several HTTP libraries, and share no base.
        reason = next(iter(str(error).strip().splitlines()), "")
        raise ModelError(
            f"can't get {str(file)!r} from the hub's {repo!r}: {type(error).__name__}: {reason}",
            remedy="check the address and the network; for a private or gated model, set HF_TOKEN",
        ) from error
