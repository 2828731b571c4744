"""SmolLM2's published weights (270 MB), from the hub. TALLOW_REQUIRE_HUB forbids skipping them."""

import os
from pathlib import Path

import pytest
from llm.tiny_models import mean_kl

import tallow
from tallow import llm

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.slow


def load(**options):
    try:
        return llm.load(f"hf:{REPO}", **options)
    except tallow.ModelError as error:
        if "from the hub" not in error.cause or os.environ.get("TALLOW_REQUIRE_HUB"):
            raise
        pytest.skip(error.cause)


def test_logits_equal_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    with load() as lm:
        tokens = lm.tokenize((Path(__file__).parents[2] / "LICENSE").read_text() * 2)[:400]
        logits = lm.logits(tokens)
    model = transformers.AutoModelForCausalLM.from_pretrained(REPO, dtype=torch.float32)
    with torch.inference_mode():
        divergence = mean_kl(model(torch.tensor([tokens])).logits[0].numpy(), logits)
    print(f"mean KL divergence {divergence:.1e}")
    assert divergence < 1e-4


@pytest.mark.parametrize("quantize", [None, "q8_0", "q4_0"])
def test_it_knows_the_capital_of_france(quantize):
    with load(quantize=quantize) as lm:
        pieces = lm.generate(
            [{"role": "user", "content": "What is the capital of France?"}], 30, temperature=0
        )
        assert "Paris" in "".join(piece.text for piece in pieces)
