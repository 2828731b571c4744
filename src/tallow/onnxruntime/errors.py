"""The exceptions that clients catch by name. Each is a TallowError too."""

from __future__ import annotations

from tallow.errors import InputError, ModelError, TallowError


class Fail(TallowError):
    pass


class InvalidArgument(InputError, ValueError):
    """onnxruntime raises ValueError for a missing input, and this for other bad ones."""


class NoSuchFile(ModelError):
    pass


class InvalidProtobuf(ModelError):
    pass


class InvalidGraph(ModelError):
    pass


class NotImplemented(ModelError):
    pass


# These are never raised, but clients import them for their `except` clauses.


class RuntimeException(TallowError):
    pass


class EPFail(TallowError):
    pass


class EngineError(TallowError):
    pass


class NoModel(TallowError):
    pass


class NotFound(TallowError):
    pass


class ModelLoaded(TallowError):
    pass


_MODEL_ERRORS = {
    "does not exist": NoSuchFile,
    "not an ONNX model": InvalidProtobuf,
    "is truncated": InvalidProtobuf,
    "is damaged": InvalidProtobuf,
    "does not support": NotImplemented,
}


def translated(error: TallowError) -> TallowError:
    """The same message under the class that onnxruntime raises for it."""
    kind: type[TallowError] = InvalidArgument if isinstance(error, InputError) else Fail
    if isinstance(error, ModelError):
        kind = next((kind for words, kind in _MODEL_ERRORS.items() if words in error.cause), InvalidGraph)
    return kind(error.cause, remedy=error.remedy, origin=error.origin).with_traceback(error.__traceback__)
