"""`tallow.from_torch`."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import io
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from tallow.errors import InputError, ModelError
from tallow.model.loading import load
from tallow.model.model import Model

Tensors = dict[str, Any]


def from_torch(module: Any, example_inputs: Any, **options: Any) -> Model:
    """Exports a `torch.nn.Module` in evaluation mode and loads it. `options` are those of `load`.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. The batch size stays
    dynamic, and arguments that are not tensors become part of the model.
    """
    if not any(kind.__module__.startswith("torch.nn.") for kind in type(module).__mro__):
        raise InputError(f"module is a {type(module).__name__}", remedy="give a torch.nn.Module")
    wrapper = _flattened(module, example_inputs)
    examples: Tensors = wrapper.examples
    sizes = {name: len(x) for name, x in examples.items() if x.ndim}
    batch = next(iter(sizes.values()), 0)
    batched = [name for name, size in sizes.items() if size == batch > 0]

    def at(size: int) -> Tensors:
        return examples | {name: examples[name][np.arange(size) % batch] for name in batched}

    with _evaluating(wrapper):
        if batched:
            # The exporters take a size of 1 for a constant. Nor do they always notice when the module
            # makes it one, as `len(x)` does, so the result is tried at another size.
            traced, probe = at(max(batch, 2)), at(max(batch, 2) + 1)
            if expected := _results(wrapper, probe):
                model = load(_export(wrapper, traced, batched), **options)
                if _agrees(model, probe, expected, _results(wrapper, probe)):
                    return model
        model = load(_export(wrapper, examples, ()), **options)
    if batched:
        cause = f"{type(module).__name__} exports only for the batch size of its examples, {batch}"
        warnings.warn(f"{cause}; use x.shape[0] where it has len(x) or a number", stacklevel=2)
    return model


@contextlib.contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    import torch

    modes = {part: part.training for part in module.modules()}
    has_fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        module.eval()
        torch.backends.mha.set_fastpath_enabled(False)  # Its fused ops can't be exported.
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(has_fast_path)
        for part, training in modes.items():
            part.training = training


def _argument_names(module: Any, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(module.forward).parameters.values())
    except ValueError:  # TorchScript's methods have no signature.
        parameters = []
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [names[index] if index < len(names) else f"input_{index}" for index in range(count)]


def _named_tensors(result: Any, name: str = "") -> Tensors:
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
        name: torch.tensor(np.array(example)) if isinstance(example, np.ndarray) else example.detach()
        for name, example in examples.items()
        if isinstance(example, np.ndarray | torch.Tensor)
    }
    if not tensors:
        raise InputError("there is no tensor among the example inputs", remedy="give a tensor, or a tuple")

    class Flattened(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.module, self.examples = module, tensors

        def named(self, *inputs: Any) -> Tensors:
            arguments = {**examples, **dict(zip(tensors, inputs, strict=True))}
            result = self.module(**arguments) if by_keyword else self.module(*arguments.values())
            return {
                f"output_{name}" if name in tensors else name: y for name, y in _named_tensors(result).items()
            }

        def forward(self, *inputs: Any) -> tuple[Any, ...]:
            return tuple(self.named(*inputs).values())

    return Flattened()


def _copies(tensors: Tensors) -> tuple[Any, ...]:
    """A module may change its arguments."""
    return tuple(x.clone() for x in tensors.values())


def _results(wrapper: Any, inputs: Tensors) -> dict[str, np.ndarray]:
    """Empty if the module does not take these inputs."""
    try:
        outputs = wrapper.named(*_copies(inputs))
    except Exception:
        return {}
    return {name: y.cpu().double().numpy() for name, y in outputs.items()}


def _agrees(
    model: Model, inputs: Tensors, expected: dict[str, np.ndarray], again: dict[str, np.ndarray]
) -> bool:
    """It looks for a wrong size and not for rounding. Outputs that are random need only their shapes."""
    try:
        actual = model.run({info.name: inputs[info.name].cpu() for info in model.inputs})
    except InputError:
        return False
    for (name, wanted), found in zip(expected.items(), actual.values(), strict=False):
        if found.shape != wanted.shape:
            return False
        allowed = 0.02 * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        far = ~np.isclose(found.astype(np.float64), wanted, 0, allowed, equal_nan=True)
        if far.sum() > far.size / 20 and np.array_equal(wanted, again.get(name, wanted), equal_nan=True):
            return False
    return True


def _export(wrapper: Any, examples: Tensors, batched: Collection[str]) -> bytes:
    try:
        with warnings.catch_warnings():
            # The tracer's warnings stay: they tell of a model that may be wrong for other inputs.
            warnings.simplefilter("ignore", DeprecationWarning)
            warnings.simplefilter("ignore", FutureWarning)
            return _run_exporter(wrapper, examples, batched)
    except Exception as error:
        reason = next(iter(str(error).strip().splitlines()), "")
        raise ModelError(
            f"PyTorch can't export {type(wrapper.module).__name__}: {type(error).__name__}: {reason}",
            remedy="check that the module runs on the example inputs; the error's cause has PyTorch's report",
        ) from error


def _run_exporter(wrapper: Any, examples: Tensors, batched: Collection[str]) -> bytes:
    import torch

    inputs, is_scripted = _copies(examples), isinstance(wrapper.module, torch.jit.ScriptModule)
    options: dict[str, Any] = {
        "input_names": list(examples),
        "output_names": list(wrapper.named(*_copies(examples))),
        "verbose": False,
    }
    if importlib.util.find_spec("onnxscript") and not is_scripted:
        shapes = tuple({0: torch.export.Dim.AUTO} if name in batched else None for name in examples)
        program: Any = torch.onnx.export(wrapper, inputs, dynamo=True, dynamic_shapes=(shapes,), **options)
        return bytes(program.model_proto.SerializeToString())
    file: Any = io.BytesIO()
    axes = {name: {0: "batch"} for name in batched}
    traced = torch.jit.trace(wrapper, inputs) if is_scripted else wrapper
    torch.onnx.export(traced, inputs, file, dynamo=False, dynamic_axes=axes, **options)
    return bytes(file.getvalue())
