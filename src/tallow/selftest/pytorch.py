"""PyTorch on the same GPU, in float32 and in each form that may be its fastest."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

# From a function that puts an array on the GPU to a network with such weights.
Build = Callable[[Callable[[np.ndarray], Any]], Callable[[Any], Any]]


def same_gpu(description: str) -> str | None:
    """PyTorch's name for the GPU, if PyTorch is installed and has it."""
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    for kind in ("cuda", "xpu"):
        module = getattr(torch, kind, None)
        for index in range(module.device_count() if module and module.is_available() else 0):
            if module and module.get_device_name(index) in description:
                return f"{kind}:{index}"
    return "mps" if "Apple" in description and torch.backends.mps.is_available() else None


def forms(build: Build, x: np.ndarray, device: str) -> dict[str, Callable[[], np.ndarray]]:
    """Each takes `x` from the host to a NumPy result. This turns TF32 and gradients off for good."""
    import torch

    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    found = _forms_in_layout("", torch.contiguous_format, build, x, device)
    if x.ndim == 4:
        found |= _forms_in_layout(", channels last", torch.channels_last, build, x, device)
    return found


def _forms_in_layout(
    suffix: str, layout: Any, build: Build, x: np.ndarray, device: str
) -> dict[str, Callable[[], np.ndarray]]:
    import torch

    def upload(array: np.ndarray) -> Any:
        tensor = torch.from_numpy(array).to(device)
        return tensor.contiguous(memory_format=layout) if array.ndim == 4 else tensor

    network = build(upload)

    def eager() -> np.ndarray:
        return network(upload(x)).contiguous().cpu().numpy()

    if not device.startswith("cuda"):
        return {"eager" + suffix: eager}
    eager()  # cuDNN chooses its algorithms before the capture.
    graph, fed = torch.cuda.CUDAGraph(), upload(x)
    with torch.cuda.device(device), torch.cuda.graph(graph):
        result = network(fed).contiguous()
    staging = torch.empty_like(result, device="cpu").pin_memory()

    def replay() -> np.ndarray:
        fed.copy_(torch.from_numpy(x))
        graph.replay()
        return staging.copy_(result).numpy().copy()

    return {"eager" + suffix: eager, "CUDA graph" + suffix: replay}
