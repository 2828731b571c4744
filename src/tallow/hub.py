"""`hf:owner/repo/file`: a file on the Hugging Face hub."""

from __future__ import annotations

from pathlib import PurePosixPath
from typing import Any

from tallow.extras import needs
from tallow.ir.errors import InputError, ModelError

PREFIX = "hf:"


def local_source(source: Any) -> Any:
    """A hub address becomes the path of the file in the hub's cache. Any other source is returned as it is."""
    if not isinstance(source, str) or not source.startswith(PREFIX):
        return source
    parts = source.removeprefix(PREFIX).replace("\\", "/").split("/")
    if len(parts) < 3 or {"", ".", ".."} & set(parts):
        remedy = "write hf:owner/repo/file, or hf:owner/repo@revision/file"
        raise InputError(f"{source!r} does not name a file on the hub", remedy=remedy)
    repo, _, revision = "/".join(parts[:2]).partition("@")
    file = PurePosixPath(*parts[2:])
    path = _download(repo, revision, file)
    if file.suffix.lower() == ".onnx":
        from tallow.onnx.locations import external_files

        for location in external_files(path):
            _download(repo, revision, file.parent / location)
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
