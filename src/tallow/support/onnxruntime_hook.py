"""Makes `import onnxruntime` give `tallow.onnxruntime`.

Every process under `tallow exec` imports this at start-up, so it loads nothing until that import comes.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

NAME = "onnxruntime"
VERSION = "1.32.0"  # The release whose interface is followed. Clients compare it with what they need.
_HOME = f"tallow.{NAME}"
_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), NAME)


def real_folders() -> list[str]:
    """Where onnxruntime itself is installed, if it is."""
    for finder in sys.meta_path:
        spec = finder is not _IMPORTER and hasattr(finder, "find_spec") and finder.find_spec(NAME, None)
        if spec and spec.origin and spec.submodule_search_locations:  # An empty folder has no origin.
            return list(spec.submodule_search_locations)
    return []


def borrowed(package: str, name: str, offered: tuple[str, ...]) -> ModuleType:
    """For a package's `__getattr__`. `from onnxruntime import tools` would look under tallow's name."""
    module = f"{package.removeprefix('tallow.')}.{name}"
    if name in offered and is_installed() and _IMPORTER.find_spec(module):
        return importlib.import_module(module)
    raise AttributeError(f"module {package!r} has no attribute {name!r}")


class _Importer:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        first, *parts = name.split(".")
        if first != NAME:
            return None
        if not parts or PathFinder.find_spec(name, [os.path.join(_FOLDER, *parts[:-1])]):
            spec = ModuleSpec(name, self, origin=f"tallow.{name}", is_package=True)  # type: ignore[arg-type]
            # Libraries that link to onnxruntime's C library, such as onnxruntime_genai, look for it here.
            folders = [*real_folders(), _FOLDER]
            spec.submodule_search_locations = [os.path.join(folder, *parts) for folder in folders]
            return spec
        # The rest is Python on top of the interface: onnxruntime's own, which then runs on tallow.
        folders = real_folders() or [os.path.join(_FOLDER, "supplied")]
        return PathFinder.find_spec(name, [os.path.join(folder, *parts[:-1]) for folder in folders])

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = own = importlib.import_module(f"tallow.{module.__name__}")
        if module.__name__ == NAME and own.__spec__:  # From now on `find_spec` gives this one.
            own.__spec__.submodule_search_locations = list(module.__path__)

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
                return pathlib.Path(_FOLDER).parent / path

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
