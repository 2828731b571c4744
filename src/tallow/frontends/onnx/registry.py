"""The table of ONNX's importers."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from tallow.frontends.common.importers import Importer, Runs

Function = TypeVar("Function", bound=Callable[..., Any])

EXPORT_AGAIN = "export the model again, and check it with onnx.checker"
MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"
NEWEST_OPSET, NEWEST_ML_OPSET = 29, 5
# Modules of `importers`, loaded in this order until an op is found.
FAMILIES = (
    "constants",
    "elementwise",
    "activations",
    "shapes",
    "slicing",
    "windows",
    "linear",
    "reductions",
    "normalization",
    "resize",
    "quantized",
    "recurrent",
    "attention",
    "microsoft_fused",
    "microsoft_attention",
    "microsoft_decoders",
    "microsoft_blocks",
    "microsoft_quantized",
    "indexing",
    "control",
    "selection",
    "sequences",
    "random",
    "sampling",
    "signal",
    "unpooling",
    "losses",
    "language",
    "packing",
    "experimental",
    "text",
    "ml_trees",
    "ml_linear",
    "ml_features",
    "ml_categories",
    "ml_maps",
    "ml_svms",
    "microsoft_text",
)


_importers: dict[tuple[str, str], Importer] = {}


def importer(
    *ops: str, domain: str = "", runs: Runs = "native", note: str = "", takes_containers: bool = False
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for op in ops:
            assert (domain, op) not in _importers, f"{op} has two importers"
            _importers[domain, op] = Importer(function, runs, note, takes_containers, EXPORT_AGAIN)
        return function

    return register


def find_importer(domain: str, op: str) -> Importer | None:
    for family in FAMILIES:
        if (domain, op) in _importers:
            break
        importlib.import_module(f"tallow.frontends.onnx.importers.{family}")
    return _importers.get((domain, op))


def all_importers() -> dict[tuple[str, str], Importer]:
    find_importer("", "")
    return dict(sorted(_importers.items()))
