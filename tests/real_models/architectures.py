"""Small seeded networks from transformers, diffusers and timm, on PyTorch's front end.

    PYTHONPATH=tests python -m real_models.architectures [--through compile|from_torch|pt2] [NAME...]

Each is compared with eager at two sets of sizes. One that leaves anything to PyTorch is reported.
"""

import argparse
import io
import sys
import time
import warnings
from unittest import mock

import torch

import tallow
from real_models.exports import import_timm
from tallow.dynamo.backend import compile_graph
from tallow.frontends.pytorch import eager

TOLERANCE = 1e-4
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embedding_size", "emb_dim"], 32),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers", "n_layer"], 2),
    **dict.fromkeys(["num_attention_heads", "num_heads", "encoder_attention_heads", "n_head", "n_heads"], 4),
    **dict.fromkeys(
        ["intermediate_size", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim", "ffn_dim", "d_inner"], 48
    ),
    **{
        "decoder_attention_heads": 4,
        "num_decoder_layers": 2,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "d_kv": 8,
    },
    **{
        "vocab_size": 99,
        "pad_token_id": 1,
        "bos_token_id": 0,
        "eos_token_id": 2,
        "decoder_start_token_id": 0,
    },
    "use_cache": False,
}


def text(second):
    batch, length = (3, 16) if second else (2, 12)
    mask = torch.arange(length) < torch.tensor([length, length - 3, 5])[:batch, None]
    return {"input_ids": torch.randint(3, 99, (batch, length)), "attention_mask": mask.long()}


def translation(second):
    inputs = text(second)
    return inputs | {"decoder_input_ids": torch.randint(3, 99, (len(inputs["input_ids"]), 5 + 2 * second))}


def floats(name, first, second):
    return lambda is_second: {name: torch.randn(second if is_second else first)}


pictures = floats("pixel_values", (2, 3, 64, 64), (3, 3, 96, 128))
squares = floats("pixel_values", (2, 3, 32, 32), (3, 3, 32, 32))
large_squares = floats("pixel_values", (2, 3, 64, 64), (3, 3, 64, 64))
sound = floats("input_values", (2, 800), (3, 1120))


def small(name, **changes):
    import transformers

    kind = getattr(transformers, name)
    defaults = kind().to_dict()
    sizes = {
        key: size
        for key, size in SMALL.items()
        if key in defaults and not isinstance(defaults[key], list | tuple)
    }
    return kind(**sizes | changes)


def hf(name, inputs, **changes):
    def make():
        import transformers

        kind = getattr(transformers, name)
        given = {key: value() if callable(value) else value for key, value in changes.items()}
        return kind(small(kind.config_class.__name__, **given))

    return name, (make, inputs)


def timm(name, first=64, second=96, **options):
    def make():
        return import_timm().create_model(name, num_classes=10, **options)

    return name, (make, floats("x", (2, 3, first, first), (3, 3, second, second)))


def diffusion(name, inputs, **config):
    def make():
        import diffusers

        return getattr(diffusers, name)(**config)

    return name, (make, inputs)


def latents(name="sample", channels=4, *, resizes=True, **others):
    def make(second):
        batch, side = 2 + second, 24 if second and resizes else 16
        shapes = {name: (channels, side, side), **others}
        return {key: torch.randn(batch, *shape) for key, shape in shapes.items()} | {
            "timestep": torch.rand(batch) * 9
        }

    return make


def flux(second):
    batch, cells, words = (3, 25, 7) if second else (2, 16, 5)
    shapes = {
        "hidden_states": (batch, cells, 4),
        "encoder_hidden_states": (batch, words, 16),
        "timestep": (batch,),
    }
    shapes |= {"pooled_projections": (batch, 16), "img_ids": (cells, 3), "txt_ids": (words, 3)}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def speech(second, shape=(80, 60)):
    return {
        "input_features": torch.randn(2 + second, *shape),
        "decoder_input_ids": translation(second)["decoder_input_ids"],
    }


