"""`tallow.from_torch`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tallow.driver import registry, trace
from tallow.driver.device import Device
from tallow.errors import InputError, ModelError
from tallow.model.loading import load
from tallow.model.model import Model
from tallow.runtime.function import Function
from tallow.runtime.planned import plan_options
from tallow.support import system

if TYPE_CHECKING:
    from tallow.frontends.pytorch.aten import AtenModel

Tensors = dict[str, Any]


def from_torch(module: Any, example_inputs: Any, dynamic_shapes: Any = None, **options: Any) -> Model:
    """Exports a `torch.nn.Module` in evaluation mode and loads it. `options` are those of `load`.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. Arguments that are not
    tensors become part of the model. `dynamic_shapes` is as for `torch.export.export`; without it, every size
    that the module allows stays open.
    """
    if not any(kind.__module__.startswith("torch.nn.") for kind in type(module).__mro__):
        raise InputError(f"module is a {type(module).__name__}", remedy="give a torch.nn.Module")
    import torch

    from tallow.model import torch_export

    registry.device(options.get("device"))  # A wrong option should not cost an export.
    plan_options(**{key: value for key, value in options.items() if key != "device"})
    wrapper = _flattened(module, example_inputs)
    with _evaluating(wrapper) as restore_buffers:
        try:
            outputs = list(wrapper.named(*torch_export.copies(wrapper.examples)))
        except Exception as error:
            raise torch_export.failure(module, error) from error
        if isinstance(module, torch.jit.ScriptModule):
            return _from_script(wrapper, outputs, dynamic_shapes, options)
        if dynamic_shapes is None:
            program, least = _most_open(wrapper)
        else:
            program, least = (
                torch_export.export(wrapper, wrapper.examples, wrapper.shapes(dynamic_shapes)),
                {},
            )
        restore_buffers()
        model, written = torch_export.read(program, list(wrapper.examples), outputs, least)
    if written:
        cause = f"{type(module).__name__} changes {written[0]!r} when it runs, and a model keeps no state"
        warnings.warn(f"{cause}: every call starts from its present value", stacklevel=2)
    return load_graph(model, **options)


def load_graph(
    model: AtenModel, device: str | Device | None = None, threads: int | None = None, **options: Any
) -> Model:
    from tallow.frontends.pytorch.program import AtenProgram

    began = time.perf_counter()
    with trace.span("load"), system.fork_safe_lock():
        program, chosen = AtenProgram(model), registry.device(device)
        function = Function.of(program, chosen, plan_options(threads, **options))
    recipe = functools.partial(load_graph, model, chosen, threads, **options)
    return Model(program, function, recipe, time.perf_counter() - began)


def _batch_of(examples: Tensors) -> tuple[int, list[str]]:
    """The size of the first tensor's first axis, and the tensors whose first axis matches it."""
    sizes = {name: len(x) for name, x in examples.items() if x.ndim}
    batch = next(iter(sizes.values()), 0)
    return batch, [name for name, size in sizes.items() if size == batch > 0]


def _with_batch(examples: Tensors, size: int) -> Tensors:
    batch, batched = _batch_of(examples)
    return examples | {name: examples[name][np.arange(size) % batch] for name in batched}


def _warn_of_fixed_batch(wrapper: Any) -> None:
    name, batch = type(wrapper.module).__name__, _batch_of(wrapper.examples)[0]
    cause = f"{name} exports only for the batch size of its examples, {batch}"
    warnings.warn(f"{cause}; use x.shape[0] where it has len(x) or a number", stacklevel=4)


def _most_open(wrapper: Any) -> tuple[Any, dict[str, int]]:
    """An export with as few fixed sizes as the module allows, and the symbols that must not be 1."""
    import torch

    from tallow.model.torch_export import export, input_sizes, simple_sizes_only

    examples, auto = wrapper.examples, torch.export.Dim.AUTO
    batch, batched = _batch_of(examples)
    every = [dict.fromkeys(range(x.ndim), auto) for x in examples.values()]
    # PyTorch takes a size of 1 for a constant.
    is_doubled = batch == 1 and _results(wrapper, doubled := _with_batch(examples, 2))
    for shapes in (every, [{0: auto} if name in batched else None for name in examples]):
        for inputs in [doubled, examples] if is_doubled else [examples]:
            try:
                with simple_sizes_only():
                    program = export(wrapper, inputs, shapes)
            except ModelError:
                break
            sizes = dict(zip(examples, input_sizes(program), strict=True))
            least = {n: 2 for n in _symbols(sizes) if not _holds_at_one(wrapper, program, inputs, sizes, n)}
            firsts = [sizes[name][0] for name in batched]
            if inputs is examples or all(isinstance(size, str) and size not in least for size in firsts):
                if firsts and isinstance(firsts[0], int):
                    _warn_of_fixed_batch(wrapper)
                return program, least
    program = export(wrapper, examples, None)
    if batched:
        _warn_of_fixed_batch(wrapper)
    return program, {}


def _symbols(sizes: Mapping[str, Sequence[int | str]]) -> set[str]:
    return {
        size for shape in sizes.values() for size in shape if isinstance(size, str) and size.isidentifier()
    }


