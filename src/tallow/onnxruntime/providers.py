"""Execution providers as tallow's devices."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tallow
from tallow.onnxruntime.errors import InvalidArgument

CPU, WEBGPU = "CPUExecutionProvider", "WebGpuExecutionProvider"


class Choice(NamedTuple):
    device: tallow.Device
    options: dict[str, dict[str, str]]  # By provider, best first.


def get_available_providers() -> list[str]:
    """The GPU is left out: clients take whatever is listed, and it should be asked for."""
    return [CPU]


def get_all_providers() -> list[str]:
    return [WEBGPU, CPU]


def get_device() -> str:
    return "CPU"


def _requested(providers: Any, options: Any) -> dict[str, Mapping]:
    remedy = "give a list of names or of (name, options) pairs, or names with a list of as many options"
    if not providers:
        return {}
    providers = [providers] if isinstance(providers, str) else providers
    options = [options] if isinstance(options, Mapping) else options
    if (
        not isinstance(providers, Sequence)
        or not isinstance(options or (), Sequence)
        or (options and len(options) != len(providers))
    ):
        raise InvalidArgument(f"providers is {providers!r} with the options {options!r}", remedy=remedy)
    requested: dict[str, Mapping] = {}
    for entry in zip(providers, options, strict=True) if options else providers:
        match (entry, {}) if isinstance(entry, str) else entry:
            case (str() as name, Mapping() as own):
                requested.setdefault(name, own)
            case _:
                raise InvalidArgument(f"{entry!r} is not a provider", remedy=remedy)
    return requested


def _device(name: str) -> tallow.Device | None:
    try:
        return tallow.device({CPU: "cpu", WEBGPU: "gpu"}[name])
    except (KeyError, tallow.TallowError):
        return None


def choose(providers: Any, options: Any, *, fallback: bool = False) -> Choice:
    """The first that tallow has. Any that are passed over make one warning.

    With `fallback`, arguments that make no sense give a warning and the CPU, as in onnxruntime.
    """
    try:
        requested = _requested(providers, options)
    except InvalidArgument as error:
        if not fallback:
            raise
        warnings.warn(f"{error.cause}, so tallow runs on {CPU}; {error.remedy}", UserWarning, stacklevel=3)
        requested = {}
    missing = []
    for name in [*requested, CPU]:
        if device := _device(name):
            break
        missing.append(name)
    if missing:
        warnings.warn(f"tallow can't use {', '.join(missing)}; it runs on {name}", UserWarning, stacklevel=3)
    assert device is not None
    texts = {each: {str(k): str(v) for k, v in requested.get(each, {}).items()} for each in (name, CPU)}
    return Choice(device, texts)
