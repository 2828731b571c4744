"""How to run a model on tallow and on other runtimes, each at its fastest, from NumPy to NumPy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tallow.model.loading import load

Run = Callable[[], Sequence[Any]]  # Gives the outputs in the model's order.


class BenchmarkTask(NamedTuple):
    model: Path
    feeds: dict[str, np.ndarray]
    outputs: list[str]
    threads: int
    precision: str = "f32"
    device: str = "cpu"  # tallow's. Peers run on the CPU.


class Runtime(NamedTuple):
    name: str
    module: str  # What must be installed. Its `__version__` is recorded.
    prepare: Callable[[BenchmarkTask], Run]  # A module's function, so that another process can find it.
    precisions: tuple[str, ...] = ("f32",)
    environment: Mapping[str, str] | None = None  # Set before `module` is imported.


def _tallow(task: BenchmarkTask) -> Run:
    run, feeds = load(task.model, task.device, task.threads, precision=task.precision).run, task.feeds
    return lambda: [*run(feeds).values()]


def _onnxruntime(task: BenchmarkTask) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = task.threads, 4
    run = onnxruntime.InferenceSession(str(task.model), options, ["CPUExecutionProvider"]).run
    outputs, feeds = task.outputs, task.feeds
    return lambda: run(outputs, feeds)


def _openvino(task: BenchmarkTask) -> Run:
    import openvino

    # Left to itself it takes bfloat16 wherever the CPU has it.
    settings = {"INFERENCE_PRECISION_HINT": task.precision, "INFERENCE_NUM_THREADS": task.threads}
    compiled = openvino.Core().compile_model(
        str(task.model), "CPU", settings | {"PERFORMANCE_HINT": "LATENCY"}
    )
    infer, feeds = compiled.create_infer_request().infer, task.feeds
    return lambda: infer(feeds, share_inputs=True, share_outputs=True).to_tuple()


def _opencv(task: BenchmarkTask) -> Run:
    import cv2

    cv2.setNumThreads(task.threads)
    network = cv2.dnn.readNetFromONNX(str(task.model))

    def run() -> Sequence[Any]:
        for name, array in task.feeds.items():
            network.setInput(array, name)
        return [network.forward()] if len(task.outputs) == 1 else network.forward(task.outputs)

    return run


TALLOW = Runtime("tallow", "tallow", _tallow, ("f32", "bf16", "f16"))
PEERS = {
    peer.name: peer
    for peer in (
        Runtime("onnxruntime", "onnxruntime", _onnxruntime),
        Runtime("openvino", "openvino", _openvino, ("f32", "bf16")),
        Runtime("opencv", "cv2", _opencv),
    )
}


def write_for_peers(task: BenchmarkTask, path: Path) -> None:
    """The model as peers run it best: its sizes fixed to the feeds', and no weight listed as an input."""
    import onnx

    model = onnx.load(task.model, "protobuf")
    model.ir_version = max(model.ir_version, 4)  # Earlier versions must list their weights.
    inputs = model.graph.input
    for index in reversed(range(len(inputs))):
        if inputs[index].name not in task.feeds:
            del inputs[index]
            continue
        if not isinstance(task.feeds[inputs[index].name], np.ndarray):
            continue
        shape = inputs[index].type.tensor_type.shape
        del shape.dim[:]
        for size in task.feeds[inputs[index].name].shape:
            shape.dim.add().dim_value = size
    is_huge = sum(len(weight.raw_data) for weight in model.graph.initializer) > 1 << 30
    onnx.save(model, path, save_as_external_data=is_huge, location=f"{path.name}.data")
