"""Tokens a second and peak memory of ONNX decoders: `python benchmarks/decoding.py MODEL.onnx...`.

Each runtime decodes the same tokens after the same prompt, in a process of its own, and they take turns. A
rate is that of the median token of the best round. Models with GroupQueryAttention also run with a shared
buffer. The error is the mean KL divergence of the
predictions from onnxruntime's on the `--original` model, by default the model itself.

    MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
    optimum-cli export onnx -m $MODEL optimum-f32
    python -m onnxruntime_genai.models.builder -m $MODEL -e cpu -p int4 -o genai-q4
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

RUNTIMES = {"tallow": "tallow.onnxruntime", "onnxruntime": "onnxruntime", "openvino": "openvino"}
TEXT = b"It was the best of times, it was the worst of times. "  # Its bytes serve as token ids.
CHECKED_TOKENS = 16

Feeds = dict[str, np.ndarray]


class Task(NamedTuple):
    model: str
    inputs: dict[str, str]  # Their dtypes.
    heads: int
    head_size: int
    runtime: str
    is_shared: bool
    threads: int
    prompt: int
    tokens: int


class Result(NamedTuple):
    rate: float
    peak_mib: float
    logits: np.ndarray


def present(past: str) -> str:
    return past.replace("past_key_values", "present")


def decoder(task: Task) -> Callable[[Feeds], np.ndarray]:
    """A function from a step's other inputs to its logits, which keeps the KV cache."""
    shape = 1, task.heads, (task.prompt + task.tokens) * task.is_shared, task.head_size
    caches = {name: np.zeros(shape, dtype) for name, dtype in task.inputs.items() if name != present(name)}
    outputs, module = ["logits", *map(present, caches)], importlib.import_module(RUNTIMES[task.runtime])
    if task.runtime == "openvino":
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": task.threads}
        request = module.Core().compile_model(task.model, "CPU", settings).create_infer_request()

        def run(names: list[str], feeds: Feeds) -> list[np.ndarray]:
            results = request.infer(feeds, share_inputs=True)
            return [results[name] for name in names]
    else:
        options = module.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = task.threads, 3
        session = module.InferenceSession(task.model, options)
        run = session.run

    def with_copies(feeds: Feeds) -> np.ndarray:
        logits, *updated = run(outputs, feeds | caches)
        caches.update(zip(caches, updated, strict=True))
        return logits

    if not task.is_shared:
        return with_copies
    binding = session.io_binding()
    binding.bind_output("logits")
    values = {name: module.OrtValue.ortvalue_from_numpy(cache) for name, cache in caches.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(present(name), value)

    def in_place(feeds: Feeds) -> np.ndarray:
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits")
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    return in_place


def decode(task: Task, file: str) -> None:
    step, seconds, logits = decoder(task), [], []
    tokens = np.resize(np.frombuffer(TEXT, np.uint8), task.prompt + task.tokens).astype(np.int64)
    stops = [*range(64, task.prompt, 64), *range(task.prompt, len(tokens) + 1)]
    for start, stop in zip([0, *stops], stops, strict=False):
        began = time.perf_counter()
        feeds = {"input_ids": tokens[None, start:stop], "position_ids": np.arange(start, stop)[None]}
        feeds["attention_mask"] = np.ones((1, stop), np.int64)
        last = step({name: array for name, array in feeds.items() if name in task.inputs})[0, -1]
        if start >= task.prompt:
            seconds.append(time.perf_counter() - began)
            logits += [last.astype(np.float32)] * (len(logits) < CHECKED_TOKENS)
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    np.savez(file, rate=1 / np.median(seconds), peak=peak, logits=logits)


def measure(task: Task) -> Result | None:
    """None if the runtime can't run the model."""
    with tempfile.TemporaryDirectory() as folder:
        file, environment = str(Path(folder, "result.npz")), os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, __file__, "--task", json.dumps(task), file]
        child = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if child.returncode:
            print(f"{task.runtime} failed: {child.stderr.strip()[-200:]!r}", file=sys.stderr)
            return None
        with np.load(file) as saved:
            return Result(float(saved["rate"]), float(saved["peak"]), saved["logits"])


def tasks_for(model: Path, arguments: argparse.Namespace) -> list[Task]:
    import onnx

    graph = onnx.load(model, load_external_data=False).graph
    types = {each.name: each.type.tensor_type for each in graph.input}
    inputs = {
        name: onnx.helper.tensor_dtype_to_np_dtype(type_.elem_type).name for name, type_ in types.items()
    }
    _, heads, _, size = (dim.dim_value for dim in types["past_key_values.0.key"].shape.dim)
    can_share = any(node.op_type == "GroupQueryAttention" for node in graph.node)
    sizes = arguments.threads, arguments.prompt, arguments.tokens
    return [
        Task(str(model), inputs, heads, size or arguments.head_size, runtime, is_shared, *sizes)
        for runtime in arguments.only.split(",")
        if importlib.util.find_spec(runtime)
        for is_shared in ([False, True] if can_share and runtime != "openvino" else [False])
    ]


def divergence(expected: np.ndarray, actual: np.ndarray) -> float:
    p, q = (
        x - np.logaddexp.reduce(x, 1, keepdims=True) for x in (expected.astype(float), actual.astype(float))
    )
    return float((np.exp(p) * (p - q)).sum(1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--original", type=Path, help="the float32 model")
    parser.add_argument("--only", default=",".join(RUNTIMES))
    parser.add_argument("--head-size", type=int, default=64, help="for a model that does not declare it")
    for name, default in ("threads", os.cpu_count()), ("prompt", 32), ("tokens", 64), ("rounds", 3):
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    references: dict[Path, Result | None] = {}
    for model in arguments.models:
        tasks = tasks_for(model, arguments)
        if (original := arguments.original or model) not in references:
            plain = tasks_for(original, arguments)[0]
            references[original] = measure(plain._replace(runtime="onnxruntime", tokens=CHECKED_TOKENS))
        reference, results = references[original], {}
        assert reference is not None
        for task in tasks * arguments.rounds:
            if result := measure(task):
                results.setdefault((task.runtime, task.is_shared), []).append(result)
        for (runtime, is_shared), rounds in results.items():
            rate, peak = max(each.rate for each in rounds), min(each.peak_mib for each in rounds)
            error = max(divergence(reference.logits, each.logits) for each in rounds)
            way = "shared buffer" if is_shared else "past and present"
            figures = f"{rate:7.1f} tokens/s{peak:7.0f} MiB  error {error:.2g}"
            print(f"{model.parent.name:20}{runtime:13}{way:17}{figures}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--task"]:
        decode(Task(*json.loads(sys.argv[2])), sys.argv[3])
    else:
        main()
