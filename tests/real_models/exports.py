"""Exports published models once, into TALLOW_TEST_MODELS: `python -m real_models.exports [NAME...]`."""

import importlib
import os
import sys
from pathlib import Path
from unittest import mock

FOLDER = Path(os.environ.get("TALLOW_TEST_MODELS") or Path(__file__).parents[2] / ".cache" / "models")
_TORCHVISION = ["", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets", ".models"]
_IMAGE_AXES = {"x": {0: "batch", 2: "height", 3: "width"}}


def import_timm():
    """timm imports torchvision for loading data, which is not needed here and is tied to one torch build."""
    if "timm" not in sys.modules:
        stand_ins = {f"torchvision{name}": mock.MagicMock() for name in _TORCHVISION}
        stand_ins["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (), {})
        sys.modules.update(stand_ins)
        try:
            importlib.import_module("timm")
        finally:
            for name in stand_ins:
                del sys.modules[name]
    return sys.modules["timm"]


def _trace(path, module, forward, inputs, outputs, axes):
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.module = module

        def forward(self, *arguments):
            return forward(*arguments)

    names = {"input_names": list(inputs), "output_names": outputs, "dynamic_axes": axes}
    torch.onnx.export(Wrapper().eval(), tuple(inputs.values()), path, dynamo=False, opset_version=17, **names)


def _timm(name, pretrained=False):
    def export(path):
        import torch

        torch.manual_seed(0)
        module = import_timm().create_model(name, pretrained=pretrained)
        if not pretrained:  # Fresh weights leave whole branches at zero, and the statistics unfitted.
            for parameter in module.parameters():
                if parameter.ndim == 1:
                    parameter.data += 0.1 * torch.randn_like(parameter)
            for part in module.modules():
                if isinstance(part, torch.nn.BatchNorm2d):
                    part.momentum = 1.0
            # Statistics of noise alone would amplify a photo until rounding errors decide the result.
            patches = torch.nn.functional.interpolate(
                torch.randn(8, 3, 5, 5), scale_factor=24, mode="bicubic"
            )
            module.train()(2 * patches + torch.randn_like(patches))
            for name_of, buffer in module.named_buffers():
                if name_of.endswith("running_var"):
                    buffer += 0.03 * buffer.mean()
        _trace(path, module, module, {"x": torch.randn(2, 3, 96, 128)}, ["logits"], _IMAGE_AXES)

    return export


def _vit(path):
    import torch
    import transformers

    module = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    inputs = {"x": torch.randn(2, 3, 224, 224)}
    _trace(path, module, lambda x: module(x).logits, inputs, ["logits"], {"x": {0: "batch"}})


def _detr(path):
    import torch
    import transformers

    # transformers takes timm for missing wherever torchvision is.
    backbone = importlib.import_module("transformers.models.timm_backbone.modeling_timm_backbone")
    with mock.patch.multiple(backbone, timm=import_timm(), requires_backends=mock.Mock(), create=True):
        module = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    inputs = {"x": torch.randn(1, 3, 160, 224)}
    _trace(path, module, lambda x: module(x)[:2], inputs, ["logits", "boxes"], _IMAGE_AXES)


def _gpt2(path):
    import torch
    import transformers

    module = transformers.GPT2LMHeadModel.from_pretrained(
        "openai-community/gpt2", attn_implementation="eager"
    )
    names = [f"{layer}.{part}" for layer in range(module.config.n_layer) for part in ("key", "value")]

    def forward(ids, mask, positions, *past):
        cache = transformers.DynamicCache()
        for layer in range(module.config.n_layer):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = module(ids, past_key_values=cache, attention_mask=mask, position_ids=positions)
        return result.logits, *[part for layer in cache.layers for part in (layer.keys, layer.values)]

    inputs = {
        "input_ids": torch.ones(2, 3, dtype=torch.int64),
        "attention_mask": torch.ones(2, 8, dtype=torch.int64),
        "position_ids": torch.arange(5, 8).repeat(2, 1),
    } | {f"past.{name}": torch.randn(2, 12, 5, 64) for name in names}
    axes = {name: {0: "batch", 2: "past"} for name in inputs}
    axes |= {name: {0: "batch", 1: "length"} for name in ("input_ids", "position_ids")}
    axes["attention_mask"] = {0: "batch", 1: "total"}
    _trace(path, module, forward, inputs, ["logits", *[f"present.{name}" for name in names]], axes)


def _whisper():
    import transformers

    return transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")


def _whisper_encoder(path):
    import torch

    module, inputs = _whisper().model.encoder, {"features": torch.randn(1, 80, 3000)}
    _trace(path, module, lambda x: module(x)[0], inputs, ["audio"], {"features": {0: "batch"}})


def _whisper_decoder(path):
    import torch

    module = _whisper()
    inputs = {"input_ids": torch.ones(2, 4, dtype=torch.int64), "audio": torch.randn(2, 1500, 384)}

    def forward(ids, audio):
        # Without a mask it looks for packed sequences, with an op that the exporter lacks.
        options = {"attention_mask": torch.ones_like(ids), "encoder_hidden_states": audio, "use_cache": False}
        return module.proj_out(module.model.decoder(ids, **options)[0])

    axes = {"input_ids": {0: "batch", 1: "length"}, "audio": {0: "batch"}}
    _trace(path, module, forward, inputs, ["logits"], axes)


EXPORTS = {
    "gpt2": _gpt2,
    "whisper-encoder": _whisper_encoder,
    "whisper-decoder": _whisper_decoder,
    "vit": _vit,
    "detr": _detr,
    "resnet50": _timm("resnet50.a1_in1k", pretrained=True),
    "efficientnet": _timm("efficientnet_b0"),
    "convnext": _timm("convnext_atto"),
    "densenet": _timm("densenet121"),
}


def exported(name):
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        import torch

        FOLDER.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part")
        with torch.no_grad():
            EXPORTS[name](str(unfinished))
        unfinished.replace(path)
    return path


if __name__ == "__main__":
    for name in sys.argv[1:] or EXPORTS:
        print(exported(name), flush=True)
