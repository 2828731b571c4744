"""What `tallow.compile` knows of the libraries that it does not look into. All else of theirs may change."""

from __future__ import annotations

import collections
import datetime
import re
import sys
import threading
import types
from typing import Any


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Their functions and classes give results that follow from their arguments.
_PURE = _words(
    "abc argparse array bisect builtins cmath collections contextlib copy dataclasses enum fractions "
    "functools heapq itertools json logging math ml_dtypes numbers numpy operator pathlib re statistics "
    "string tallow textwrap types typing warnings"
)
# But for these.
_IMPURE_MODULES = ("numpy.random", "numpy.ctypeslib")
_IMPURE_NAMES = _words("__import__ eval exec fromfile genfromtxt globals load loadtxt memmap open")
# These read attributes that their caller does not name.
REFLECTIVE = _words(
    "__dict__ __getattribute__ __getstate__ asdict astuple attrgetter dir getattr hasattr methodcaller vars "
    "named_modules named_parameters parameters state_dict"
)

# Built-in classes whose instances hold nothing that a result could follow as it changes.
_IMMUTABLE = frozenset(
    [
        *(object, bool, int, float, complex, str, bytes, range, re.Pattern, datetime.timedelta),
        *(types.NoneType, types.EllipsisType, types.NotImplementedType, types.GenericAlias, types.UnionType),
        *(types.MemberDescriptorType, types.GetSetDescriptorType, types.ClassMethodDescriptorType),
        *(types.MethodDescriptorType, types.WrapperDescriptorType, types.SimpleNamespace),
        type(collections.namedtuple("_", "field").field),  # type: ignore[attr-defined, misc]
        *(type(threading.Lock()), type(threading.RLock())),
    ]
)
_HEAP_TYPE = 1 << 9
_NATIVE_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)


def package_of(module: Any) -> str:
    """`_operator` is a part of `operator`."""
    package = str(module).partition(".")[0]
    return package.lstrip("_") if package in sys.stdlib_module_names else package


def is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in sys.stdlib_module_names or package_of(module) in _PURE


def owns(kind: type) -> bool:
    """A class from `make_dataclass` or `type()` may name a library as its module, and is none of its own."""
    home = sys.modules.get(kind.__module__)
    return is_library(kind.__module__) and kind.__qualname__.partition(".")[0] in getattr(
        home, "__dict__", ()
    )


def is_pure(module: Any, name: str = "") -> bool:
    package = package_of(module)
    return package == "tallow" or (
        package in _PURE and not str(module).startswith(_IMPURE_MODULES) and name not in _IMPURE_NAMES
    )


def is_native(kind: type) -> bool:
    """Whether the class is not written in Python, so that its instances may have state that nothing shows."""
    return not kind.__flags__ & _HEAP_TYPE or any(
        type(member) in _NATIVE_METHODS and member.__objclass__ is kind for member in vars(kind).values()
    )


def is_immutable(native: type) -> bool:
    """NumPy's are its scalars, dtypes and functions."""
    package = package_of(native.__module__)
    is_iterator = hasattr(native, "__next__")
    return native in _IMMUTABLE or (
        package in ("abc", "ml_dtypes", "numpy", "typing") and is_pure(native.__module__) and not is_iterator
    )
