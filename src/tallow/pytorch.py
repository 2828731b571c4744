"""`tallow.from_torch`."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import io
import warnings
from collections.abc import Mapping
from typing import Any

from tallow.ir.errors import InputError, ModelError
from tallow.loading import load
from tallow.runtime.model import Model


def from_torch(module: Any, example_inputs: Any, **options: Any) -> Model:
    """Exports a `torch.nn.Module` in evaluation mode and loads it. `options` are those of `load`.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. The first axis of
    each tensor stays dynamic. Arguments that are not tensors become part of the model.
    """
    if not any(kind.__module__.startswith("torch.nn.") for kind in type(module).__mro__):
        raise InputError(f"module is a {type(module).__name__}", remedy="give a torch.nn.Module")
    import torch

    wrapper = _flattened(module, example_inputs)
    modes = {part: part.training for part in module.modules()}
    try:
        with torch.no_grad():
            data = _export(wrapper.eval())
    except Exception as error:
        reason = next(iter(str(error).strip().splitlines()), "")
        raise ModelError(
            f"PyTorch can't export {type(module).__name__}: {type(error).__name__}: {reason}",
            remedy="check that the module runs on the example inputs; the error's cause has PyTorch's report",
        ) from error
    finally:
        for part, training in modes.items():
            part.training = training
    return load(data, **options)


def _argument_names(module: Any, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(module.forward).parameters.values())
    except ValueError:  # TorchScript's methods have no signature.
        parameters = []
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [names[index] if index < len(names) else f"input_{index}" for index in range(count)]


def _named_tensors(result: Any, name: str = "") -> dict[str, Any]:
    if hasattr(result, "_asdict"):
        result = result._asdict()
    if isinstance(result, Mapping):
        parts = {f"{name}_{key}" if name else str(key): part for key, part in result.items()}
    elif isinstance(result, list | tuple):
        parts = {f"{name or 'output'}_{index}": part for index, part in enumerate(result)}
    else:
        return {name or "output": result} if hasattr(result, "detach") else {}
    return {
        key: tensor for label, part in parts.items() for key, tensor in _named_tensors(part, label).items()
    }


def _flattened(module: Any, examples: Any) -> Any:
    """A module from positional tensors to a tuple of them, which is what both exporters handle best."""
    import numpy as np
    import torch

    by_keyword = isinstance(examples, Mapping)
    if not by_keyword:
        examples = examples if isinstance(examples, tuple | list) else (examples,)
        examples = dict(zip(_argument_names(module, len(examples)), examples, strict=True))
    for name, example in examples.items():
        if isinstance(example, list | tuple | Mapping) and _named_tensors(example):
            cause = f"the example for {name!r} holds tensors inside a {type(example).__name__}"
            raise InputError(cause, remedy="wrap the module in one that takes each tensor as an argument")
    tensors = {
        name: torch.tensor(np.array(example)) if isinstance(example, np.ndarray) else example.detach().clone()
        for name, example in examples.items()
        if isinstance(example, np.ndarray | torch.Tensor)
    }
    if not tensors:
        raise InputError("there is no tensor among the example inputs", remedy="give a tensor, or a tuple")

    class Flattened(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.module, self.examples = module, tensors

        def named(self, *inputs: Any) -> dict[str, Any]:
            arguments = {**examples, **dict(zip(tensors, inputs, strict=True))}
            return _named_tensors(
                self.module(**arguments) if by_keyword else self.module(*arguments.values())
            )

        def forward(self, *inputs: Any) -> tuple[Any, ...]:
            return tuple(self.named(*inputs).values())

    return Flattened()


def _export(wrapper: Any) -> bytes:
    import torch

    inputs = tuple(wrapper.examples.values())
    if all(x.shape[0] == 1 for x in inputs if x.ndim):
        # The exporters take a size of 1 for a constant, or for an axis that broadcasts.
        doubled = tuple(torch.cat([x, x]) if x.ndim else x for x in inputs)
        with contextlib.suppress(RuntimeError, ValueError, AssertionError):  # It may not be a batch at all.
            wrapper(*(x.clone() for x in doubled))
            inputs = doubled
    outputs = wrapper.named(*(x.clone() for x in inputs))
    names: dict[str, Any] = {
        "input_names": list(wrapper.examples),
        "output_names": [f"output_{name}" if name in wrapper.examples else name for name in outputs],
    }
    is_scripted = isinstance(wrapper.module, torch.jit.ScriptModule)
    with warnings.catch_warnings():
        # Only these are silenced: the tracer's warnings tell of a model that may be wrong for other inputs.
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", FutureWarning)
        if importlib.util.find_spec("onnxscript") and not is_scripted:
            shapes = tuple({0: torch.export.Dim.AUTO} if x.ndim else None for x in inputs)
            program: Any = torch.onnx.export(
                wrapper, inputs, dynamo=True, dynamic_shapes=(shapes,), verbose=False, **names
            )
            return bytes(program.model_proto.SerializeToString())
        batched = {name: x for name, x in zip(wrapper.examples, inputs, strict=True) if x.ndim}
        axes, file = {name: {0: "batch"} for name in batched}, io.BytesIO()
        traced = torch.jit.trace(wrapper, inputs) if is_scripted else wrapper
        torch.onnx.export(traced, inputs, file, dynamo=False, dynamic_axes=axes, **names)  # type: ignore[arg-type]
        return file.getvalue()
