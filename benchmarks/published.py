"""Times `torch.compile(backend="tallow")` beside eager PyTorch on published weights, and compares results.

It needs transformers and sentence-transformers, and downloads two models from the Hugging Face hub.
"""

import argparse
import copy
import time

import torch
from torch import nn
from torch.nn import functional as F

import tallow

SENTENCES = [
    "The harbour was quiet after the storm had passed.",
    "Interest rates rose again, and shares fell sharply across most of Europe on Tuesday.",
    "A puppy sleeps.",
    "She repaired the bicycle with parts that she found in the shed.",
]


def convolution(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class DenseBlock(nn.Module):
    def __init__(self):
        super().__init__()
        for index in range(5):
            self.add_module(f"conv{index + 1}", convolution(64 + 32 * index, 32 if index < 4 else 64))

    def forward(self, x):
        parts = [x]
        for layer in (self.conv1, self.conv2, self.conv3, self.conv4):
            parts.append(F.leaky_relu(layer(torch.cat(parts, 1)), 0.2, inplace=True))
        return self.conv5(torch.cat(parts, 1)) * 0.2 + x


class ResidualBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.rdb1, self.rdb2, self.rdb3 = DenseBlock(), DenseBlock(), DenseBlock()

    def forward(self, x):
        return self.rdb3(self.rdb2(self.rdb1(x))) * 0.2 + x


class RRDBNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv_first, self.conv_last = convolution(3, 64), convolution(64, 3)
        self.body = nn.Sequential(*(ResidualBlock() for _ in range(23)))
        self.conv_body, self.conv_up1, self.conv_up2, self.conv_hr = (convolution(64, 64) for _ in range(4))

    def forward(self, x):
        x = self.conv_first(x)
        x = x + self.conv_body(self.body(x))
        for layer in (self.conv_up1, self.conv_up2):
            x = F.leaky_relu(layer(F.interpolate(x, scale_factor=2)), 0.2)
        return self.conv_last(F.leaky_relu(self.conv_hr(x), 0.2))


def upscale(arguments):
    from safetensors.torch import load_file

    module, path = RRDBNet().eval(), arguments.rrdbnet
    module.load_state_dict(
        load_file(path) if path.endswith(".safetensors") else torch.load(path)["params_ema"]
    )
    picture = F.interpolate(torch.rand(1, 3, 12, 12), scale_factor=4, mode="bilinear")
    compiled = torch.compile(module, backend="tallow")
    return lambda: module(picture), lambda: compiled(picture)


def embed(arguments):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    encoder = (compiled := copy.deepcopy(model))[0].auto_model
    encoder.forward = torch.compile(encoder.forward, backend="tallow")
    return [
        lambda each=each: each.encode(SENTENCES * 2, convert_to_tensor=True) for each in (model, compiled)
    ]


def generate(arguments):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.language_model, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(arguments.language_model)(
        SENTENCES[0], return_tensors="pt"
    )
    compiled = copy.deepcopy(model)
    compiled.forward = torch.compile(compiled.forward, backend="tallow")
    options = {"do_sample": False, "min_new_tokens": 24, "max_new_tokens": 24, "pad_token_id": 0}
    return [lambda each=each: each.generate(**prompt, **options) for each in (model, compiled)]


def seconds(function):
    time.sleep(0.02)  # For the other's threads to go idle.
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


@torch.no_grad()
def main():
    cases = {each.__name__: each for each in (upscale, embed, generate)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(cases))
    parser.add_argument("--rrdbnet", default="RealESRGAN_x4plus.pth")
    parser.add_argument("--language-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.names:
        torch.manual_seed(0)
        eager, ours = cases[name](arguments)
        plans, first, expected = tallow.stats().plans, seconds(ours), eager().double()
        if tallow.stats().plans == plans:
            raise SystemExit(f"{name} did not reach tallow")
        error = float((ours() - expected).abs().max() / expected.abs().max())
        if not error <= (1e-4 if name != "generate" else 0):
            raise SystemExit(f"{name} differs from eager by {error:.1e}")
        times = torch.tensor([[seconds(eager), seconds(ours)] for _ in range(arguments.rounds)]).amin(0) * 1e3
        cells = f"eager {times[0]:.4g} ms  tallow {times[1]:.4g} ms  {times[0] / times[1]:.2f}x"
        print(f"{name:9} {cells}  first call {first:.0f} s  relative error {error:.0e}", flush=True)


if __name__ == "__main__":
    main()