ENCODERS = "Bert Roberta DistilBert Albert Electra MPNet DebertaV2 RoFormer ConvBert CLIPText"
DECODERS = "Llama Qwen3 Phi3 GPTNeoX Bloom Falcon Mamba"
CONVOLUTIONAL = "resnet10t mobilenetv3_small_050 regnety_002 convnext_atto test_nfnet"
VIT = {"image_size": 32, "patch_size": 8}
WAVES = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 16}
WAVES |= {"num_conv_pos_embedding_groups": 2}
STAGES = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]}
SWIN = {"image_size": 64, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}
BLOCKS = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 8}
CODEC = {
    **BLOCKS,
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1}
images = floats("sample", (2, 3, 32, 32), (3, 3, 48, 40))


def backbone():
    return small("ResNetConfig", **STAGES, out_features=["stage4"])


ARCHITECTURES = dict(
    [
        *(hf(f"{name}Model", text) for name in ENCODERS.split()),
        *(hf(f"{name}ForCausalLM", text) for name in DECODERS.split()),
        hf("GPT2LMHeadModel", text),
        hf("ModernBertModel", text, local_attention=8),
        hf("MistralForCausalLM", text, sliding_window=6),
        hf("Gemma3ForCausalLM", text, sliding_window=6),
        hf("OPTForCausalLM", text, word_embed_proj_dim=32),
        hf("GPTJForCausalLM", text, rotary_dim=4),
        hf("MixtralForCausalLM", text, num_local_experts=4),
        hf("XLNetModel", text, d_head=8),
        hf("T5ForConditionalGeneration", translation),
        hf("BartForConditionalGeneration", translation),
        hf("M2M100Model", translation),
        hf("ViTModel", squares, **VIT),
        hf("BeitModel", squares, **VIT, use_relative_position_bias=True),
        hf("Dinov2Model", pictures, **VIT),
        hf("CLIPVisionModel", squares, **VIT),
        hf("SiglipVisionModel", squares, **VIT),
        hf("YolosModel", pictures, image_size=[32, 32], patch_size=8),
        hf("SwinModel", large_squares, **SWIN),
        hf("Swinv2Model", large_squares, **SWIN),
        hf("ConvNextV2Model", pictures, **STAGES),
        hf("ResNetModel", pictures, **STAGES),
        hf("PoolFormerModel", pictures, **STAGES),
        hf("SegformerForSemanticSegmentation", pictures, **STAGES, num_attention_heads=[1, 2, 2, 4]),
        hf("MobileNetV2Model", large_squares, depth_multiplier=0.25),
        hf("DetrForObjectDetection", pictures, backbone_config=backbone),
        hf("Wav2Vec2ForCTC", sound, **WAVES),
        hf("HubertModel", sound, **WAVES),
        hf("WavLMModel", sound, **WAVES),
        hf("Wav2Vec2ConformerModel", sound, **WAVES),
        hf("WhisperForConditionalGeneration", speech, max_source_positions=30, begin_suppress_tokens=None),
        hf("Speech2TextModel", lambda second: speech(second, (60 + 20 * second, 80)), conv_channels=16),
        hf("ASTModel", floats("input_values", (2, 48, 32), (3, 48, 32)), max_length=48, num_mel_bins=32),
        hf("SpeechT5HifiGan", floats("spectrogram", (2, 9, 80), (3, 14, 80)), upsample_initial_channel=32),
        *map(timm, CONVOLUTIONAL.split()),
        timm("test_vit", 32, 32, img_size=32),
        timm("mixer_s32_224", 64, 64, img_size=64),
        timm("eva02_tiny_patch14_224", 28, 28, img_size=28, depth=2, head_init_scale=1),
        timm("xcit_nano_12_p16_224", depth=2),
        diffusion(
            "UNet2DModel", latents(channels=3), **BLOCKS,
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        ),
        diffusion(
            "UNet2DConditionModel", latents(encoder_hidden_states=(7, 16)), **BLOCKS, cross_attention_dim=16,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), attention_head_dim=2,
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        ),
        diffusion("AutoencoderKL", images, **CODEC),
        diffusion("VQModel", images, **CODEC),
        diffusion(
            "PixArtTransformer2DModel",
            latents("hidden_states", resizes=False, encoder_hidden_states=(7, 16)),

            **HEADS, sample_size=16, cross_attention_dim=16, caption_channels=16,
        ),
        diffusion(
            "SD3Transformer2DModel",
            latents("hidden_states", encoder_hidden_states=(7, 16), pooled_projections=(16,)), **HEADS,
            in_channels=4, joint_attention_dim=16, caption_projection_dim=16, pooled_projection_dim=16,
        ),
        diffusion(
            "FluxTransformer2DModel", flux, **HEADS, in_channels=4, num_single_layers=1,
            joint_attention_dim=16, pooled_projection_dim=16, axes_dims_rope=(2, 2, 4),
        ),
    ]
)  # fmt: skip


