"""The sampler's share of a token: `python benchmarks/sampling.py MODEL`.

It is timed where it runs, between the model's steps, with the caches that those leave. Making the text is
included. `--vocabulary` adds lowered copies of the model's logits, to stand for a larger vocabulary.
"""

from __future__ import annotations

import argparse
import time
from typing import Any

import numpy as np

from tallow import llm
from tallow.llm.completion import Completion

CASES = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
    {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.1, "stop": ["###"]},
    {"temperature": 0, "logprobs": 5},
]


def measure(model: llm.LanguageModel, size: int, count: int, options: dict[str, Any]) -> tuple[float, float]:
    """The mean seconds of choosing a token, and of the model's step."""
    prompt = model.tokenizer.encode_chat([{"role": "user", "content": "Tell me a long story about a fox."}])
    completion = Completion(
        model.tokenizer, prompt, size, [].append, options | {"seed": 0, "ignore_eos": True}
    )
    lowered = np.float32(np.arange(size) >= model.vocabulary_size) * 5
    times = []

    def next_token(logits: np.ndarray) -> int:
        logits = logits if size == len(logits) else np.resize(logits, size) - lowered
        began = time.perf_counter()
        token = completion.next_token(logits)
        times.append(time.perf_counter() - began)
        return token % model.vocabulary_size

    model.engine.submit(prompt, next_token, 2).wait()  # Leaves the prompt in the cache.
    before = model.engine.stats()
    model.engine.submit(prompt, next_token, count).wait()
    return float(np.mean(times[2:])), (model.engine.stats().compute_seconds - before.compute_seconds) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--vocabulary", type=int)
    parser.add_argument("--tokens", type=int, default=100)
    args = parser.parse_args()
    with llm.load(args.model, context=4096) as model:
        for options in CASES:
            choice, step = measure(model, args.vocabulary or model.vocabulary_size, args.tokens, options)
            print(f"{choice * 1e6:5.0f} us, {choice / step:5.1%} of a step of {step * 1e3:.1f} ms: {options}")


if __name__ == "__main__":
    main()
