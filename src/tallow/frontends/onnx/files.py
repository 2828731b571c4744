"""Gets a model's bytes, and says what a file is when it is no model.

The user's files are never mapped, only snapshots of them: a plan for new sizes may need the weights again
long after loading, when the file may have been deleted, cut short or overwritten.
"""

from __future__ import annotations

import os
import stat
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from tallow.driver import snapshots
from tallow.errors import InputError, ModelError

_EXPORT_TORCH = "export the network with torch.export or torch.onnx.export, and load the .pt2 or .onnx file"
_DOWNLOAD = "download the model again"
_SIGNATURES = [
    (b"version https://git-lfs", "a Git LFS pointer", "run `git lfs pull` to fetch the model itself"),
    ((b"/annex/objects", b"../.git/annex"), "a git-annex pointer", "run `git annex get` on it"),
    (b"\x1f\x8b", "a gzip archive", "unpack it, and load the .onnx file inside"),
    (tuple(bytes([128, version]) for version in range(2, 6)), "a PyTorch checkpoint (pickle)", _EXPORT_TORCH),
    (b"\x89HDF", "an HDF5 file, such as a Keras model", "convert it to ONNX with tf2onnx"),
    (b"GGUF", "a GGUF file", "use `tallow.llm.load`, `tallow chat` or `tallow serve`"),
    (b"\x93NUMPY", "a NumPy array", "give the model's path here, and arrays as its inputs"),
    ((b"\x89PNG", b"\xff\xd8\xff"), "a picture", "give the model's path here, and pictures as its inputs"),
]


@dataclass(frozen=True, repr=False)
class ModelSource:
    """A model's bytes. Once the model has been read it needs no file again, and it pickles."""

    data: memoryview
    label: str  # How messages name it.
    path: Path | None  # Its external data lies beside it.
    external: dict[str, memoryview] = field(default_factory=dict)  # The files read from there, by location.

    def external_file(self, location: str) -> memoryview:
        return ExternalData(self).file("", location)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (
            bytes(self.data),
            self.label,
            {name: bytes(data) for name, data in self.external.items()},
        )


def _restored(data: bytes, label: str, external: dict[str, bytes]) -> ModelSource:
    files = {name: snapshots.of_bytes(memoryview(each)) for name, each in external.items()}
    return ModelSource(snapshots.of_bytes(memoryview(data)), label, None, files)


def open_source(source: Any) -> ModelSource:
    if isinstance(source, ModelSource):
        return source
    if isinstance(source, str | os.PathLike):
        path = Path(os.fsdecode(source))
        return ModelSource(read_file(path, "the model"), repr(str(path)), path.absolute())
    if hasattr(source, "SerializeToString"):
        try:
            source = source.SerializeToString()
        except Exception as error:
            remedy = "save it with onnx.save(..., save_as_external_data=True), and load the path"
            raise ModelError(f"the model can't be serialised: {error}", remedy=remedy) from error
    try:
        data = memoryview(source)
        data = data.cast("B") if data.c_contiguous and data.nbytes else memoryview(data.tobytes())
    except TypeError:
        cause = f"can't load a model from a {type(source).__name__}"
        raise InputError(cause, remedy="give a path, bytes or an onnx.ModelProto") from None
    return ModelSource(snapshots.of_bytes(data), "the given data", None)


def read_file(path: Path, what: str) -> memoryview:
    name = f"{what} {str(path)!r}"
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            inside = sorted(file.name for file in path.glob("*.onnx"))[:3]
            remedy = "give the path of the .onnx file" + (f", such as {', '.join(inside)}" if inside else "")
            raise ModelError(f"{name} is a directory", remedy=remedy)
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"{name} is not a regular file", remedy="save it to a file, or pass its bytes")
        with open(path, "rb") as file:
            # What is plainly something else is not worth a place in the cache.
            return snapshots.of_file(
                file, cache=what != "the model" or path.suffix == ".pt2" or file.read(1) == b"\x08"
            )
    except FileNotFoundError:
        raise ModelError(f"{name} does not exist", remedy="check the path") from None
    except (OSError, ValueError, MemoryError) as error:
        raise ModelError(f"{name} can't be read: {error}", remedy="check the path and its access") from None


def identify(data: memoryview) -> tuple[str, str] | None:
    """What the data is and what to do about it, if it is something known that is not ONNX."""
    head = bytes(data[:512])
    if not head:
        return "empty", f"{_DOWNLOAD}, or export it again"
    for signature, what, remedy in _SIGNATURES:
        if head.startswith(signature):  # type: ignore[arg-type]
            return what, remedy
    if head.startswith(b"PK\x03\x04"):
        if b".pkl" in head or b".pkl" in bytes(data[-65536:]):
            return "a PyTorch checkpoint (zip)", _EXPORT_TORCH
        return "a zip archive", "unpack it, and load the .onnx file inside"
    if head[8:10] == b'{"' and head[4:8] == bytes(4):
        return "a safetensors file, which holds weights but no graph", _EXPORT_TORCH
    if head[4:8] == b"TFL3":
        return "a TensorFlow Lite model", "convert it to ONNX with tf2onnx"
    if head[4:8] == b"ORTM":
        return "in onnxruntime's own .ort format", "load the .onnx file that it was made from"
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--")):
        return "an HTML or XML page", f"{_DOWNLOAD}, from the link to the raw file"
    if all(32 <= byte < 127 or byte in b"\t\r\n" for byte in head):
        return "text", "give the binary .onnx file"
    return None