def seeded(name):
    """Biases and statistics that start as zeros or ones would hide mistakes, so they are disturbed."""
    torch.manual_seed(0)
    make, inputs = ARCHITECTURES[name]
    module = make().eval()
    for x in [*module.parameters(), *(x for key, x in module.named_buffers() if "running" in key)]:
        if x.is_floating_point() and (x == x.flatten()[0]).all():
            x += torch.rand_like(x) * 0.2
    return module, [inputs(False), inputs(True)]


def tensors_in(result):
    return [x for x in torch.utils._pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]


class Tensors(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, inputs):
        return tensors_in(self.inner(**inputs))


def compiled(module, examples):
    torch.compiler.reset()
    function = torch.compile(module, backend=compile_graph)
    return lambda inputs: tensors_in(function(**inputs))


def exported(module, examples):
    model = tallow.from_torch(module, examples)
    return lambda inputs: model.run(inputs).values()


def saved(module, examples):
    shapes = {name: dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for name, x in examples.items()}
    torch.export.save(
        torch.export.export(Tensors(module), (examples,), dynamic_shapes=(shapes,)), file := io.BytesIO()
    )
    model = tallow.load(file.getvalue())
    return lambda inputs: model.run({f"inputs_{name}": x for name, x in inputs.items()}).values()


WAYS = {"compile": compiled, "from_torch": exported, "pt2": saved}


@torch.no_grad()
def compare(name, way):
    """The largest error, relative to each output's largest value, and what was left to PyTorch."""
    module, calls = seeded(name)
    errors = []
    with mock.patch.object(eager, "in_pytorch", wraps=eager.in_pytorch) as fallback:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run = WAYS[way](module, calls[0])
            for inputs in calls:
                for actual, expected in zip(run(inputs), tensors_in(module(**inputs)), strict=True):
                    actual = torch.as_tensor(actual)
                    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
                    difference = (actual.double() - expected.double()).abs().max()
                    errors.append(difference / expected.double().abs().max().clamp(min=1e-30))
    left = {call.args[0].op for call in fallback.call_args_list}
    left |= {str(each.message)[:300] for each in caught if "tallow leaves" in str(each.message)}
    return float(torch.stack(errors).max()), sorted(left)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--through", choices=WAYS, default="compile")
    arguments, right, native = parser.parse_args(), 0, 0
    for name in (names := arguments.names or list(ARCHITECTURES)):
        began = time.process_time()
        try:
            error, left = compare(name, arguments.through)
        except Exception as failure:
            error, left = float("nan"), [f"{type(failure).__name__}: {' '.join(str(failure).split())[:500]}"]
        right, native = right + (error <= TOLERANCE), native + (error <= TOLERANCE and not left)
        print(f"{name:34} {error:.1e} {time.process_time() - began:4.0f} s", *left, flush=True)
    print(f"{right} of {len(names)} match eager within {TOLERANCE:g}, {native} with nothing left to PyTorch")
    return int(right < len(names))


if __name__ == "__main__":
    sys.exit(main())
