"""Networks as their libraries define them, with seeded weights, and as PyTorch exports them."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx


def _transformer(name: str, **settings: int) -> Any:
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings))


def _unet() -> Any:
    """Stable Diffusion's design, at three levels and under a third of its width."""
    import diffusers

    return diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(96, 192, 384),
        layers_per_block=1,
        attention_head_dim=4,
        cross_attention_dim=384,
    )


def _lstm() -> Any:
    import torch

    return torch.nn.LSTM(256, 512, num_layers=2, batch_first=True)


NETWORKS: dict[str, Callable[[], Any]] = {
    "vit": lambda: _transformer("ViTModel", hidden_size=384, num_attention_heads=6, intermediate_size=1536),
    "bert": lambda: _transformer("BertModel", num_hidden_layers=4),
    "bert-query": lambda: _transformer("BertModel", num_hidden_layers=4),
    "swin": lambda: _transformer("SwinModel"),
    "segformer": lambda: _transformer("SegformerForSemanticSegmentation", num_labels=19),
    "whisper-encoder": lambda: _transformer("WhisperModel").encoder,
    "diffusion-unet": _unet,
    "lstm": _lstm,
}


def module(name: str) -> Any:
    """It takes the workload's inputs in order, and gives only the network's first output."""
    import torch

    class Network(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = NETWORKS[name]()

        def forward(self, *inputs: Any) -> Any:
            return self.network(*inputs)[0]

    torch.manual_seed(0)
    return Network().eval().requires_grad_(False)


def export(name: str, feeds: dict[str, np.ndarray]) -> onnx.ModelProto:
    """The batch stays symbolic, which takes an example of more than one."""
    import torch

    examples = tuple(torch.from_numpy(np.concatenate([array] * 2)) for array in feeds.values())
    options: dict[str, Any] = {"dynamic_shapes": (tuple({0: torch.export.Dim.DYNAMIC} for _ in feeds),)}
    if name == "lstm":  # The newer exporter would unroll it.
        options = {"dynamo": False, "dynamic_axes": {key: [0] for key in feeds}}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        torch.onnx.export(module(name), examples, path, input_names=[*feeds], verbose=False, **options)
        return onnx.load(path)
