"""Times the GPU back end: its tiled shaders beside plain ones, and whole networks beside PyTorch."""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import wgpu
import workloads
from layers import float_tensor, model_of
from onnx import helper, numpy_helper
from torch_peer import torch_on

import tallow
from tallow.targets.wgpu import adapters
from tallow.timing.peers import Task

TOLERANCE = 1e-4  # Of the largest output.

# One thread for each output, neighbours reading neighbours, with every size a constant.
_PLAIN = """
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read> w: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;
@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let at = id.x;
    var sum = 0.0;
    BODY
    y[at] = sum;
}"""
_MATMUL = "for (var k = 0u; k < {n}u; k++) {{ sum += x[at / {n}u * {n}u + k] * w[k * {n}u + at % {n}u]; }}"
_CONVOLUTION = """
    for (var c = 0u; c < {channels}u; c++) {{
        for (var tap = 0u; tap < 9u; tap++) {{
            let row = at / {side}u % {side}u + tap / 3u - 1u;
            let column = at % {side}u + tap % 3u - 1u;
            if row < {side}u && column < {side}u {{
                let weight = w[(at / ({side}u * {side}u) * {channels}u + c) * 9u + tap];
                sum += x[(c * {side}u + row) * {side}u + column] * weight;
            }}
        }}
    }}"""


class Layer(NamedTuple):
    """Its output has the shape of its input."""

    name: str
    node: onnx.NodeProto
    x: tuple[int, ...]
    weights: tuple[int, ...]
    plain: str


def _layers(scale: int) -> list[Layer]:
    n, side, channels = 256 * scale, 32 * scale, 64
    return [
        Layer(
            f"matmul, {n} square", helper.make_node("MatMul", "xw", "y"), (n, n), (n, n), _MATMUL.format(n=n)
        ),
        Layer(
            f"3x3 convolution, {channels} channels, {side}x{side}",
            helper.make_node("Conv", "xw", "y", pads=[1] * 4),
            (1, channels, side, side),
            (channels, channels, 3, 3),
            _CONVOLUTION.format(channels=channels, side=side),
        ),
    ]


def _plain_shader(gpu: Any, body: str, x: np.ndarray, weights: np.ndarray) -> Callable[[], np.ndarray]:
    usage = "STORAGE|COPY_DST|COPY_SRC"
    buffers = [gpu.create_buffer_with_data(data=array, usage=usage) for array in (x, weights, x)]
    module = gpu.create_shader_module(code=_PLAIN.replace("BODY", body))
    pipeline = gpu.create_compute_pipeline(layout=wgpu.AutoLayoutMode.auto, compute={"module": module})
    entries = [{"binding": at, "resource": {"buffer": buffer}} for at, buffer in enumerate(buffers)]
    group = gpu.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)

    def run() -> np.ndarray:
        gpu.queue.write_buffer(buffers[0], 0, x)
        encoder = gpu.create_command_encoder()
        commands = encoder.begin_compute_pass()
        commands.set_pipeline(pipeline)
        commands.set_bind_group(0, group)
        commands.dispatch_workgroups(x.size // 256)
        commands.end()
        gpu.queue.submit([encoder.finish()])
        return np.frombuffer(gpu.queue.read_buffer(buffers[2]), np.float32).reshape(x.shape)

    return run


def _row(
    name: str, ours: Callable[[], Any], peer: Callable[[], Any] | None, expected: np.ndarray, repeat: int
) -> str:
    functions = {"tallow": ours} | ({"peer": peer} if peer else {})
    errors = {key: np.abs(run() - expected).max() / np.abs(expected).max() for key, run in functions.items()}
    if wrong := [key for key, error in errors.items() if not error < TOLERANCE]:
        sys.exit(f"error: {wrong[0]} is off by {errors[wrong[0]]:.1e} of the largest output on {name}")
    times = tallow.compare(functions, warmup=1, repeat=repeat)
    cells = [f"{times[key].median * 1e3:.3g}" if key in times else "-" for key in ("tallow", "peer")]
    speedup = f"{times['peer'].median / times['tallow'].median:.2f}" if peer else "-"
    return f"| {name} | {' | '.join(cells)} | {speedup} | {errors['tallow']:.0e} |"


def _heading(first: str, peer: str) -> str:
    return (
        f"| {first} | tallow, ms | {peer}, ms | Speedup | tallow's error |\n| --- | --: | --: | --: | --: |"
    )


def _caller(model: tallow.Model, feeds: dict[str, np.ndarray]) -> Callable[[], np.ndarray]:
    return lambda: model.run(feeds)[model.outputs[0].name]


def _time_layer(layer: Layer, device: Any, repeat: int) -> str:
    rng = np.random.default_rng(0)
    x, weights = (rng.standard_normal(shape, np.float32) for shape in (layer.x, layer.weights))
    ends = ([float_tensor(name, list(layer.x))] for name in "xy")
    source = model_of(
        helper.make_graph([layer.node], "layer", *ends, [numpy_helper.from_array(weights, "w")])
    )
    ours, reference = (
        _caller(tallow.load(source, where, winograd=False), {"x": x}) for where in (device, "cpu")
    )
    return _row(
        layer.name, ours, _plain_shader(device.session.gpu, layer.plain, x, weights), reference(), repeat
    )


def _time_workload(name: str, device: Any, torch_device: str | None, repeat: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        workloads.write(name, Path(folder))
        path, feeds = Path(folder) / f"{name}.onnx", workloads.WORKLOADS[name].feeds()
        with tallow.load(path, device) as model, tallow.load(path, "cpu") as reference:
            peer = None
            if torch_device:
                try:
                    run = torch_on(torch_device, Task(path, feeds, [model.outputs[0].name], 1, "f32"))
                    peer = lambda: run()[0]  # noqa: E731
                except NotImplementedError as missing:
                    print(f"{name}: {missing}", file=sys.stderr)
            return _row(f"`{name}`", _caller(model, feeds), peer, _caller(reference, feeds)(), repeat)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="gpu")
    parser.add_argument(
        "--workloads", nargs="*", default=[], choices=list(workloads.WORKLOADS), metavar="NAME"
    )
    parser.add_argument("--torch", metavar="DEVICE", help="PyTorch's name for the same GPU: cuda, mps or xpu")
    parser.add_argument("--repeat", type=int, default=12, help="timed calls of each")
    arguments = parser.parse_args()
    device: Any = tallow.device(arguments.device)
    if device.name == "cpu":
        parser.error("--device must be a GPU")
    print(_heading("Layer", "plain shader"))
    for layer in _layers(2 if adapters.is_software(device.adapter) else 8):
        print(_time_layer(layer, device, arguments.repeat), flush=True)
    if arguments.workloads:
        print(f"\n{_heading('Workload', 'PyTorch')}")
    for name in arguments.workloads:
        print(_time_workload(name, device, arguments.torch, arguments.repeat), flush=True)
    print(
        f"\nMedians, float32, NumPy in to NumPy out. Layers use no Winograd. Adapter: {device.description}."
    )


if __name__ == "__main__":
    main()
