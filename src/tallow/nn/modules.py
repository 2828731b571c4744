"""The base of all layers, and containers of them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from tallow.driver import registry
from tallow.driver.device import Device
from tallow.errors import InputError, ModelError
from tallow.formats import safetensors_files
from tallow.lazy import evaluation, trees
from tallow.lazy.cells import current_tracing
from tallow.lazy.creation import tensor
from tallow.lazy.sites import Scope, running_scope, warn
from tallow.lazy.tensors import Tensor
from tallow.nn.weights import Parameter, Weights, is_needed


def _members(name: str, value: Any) -> Iterator[tuple[str, Module | Tensor]]:
    if isinstance(value, Module | Tensor):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _members(f"{name}.{key}", item)


class Module:
    """Subclass it and write `forward`. Its parts are the tensors and modules in its attributes."""

    __slots__ = ("__dict__", "__weakref__", "_has_run", "_scope")
    _scope: Scope
    _has_run: bool

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        if (arguments or keywords) and cls.__init__ is object.__init__:
            warn(f"{cls.__name__} has no __init__, so its arguments have no effect")
        module = super().__new__(cls)
        object.__setattr__(module, "_scope", Scope(cls.__name__))
        object.__setattr__(module, "_has_run", False)
        return module

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        if isinstance(old, Tensor) and old._frozen and hasattr(value, "__array__"):
            value = Parameter(value, None if isinstance(value, Tensor) else old.device)
        super().__setattr__(name, value)
        self._adopt(_members(name, value))
        self._scope.changed()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._scope.changed()

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._adopt(self._parts())

    def _adopt(self, parts: Iterable[tuple[str, Any]]) -> None:
        for name, part in parts:
            if isinstance(part, Module):
                self._scope.adopt(part._scope, name)
            else:
                part._holder = self._scope

    def _parts(self) -> Iterator[tuple[str, Module | Tensor]]:
        for name, value in vars(self).items():
            yield from _members(name, value)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        raise InputError(f"{type(self).__name__} has no forward method", remedy="define one")

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not self._has_run:  # Lists may have been filled since they were assigned.
            object.__setattr__(self, "_has_run", True)
            self._adopt(self._parts())
        if running_scope.get() is None:
            arguments = self._entering(arguments)
        token = running_scope.set(self._scope)
        try:
            return self.forward(*arguments, **keywords)
        finally:
            running_scope.reset(token)

    def _entering(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """For a call from outside any module. A long chain of such calls is best cut between two."""
        if tracing := current_tracing.get():
            tracing.scopes.add(self._scope)
        for argument in arguments:
            if type(argument) is Tensor and argument._depth >= evaluation.MAX_DEPTH:
                evaluation.bound_backlog(argument)
        if any(isinstance(argument, np.ndarray) for argument in arguments):
            device = self.device
            return tuple(
                tensor(each, device=device) if isinstance(each, np.ndarray) else each for each in arguments
            )
        return arguments

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """This module, under the name "", and all that are inside it."""
        return self._walk("", ())

    def _walk(self, path: str, outer: tuple[int, ...]) -> Iterator[tuple[str, Module]]:
        yield path, self
        for name, part in self._parts():
            if isinstance(part, Module) and id(part) not in (*outer, id(self)):
                yield from part._walk(f"{path}.{name}" if path else name, (*outer, id(self)))

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Every tensor, but for those in attributes whose names start with an underscore."""
        for path, module in self.named_modules():
            for name, part in module._parts():
                if isinstance(part, Tensor) and not name.startswith("_"):
                    yield f"{path}.{name}" if path else name, part

    def parameters(self) -> list[Tensor]:
        return list({id(parameter): parameter for _, parameter in self.named_parameters()}.values())

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self.named_parameters())

    def load_state_dict(self, source: Weights | Mapping[str, Any], strict: bool = True) -> Self:
        """Replaces all parameters, or none. Unless it is `strict`, missing and further keys are let pass."""
        weights = source if isinstance(source, Weights) else Weights(source)
        own = self.state_dict()
        new = {
            key: weights.get(key, old.shape).to(old.device)
            for key, old in own.items()
            if strict or key in weights
        }
        if strict and (further := [key for key in weights if key not in own and is_needed(key)]):
            cause = (
                f"{type(self).__name__} has no place for {len(further)} of the weights, such as {further[:3]}"
            )
            raise ModelError(cause, remedy="check the network against the checkpoint, or pass strict=False")
        replacements = {id(own[key]): value for key, value in new.items()}
        self._replace_tensors(lambda old: replacements.get(id(old), old))
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the state dict as a safetensors file."""
        safetensors_files.write(path, self.state_dict())

    @property
    def device(self) -> Device:
        """That of its first parameter, or the default device if it has none."""
        return next((parameter.device for _, parameter in self.named_parameters()), registry.default_device())

    def to(self, device: str | Device) -> Self:
        """Moves its tensors, in place as PyTorch does."""
        target = registry.device(device)
        self._replace_tensors(lambda old: old.to(target))
        return self

    def _replace_tensors(self, change: Callable[[Tensor], Tensor]) -> None:
        changed: dict[Tensor, Tensor] = {}  # Tied weights stay tied.

        def once(old: Tensor) -> Tensor:
            return changed[old] if old in changed else changed.setdefault(old, change(old))

        for module in {id(module): module for _, module in self.named_modules()}.values():
            for name, value in list(vars(module).items()):
                if any(isinstance(part, Tensor) for _, part in _members(name, value)):
                    setattr(module, name, trees.mapped(value, Tensor, once))

    def eval(self) -> Self:
        """Does nothing: tallow only infers. It is here so that PyTorch code runs unchanged."""
        return self

    def __repr__(self) -> str:
        parts = list(self._parts())
        shapes = ", ".join(
            f"{name}={list(part._type[1])}" for name, part in parts if isinstance(part, Tensor)
        )
        inner = "".join(f"\n{name}: {part!r}" for name, part in parts if isinstance(part, Module))
        return f"{type(self).__name__}({shapes}" + (inner.replace("\n", "\n  ") + "\n)" if inner else ")")


class ModuleList(Module):
    """Modules under the keys 0, 1, 2 and so on."""

    def __init__(self, modules: Iterable[Any] = ()) -> None:
        self._names: tuple[str, ...] = ()
        self.extend(modules)

    def append(self, module: Any) -> Self:
        return self._add(str(len(self._names)), module)

    def _add(self, name: str, module: Any) -> Self:
        if not callable(module):
            cause = f"{type(self).__name__} got a {type(module).__name__}"
            raise InputError(cause, remedy="give modules or functions; Sequential takes a list as *list")
        setattr(self, name, module)
        vars(self)["_names"] += (name,)  # An assignment would search them all for parts.
        return self

    def extend(self, modules: Iterable[Any]) -> Self:
        for module in modules:
            self.append(module)
        return self

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Any]:
        return map(vars(self).__getitem__, self._names)

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return getattr(self, self._names[index])
        return (Sequential() if isinstance(self, Sequential) else ModuleList()).extend(list(self)[index])

    def __setitem__(self, index: int, module: Any) -> None:
        setattr(self, self._names[index], module)


class Sequential(ModuleList):
    """Calls its modules in turn. They may be given as one dict, to name them."""

    def __init__(self, *modules: Any) -> None:
        super().__init__()
        named = (
            modules[0] if len(modules) == 1 and isinstance(modules[0], Mapping) else dict(enumerate(modules))
        )
        for name, module in named.items():
            self._add(str(name), module)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x
