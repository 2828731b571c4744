"""Times `torch.compile(module, backend="tallow")` beside eager PyTorch and Inductor with frozen weights.

Each runs in a process of its own, and they take turns. Outputs must agree with eager within 1e-4. Cells are
milliseconds a call and, in brackets, seconds for the first. It needs transformers and diffusers, and fork.
"""

import argparse
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

TURN_SECONDS = 0.25


class First(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *inputs):
        return self.inner(*inputs)[0]


def transformer(name, **config):
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**config))


def unet():
    import diffusers

    return diffusers.UNet2DConditionModel(
        block_out_channels=(96, 192, 384),
        layers_per_block=1,
        cross_attention_dim=384,
        attention_head_dim=4,
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
    )


def bert(batch, length):
    mask = torch.arange(length) < torch.linspace(length, length // 2, batch)[:, None]
    return transformer("BertModel", num_hidden_layers=4), torch.randint(5, 1000, (batch, length)), mask.long()


MODULES = {
    "bert-query": lambda: bert(1, 11),
    "bert": lambda: bert(4, 128),
    "vit": lambda: (
        transformer("ViTModel", hidden_size=384, num_attention_heads=6, intermediate_size=1536),
        torch.randn(1, 3, 224, 224),
    ),
    "whisper-encoder": lambda: (transformer("WhisperModel").encoder, torch.randn(1, 80, 3000)),
    "segformer": lambda: (
        transformer("SegformerForSemanticSegmentation", num_labels=19),
        torch.randn(1, 3, 384, 384),
    ),
    "swin": lambda: (transformer("SwinModel"), torch.randn(1, 3, 224, 224)),
    "diffusion-unet": lambda: (
        unet(),
        torch.randn(2, 4, 32, 32),
        torch.full([2], 500.0),
        torch.randn(2, 77, 384),
    ),
}


def on_onnx(path, inputs):
    """The same architecture and sizes from another export, so only its time can be compared."""
    import tallow

    model = tallow.load(path)
    feeds = {info.name: x.numpy() for info, x in zip(model.inputs, inputs, strict=True)}
    return lambda *_: torch.from_numpy(next(iter(model.run(feeds).values())))


def serve(name, backend, pipe, arguments, scratch):
    os.environ["TALLOW_CACHE_DIR"] = f"{scratch}/{backend}"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = arguments.inductor_cache or scratch
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    inner, *inputs = MODULES[name]()
    call = module = First(inner).eval()
    if backend == "inductor":
        from torch._inductor import config

        config.freezing = True
    if backend == "onnx":
        call = on_onnx(arguments.onnx / f"{name}.onnx", inputs)
    elif backend != "eager":
        call = torch.compile(module, backend=backend)
    began = time.perf_counter()
    pipe.send((call(*inputs).numpy(), time.perf_counter() - began))
    while pipe.recv():
        times, end = [], time.perf_counter() + TURN_SECONDS
        while (began := time.perf_counter()) < end or len(times) < 2:
            call(*inputs)
            times.append(time.perf_counter() - began)
        pipe.send(statistics.median(times))


def compare(name, backends, arguments, scratch):
    context, workers, firsts = multiprocessing.get_context("fork"), {}, {}
    try:
        for backend in backends:
            pipe, far_end = context.Pipe()
            process = context.Process(target=serve, args=(name, backend, far_end, arguments, scratch))
            process.start()
            far_end.close()
            workers[backend] = process, pipe
            output, firsts[backend] = pipe.recv()
            if backend == backends[0]:
                expected = output
            if backend != "onnx" and not np.abs(output - expected).max() <= 1e-4 * np.abs(expected).max():
                raise SystemExit(f"{backend} is wrong on {name}")
            os.kill(process.pid, signal.SIGSTOP)  # Its idle threads would slow the others.
        best = dict.fromkeys(backends, np.inf)
        for backend in backends * arguments.rounds:
            process, pipe = workers[backend]
            os.kill(process.pid, signal.SIGCONT)
            pipe.send(True)
            best[backend] = min(best[backend], pipe.recv())
            os.kill(process.pid, signal.SIGSTOP)
    finally:
        for process, _ in workers.values():
            process.kill()
    return best, firsts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODULES))
    parser.add_argument("--backends", default="eager,inductor,tallow")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--inductor-cache", help="a folder to keep; by default every cache starts empty")
    parser.add_argument("--onnx", type=Path, help="a folder of NAME.onnx, to time on tallow as well")
    arguments = parser.parse_args()
    backends = arguments.backends.split(",") + ["onnx"] * bool(arguments.onnx)
    import transformers.modeling_utils  # noqa: F401 (once, for all the workers)

    for name in arguments.names:
        with tempfile.TemporaryDirectory() as scratch:
            best, firsts = compare(name, backends, arguments, scratch)
        cells = [f"{backend} {best[backend] * 1e3:.4g} ({firsts[backend]:.1f})" for backend in backends]
        peers = [best[backend] for backend in ("eager", "inductor") if backend in best]
        speedup = [f"{min(peers) / best['tallow']:.2f}x"] if peers and "tallow" in best else []
        print(f"{name:16}", *cells, *speedup, sep="  ", flush=True)


if __name__ == "__main__":
    main()
