"""`hf:owner/repo/file`: a file on the Hugging Face hub."""

from __future__ import annotations

import re
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from tallow.extras import needs
from tallow.ir.errors import InputError, ModelError

PREFIX = "hf:"
# TensorProto.external_data with the key "location", up to the length of its value.
_LOCATION_ENTRY = re.compile(
    rb"\n\x08location\x12(?:(?<=j.{12})|(?<=j.{13}))([\x80-\xff]?[\x00-\x7f])", re.DOTALL
)


def is_hub_address(source: Any) -> bool:
    return isinstance(source, str) and source.startswith(PREFIX)


def local_source(source: Any) -> Any:
    """A hub address becomes the path of the file in the hub's cache. Other sources stay as they are."""
    if not is_hub_address(source):
        return source
    parts = source.removeprefix(PREFIX).replace("\\", "/").split("/")
    if len(parts) < 3 or {"", ".", ".."} & set(parts):
        remedy = "write hf:owner/repo/file, or hf:owner/repo@revision/file"
        raise InputError(f"{source!r} does not name a file on the hub", remedy=remedy)
    repo, _, revision = "/".join(parts[:2]).partition("@")
    file = PurePosixPath(*parts[2:])
    path = _download(repo, revision, file)
    for location in external_files(path):
        _download(repo, revision, file.parent / location)
    return path


def external_files(model: str | Path) -> list[str]:
    """The files in an ONNX model's folder that it names as holding weights, found without parsing it."""
    if Path(model).suffix.lower() != ".onnx" or not Path(model).is_file():
        return []
    data, names = Path(model).read_bytes(), set()
    for entry in _LOCATION_ENTRY.finditer(data):
        length = sum((byte & 127) << 7 * at for at, byte in enumerate(entry[1]))
        names.add(data[entry.end() : entry.end() + length].decode(errors="replace"))
    paths = {name: PureWindowsPath(name) for name in sorted(names)}  # Knows both separators, and drives.
    return [name for name, path in paths.items() if name and not path.anchor and ".." not in path.parts]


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