def not_a_model(source: ModelSource, reason: str, *, truncated: bool = False) -> ModelError:
    if known := identify(source.data):
        return ModelError(f"{source.label} is not an ONNX model: it is {known[0]}", remedy=known[1])
    if source.data[0] != 8:  # Models begin with their IR version.
        return ModelError(f"{source.label} is not an ONNX model", remedy="give the path of a .onnx file")
    state = "truncated" if truncated else "damaged"
    return ModelError(f"{source.label} is {state}: {reason}", remedy=f"{_DOWNLOAD}, or export it again")


def is_inside(location: str) -> bool:
    """Whether a relative path stays in its folder on every system, links aside."""
    strict = PureWindowsPath(location)  # Knows both separators, and drives.
    return bool(location) and "\0" not in location and not strict.anchor and ".." not in strict.parts


def _link_chain(path: Path) -> list[Path]:
    """`path` and what each link leads to in turn, with their folders resolved."""
    chain: list[Path] = []
    while (path := Path(os.path.realpath(path.parent), path.name)) not in chain:
        chain.append(path)
        if os.path.islink(path):
            path = path.parent / os.readlink(path)
    return chain


def _beside(model: Path, location: str) -> Path | None:
    """The file that `location` names, unless it or a link on the way leads out of the model's folder."""
    if not is_inside(location):
        return None
    models = _link_chain(model)
    folder = models[0].parent
    path = Path(os.path.realpath(folder / location))
    # A hub cache keeps CACHE/REPO/snapshots/REVISION/... as links to the files in CACHE/REPO/blobs.
    blobs = [each.parent / "blobs" for link in models for each in link.parents if each.name == "snapshots"]
    if path.is_relative_to(folder) or path.parent in (models[-1].parent, *blobs):
        return path
    # A large one of those is itself a link, to CACHE/blobs/XX/HASH, which all repositories share.
    own = [link.parent for link in _link_chain(folder / location) if link.parent in blobs]
    return path if any(path.parent.parent == each.parent.parent / "blobs" for each in own) else None


class ExternalData:
    """The files beside a model that hold its weights."""

    def __init__(self, source: ModelSource) -> None:
        self._model, self._files = source.path, source.external
        self._by_identity: dict[Path, memoryview] = {}  # One file may go by many spellings.

    def _read_file(self, name: str, location: str) -> memoryview:
        if self._model is None:
            cause = f"the tensor {name!r} is kept in the file {location!r}, and the model came with no path"
            raise ModelError(cause, remedy="load the model by its path, with that file beside it")
        path = _beside(self._model, location)
        if path is None:
            cause = f"the tensor {name!r} is kept in {location!r}, which is outside the model's folder"
            raise ModelError(cause, remedy="save the model with its external data beside it")
        if path not in self._by_identity:
            self._by_identity[path] = read_file(path, "the external data file")
        return self._by_identity[path]

    def file(self, name: str, location: str) -> memoryview:
        if location not in self._files:
            self._files[location] = self._read_file(name, location)
        return self._files[location]

    def read(self, name: str, entries: dict[str, str], size: int) -> memoryview:
        data = self.file(name, location := entries.get("location", ""))
        try:
            offset, length = int(entries.get("offset") or 0), int(entries.get("length") or size)
        except ValueError:
            offset = length = -1
        if offset < 0 or length != size:
            cause = f"the tensor {name!r} takes {size:,} bytes, which does not fit its entry {entries}"
            raise ModelError(cause, remedy="export the model again")
        if offset + size > len(data):
            what, remedy = identify(data) or ("truncated", f"{_DOWNLOAD}, with its external data")
            raise ModelError(f"{location!r} lacks the data of {name!r}: it is {what}", remedy=remedy)
        return data[offset : offset + size]


class LocationRecorder(ExternalData):
    """Notes which files a model names, and gives zeros in place of their contents."""

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        self.locations: set[str] = set()
        self._zeros = memoryview(b"")

    def read(self, name: str, entries: dict[str, str], size: int) -> memoryview:
        self.locations.add(entries.get("location", ""))
        if size > len(self._zeros):
            try:
                self._zeros = np.zeros(size, np.uint8).data  # Pages that nobody touches cost nothing.
            except MemoryError:
                cause = f"the tensor {name!r} takes {size:,} bytes, which is more than the memory"
                raise ModelError(cause, remedy="use a smaller model") from None
        return self._zeros[:size]
