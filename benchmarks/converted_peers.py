"""ncnn and MNN, which run a model once their converters have rewritten it. Conversions are kept beside it."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from tallow.bench.peers import BenchmarkTask, Run, Runtime, write_for_peers

_CONVERTER_SECONDS, _CONVERTER_BYTES = 90, 8 << 30


def _limit_memory() -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (_CONVERTER_BYTES, _CONVERTER_BYTES))


def _convert(command: list[str], product: Path) -> None:
    """pnnx would take all the memory there is on `esrgan`. A failure is remembered, as it is slow too."""
    failed, done = (product.with_name(product.name + suffix) for suffix in (".failed", ".done"))
    if not failed.exists() and not done.exists():
        limit = _limit_memory if sys.platform == "linux" else None
        try:
            quietly = {"capture_output": True, "check": True, "timeout": _CONVERTER_SECONDS}
            subprocess.run(command, cwd=product.parent, preexec_fn=limit, **quietly)
        except subprocess.SubprocessError as error:
            failed.write_text(type(error).__name__)
        else:
            (done if product.exists() else failed).touch()
    if failed.exists():
        raise RuntimeError("its converter did not manage this model")


def _ncnn(task: BenchmarkTask) -> Run:
    import ncnn

    # ncnn has no batch axis: the model is converted for one item, and run on each.
    single = task.model.with_name(f"{task.model.stem.replace('-', '_')}_single.onnx")
    graph, weights = single.with_suffix(".ncnn.param"), single.with_suffix(".ncnn.bin")
    if not single.exists():
        write_for_peers(task._replace(feeds={name: array[:1] for name, array in task.feeds.items()}), single)
    pnnx = importlib.util.find_spec("pnnx")
    if pnnx is None:
        raise RuntimeError("its converter, pnnx, is not installed")
    _convert([str(Path(pnnx.origin).with_name("pnnx")), single.name, "fp16=0"], weights)

    network = ncnn.Net()
    network.opt.num_threads = task.threads
    for option in ("vulkan_compute", "bf16_storage", "fp16_storage", "fp16_packed", "fp16_arithmetic"):
        setattr(network.opt, f"use_{option}", False)
    if network.load_param(str(graph)) or network.load_model(str(weights)):
        raise RuntimeError("it lacks some of the converted model's layers")
    items = list(zip(*map(_narrowed, task.feeds.values()), strict=True))

    def run_item(arrays: tuple[np.ndarray, ...]) -> np.ndarray:
        with network.create_extractor() as extractor:
            for position, array in enumerate(arrays):
                extractor.input(f"in{position}", ncnn.Mat(array))
            return np.array(extractor.extract("out0")[1])

    if len(items) == 1:
        return lambda: [run_item(items[0])]
    return lambda: [np.stack([run_item(item) for item in items])]


def _narrowed(array: np.ndarray) -> np.ndarray:
    return array.astype(np.int32) if array.dtype == np.int64 else array


def _mnn(task: BenchmarkTask) -> Run:
    import MNN

    converted = task.model.with_suffix(".mnn")
    arguments = ["", "-f", "ONNX", "--modelFile", task.model.name, "--MNNModel", converted.name]
    # The `mnnconvert` command would log its use to a server, so this calls the extension behind it.
    _convert([sys.executable, "-c", f"import _tools; _tools.mnnconvert({arguments!r})"], converted)
    interpreter = MNN.Interpreter(str(converted))
    session = interpreter.createSession({"backend": "CPU", "precision": "high", "numThread": task.threads})

    def host_tensor(array: np.ndarray) -> Any:
        kind = MNN.Halide_Type_Float if array.dtype == np.float32 else MNN.Halide_Type_Int
        return MNN.Tensor(array.shape, kind, array, MNN.Tensor_DimensionType_Caffe)

    inputs = [(interpreter.getSessionInput(session, name), _narrowed(x)) for name, x in task.feeds.items()]
    output = interpreter.getSessionOutput(session, task.outputs[0])
    result = host_tensor(np.zeros(output.getShape(), np.float32))

    def run() -> list[np.ndarray]:
        for target, array in inputs:
            target.copyFrom(host_tensor(array))
        interpreter.runSession(session)
        output.copyToHostTensor(result)
        return [result.getNumpyData()]

    return run


NCNN = Runtime("ncnn", "ncnn", _ncnn)
MNN = Runtime("mnn", "MNN", _mnn)