def _holds_at_one(wrapper: Any, program: Any, inputs: Tensors, sizes: Mapping[str, Any], symbol: str) -> bool:
    """An export takes every open size to be over 1, and does not record that a module asked if it is."""
    from tallow.model.torch_export import run_graph

    small = {
        name: x[tuple(slice(1 if n == symbol else None) for n in sizes[name])] for name, x in inputs.items()
    }
    if not (expected := _results(wrapper, small)):
        return True  # Our own checks of sizes will say why not.
    try:
        actual = [y.cpu().double().numpy() for y in run_graph(program, small)]
    except Exception:
        return False
    return _agree(actual, expected, lambda: _results(wrapper, small), 1e-4, 0)


@contextlib.contextmanager
def _evaluating(module: Any) -> Iterator[Callable[[], None]]:
    """It gives a function that undoes any change to the module's buffers, and calls it at the end."""
    import torch

    modes = {part: part.training for part in module.modules()}
    buffers = [(part, name, x, x.clone()) for part in modes for name, x in part.named_buffers(recurse=False)]
    has_fast_path = torch.backends.mha.get_fastpath_enabled()

    def restore_buffers() -> None:
        for part, name, buffer, saved in buffers:
            if getattr(part, name) is not buffer:
                setattr(part, name, buffer)
            if not torch.equal(buffer, saved):
                buffer.copy_(saved)

    with torch.no_grad():
        try:
            module.eval()
            torch.backends.mha.set_fastpath_enabled(False)  # Its nested tensors can't be exported.
            yield restore_buffers
        finally:
            restore_buffers()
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
    """A module from positional tensors to a tuple of them, which is what exporters handle best."""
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

        def shapes(self, given: Any) -> list[Any]:
            """`dynamic_shapes` for each of the tensors."""
            if isinstance(given, torch.export.ShapesCollection):
                return [given[examples[name]] for name in tensors]
            if isinstance(given, tuple | list) and len(given) == len(examples):
                given = dict(zip(examples, given, strict=True))
            if not isinstance(given, Mapping) or not given.keys() <= examples.keys():
                remedy = f"give a tuple with an entry for each of {list(examples)}, or a dict by those names"
                raise InputError(f"dynamic_shapes is {given!r:.200}", remedy=remedy)
            return [given.get(name) for name in tensors]

    return Flattened()


def _results(wrapper: Any, inputs: Tensors) -> dict[str, np.ndarray]:
    """Empty if the module does not take these inputs."""
    try:
        outputs = wrapper.named(*(x.clone() for x in inputs.values()))
    except Exception:
        return {}
    return {name: y.cpu().double().numpy() for name, y in outputs.items()}


def _agree(
    actual: Sequence[np.ndarray],
    expected: Tensors,
    again: Callable[[], Tensors],
    tolerance: float,
    outliers: float,
) -> bool:
    """Outputs that differ `again` are random, and need only their shapes."""
    for (name, wanted), found in zip(expected.items(), actual, strict=False):
        if found.shape != wanted.shape:
            return False
        allowed = tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        far = ~np.isclose(found.astype(np.float64), wanted, 0, allowed, equal_nan=True)
        if far.sum() > far.size * outliers and np.array_equal(
            wanted, ({name: wanted} | again())[name], equal_nan=True
        ):
            return False
    return True


def _from_script(wrapper: Any, outputs: list[str], dynamic_shapes: Any, options: dict[str, Any]) -> Model:
    """`torch.export` refuses TorchScript, so that goes through ONNX, where only the batch stays open."""
    import torch

    from tallow.model.torch_export import copies, failure

    def loaded(examples: Tensors, batched: Sequence[str]) -> Model:
        file: Any = io.BytesIO()
        names: dict[str, Any] = {"input_names": list(examples), "output_names": outputs}
        axes = {name: {0: "batch"} for name in batched}
        try:
            with warnings.catch_warnings():
                # The tracer's warnings stay: they tell of a model that may be wrong for other inputs.
                warnings.simplefilter("ignore", DeprecationWarning)
                warnings.simplefilter("ignore", FutureWarning)
                traced = torch.jit.trace(wrapper, copies(examples))
                torch.onnx.export(traced, copies(examples), file, dynamo=False, dynamic_axes=axes, **names)
        except Exception as error:
            raise failure(wrapper.module, error) from error
        return load(file.getvalue(), **options)

    if dynamic_shapes is not None:
        raise InputError("dynamic_shapes does not apply to TorchScript", remedy="give the original module")
    batch, batched = _batch_of(wrapper.examples)
    # The tracer does not notice when the module fixes the batch, so the result is tried at another size.
    if batched and (expected := _results(wrapper, probe := _with_batch(wrapper.examples, max(batch, 2) + 1))):
        model = loaded(_with_batch(wrapper.examples, max(batch, 2)), batched)
        with contextlib.suppress(InputError):
            actual = model.run({info.name: probe[info.name].cpu() for info in model.inputs})
            if _agree(list(actual.values()), expected, lambda: _results(wrapper, probe), 0.02, 0.05):
                return model
    if batched:
        _warn_of_fixed_batch(wrapper)
    return loaded(wrapper.examples, ())
