"""Makes `import onnxruntime` give `tallow.onnxruntime`.

Every process under `tallow exec` imports this at start-up, so it loads nothing until that import comes.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

NAME = "onnxruntime"
VERSION = "1.32.0"  # The release whose interface is followed. Clients compare it with what they need.
_HOME = f"tallow.{NAME}"


class _Importer:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == NAME or (name.startswith(f"{NAME}.") and importlib.util.find_spec(f"tallow.{name}")):
            return ModuleSpec(name, self, origin=f"tallow.{name}", is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"tallow.{module.__name__}")

    def find_distributions(self, context: Any = None) -> list[Any]:
        """Answers `importlib.metadata.version`, which libraries ask before they import."""
        if str(getattr(context, "name", "")).lower() != NAME:
            return []
        import pathlib
        from importlib import metadata

        class Distribution(metadata.Distribution):
            def read_text(self, filename: str) -> str | None:
                fields = f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {VERSION}\nSummary: {_HOME}\n"
                return fields if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                return pathlib.Path(__file__).parent / path

        return [Distribution()]


_IMPORTER = _Importer()


def is_installed() -> bool:
    return _IMPORTER in sys.meta_path


def install() -> None:
    """From now on `import onnxruntime` gives tallow in this process, with or without the real one."""
    if is_installed():
        return
    if imported := [name for name in list(sys.modules) if name.partition(".")[0] == NAME]:
        if getattr(sys.modules.get(NAME), "__name__", _HOME) != _HOME:
            warnings.warn(
                "onnxruntime has already been imported, and the modules that did so go on using it; "
                "call tallow.onnxruntime.install() before importing them",
                RuntimeWarning,
                stacklevel=2,
            )
        for name in imported:
            del sys.modules[name]
    sys.meta_path.insert(0, _IMPORTER)
