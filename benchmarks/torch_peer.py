"""PyTorch as a peer: a library's module, or the graph as its calls, in the fastest of three forms."""

from __future__ import annotations

import timeit
from collections.abc import Callable
from typing import Any

import exported
import numpy as np

from tallow.bench.peers import BenchmarkTask, Run, Runtime


def _operations() -> dict[str, Callable[..., Any]]:
    import torch
    from torch.nn import functional

    def pool(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x, kernel_shape, strides, pads: function(x, kernel_shape, strides, pads[:2])

    def conv(x: Any, *weights: Any, strides: list[int], pads: list[int], group: int, **_: Any) -> Any:
        return functional.conv2d(x, *weights, stride=strides, padding=pads[:2], groups=group)

    return {
        "Add": torch.add,
        "AveragePool": pool(functional.avg_pool2d),
        "BatchNormalization": lambda x, scale, shift, *moments: functional.batch_norm(
            x, *moments, scale, shift
        ),
        "Clip": lambda x, low, high: functional.hardtanh(x, low.item(), high.item()),
        "Concat": lambda *parts, axis: torch.cat(parts, axis),
        "Conv": conv,
        "Flatten": lambda x: x.flatten(1),
        "Gelu": functional.gelu,
        "Gemm": lambda *operands, **_: functional.linear(*operands),
        "GlobalAveragePool": lambda x: functional.adaptive_avg_pool2d(x, 1),
        "LayerNormalization": lambda x, *weights, axis: functional.layer_norm(x, weights[0].shape, *weights),
        "LeakyRelu": lambda x, alpha: functional.leaky_relu(x, alpha),
        "Linear": lambda x, weights, bias: functional.linear(x, weights.T.contiguous(), bias),
        "MaxPool": pool(functional.max_pool2d),
        "Mul": torch.mul,
        "Relu": functional.relu,
        "Resize": lambda x, scales, **_: functional.interpolate(x, scale_factor=scales[2:].tolist()),
        "Sigmoid": torch.sigmoid,
        "Silu": functional.silu,
        "Transpose": lambda x, perm: x.permute(perm),
    }


def _calls(graph: Any) -> list[tuple[str, list[str], dict[str, Any], str]]:
    """(operation, inputs, attributes, output), with what an exporter takes apart put together again."""
    from onnx.helper import get_attribute_value

    makers = {node.output[0]: node for node in graph.node}

    def made_by(name: str, *kinds: str) -> Any:
        """The node that `name` comes from, through nodes of these kinds, each the first input of the last."""
        node = None
        for kind in kinds:
            node = makers.get(node.input[0] if node else name)
            if node is None or node.op_type != kind:
                return None
        return node

    calls, needed = [], {graph.output[0].name}
    for node in reversed(graph.node):
        kind, inputs = node.op_type, list(filter(None, node.input))
        if node.output[0] not in needed:
            continue
        if kind == "Add" and (product := made_by(inputs[0], "MatMul")):
            kind, inputs = "Linear", [*product.input, inputs[1]]
        elif kind == "Mul" and (gate := made_by(inputs[1], "Sigmoid")) and gate.input[0] == inputs[0]:
            kind, inputs = "Silu", inputs[:1]
        elif kind == "Mul" and (gated := made_by(inputs[0], "Mul")) and made_by(gated.input[1], "Add", "Erf"):
            kind, inputs = "Gelu", gated.input[:1]
        needed.update(inputs)
        attributes = {each.name: get_attribute_value(each) for each in node.attribute}
        calls.append((kind, inputs, attributes, node.output[0]))
    return calls[::-1]


def network(task: BenchmarkTask, tensor: Callable[[np.ndarray], Any]) -> Callable[..., Any]:
    """The model as a function of its inputs. `tensor` makes each weight."""
    import onnx

    graph, operations = onnx.load(task.model).graph, _operations()
    calls = _calls(graph)
    if {kind for kind, *_ in calls} - set(operations):
        raise NotImplementedError("the benchmark has no PyTorch version of this model")

    weights = {each.name: tensor(onnx.numpy_helper.to_array(each).copy()) for each in graph.initializer}
    for kind, names, *_ in calls:
        if kind in ("Clip", "Resize"):  # Their numbers are read in Python, which must not wait for a GPU.
            weights.update((name, weights[name].cpu()) for name in names[1:])

    def forward(*inputs: Any) -> Any:
        values = {**weights, **dict(zip(task.feeds, inputs, strict=True))}
        for kind, names, attributes, output in calls:
            values[output] = operations[kind](*[values[name] for name in names], **attributes)
        return values[task.outputs[0]].contiguous()

    return forward


def _torch(task: BenchmarkTask) -> Run:
    import torch

    torch.set_num_threads(task.threads)
    torch.set_grad_enabled(False)

    def channels_last(array: np.ndarray) -> Any:
        shared = torch.from_numpy(array)
        return shared.contiguous(memory_format=torch.channels_last) if array.ndim == 4 else shared

    def caller(function: Callable[..., Any], tensor: Callable[[np.ndarray], Any]) -> Run:
        return lambda: [function(*[tensor(array) for array in task.feeds.values()]).contiguous().numpy()]

    if (name := task.model.stem.rpartition("-")[0]) in exported.NETWORKS:
        plain, reordered = exported.module(name), exported.module(name).to(memory_format=torch.channels_last)
    else:
        plain, reordered = network(task, torch.from_numpy), network(task, channels_last)

    class Network(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = reordered

        def forward(self, *inputs: Any) -> Any:
            return self.network(*inputs)

    traced = torch.jit.trace(
        Network().eval(), list(map(channels_last, task.feeds.values())), check_trace=False
    )
    frozen = torch.jit.optimize_for_inference(traced)
    forms = [caller(plain, torch.from_numpy), caller(reordered, channels_last), caller(frozen, channels_last)]
    return min(forms, key=lambda run: min(timeit.repeat(run, number=1, repeat=6)))


TORCH = Runtime("torch", "torch", _torch)
