"""Nested tuples, lists and dicts, as functions take and return them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def mapped(tree: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of `tree` in which `change` has been applied to every instance of `kind`."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, dict):
        return {key: mapped(value, kind, change) for key, value in tree.items()}
    if not isinstance(tree, tuple | list):
        return tree
    items = [mapped(item, kind, change) for item in tree]
    return (
        type(tree)(*items) if hasattr(tree, "_fields") else tuple(items) if isinstance(tree, tuple) else items
    )


def leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, dict | tuple | list):
        return [tree]
    return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(item)]
