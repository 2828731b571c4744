import itertools

import numpy as np
import pytest
from kernel_checks import every_isa

from tallow.driver.pool import guarded_bytes
from tallow.errors import ModelError
from tallow.llm.sampling import OptionError, Sampler, Sampling
from tallow.targets.cpu.logits import Passes


def logits_of(size, spread=3.0):
    return (np.random.default_rng(size).standard_normal(size) * spread).astype(np.float32)


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits)[: top_k or None]
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    weights /= weights.sum()
    weights[(weights.cumsum() - weights >= top_p) | (weights < min_p * weights[0])] = 0
    return np.bincount(order, weights / weights.sum(), len(logits))


def draws(logits, count, prompt=(), **options):
    sampler = Sampler(Sampling(**options), prompt, len(logits))
    return [sampler.choose(logits.copy())[0] for _ in range(count)]


@pytest.mark.parametrize("size, spread", [(7, 1.0), (101, 1.0), (2500, 3.0)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.7},
        {"top_k": 5},
        {"top_k": 50, "top_p": 0.8, "min_p": 0.1, "temperature": 1.3},
        {"top_k": 4, "top_p": 0.7, "temperature": 5},
        {"top_p": 0.9},
        {"top_p": 0.4, "temperature": 2.0},
        {"min_p": 0.1},
        {"min_p": 0.05, "top_p": 0.6, "temperature": 1.5},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(size, spread, options):
    logits, count = logits_of(size, spread), 2000
    logits[-1] = logits.max() - 0.5  # In the last, partial vector.
    expected = probabilities(logits, **options) * count
    seen = np.bincount(draws(logits, count, seed=1, **options), minlength=size)
    assert not seen[expected == 0].any()
    assert seen[expected > 12].all()
    is_common = expected > 5
    seen, expected = (np.append(each[is_common], each[~is_common].sum()) for each in (seen, expected))
    chi_squared, freedom = ((seen - expected) ** 2 / np.maximum(expected, 1)).sum(), len(seen)
    assert chi_squared < freedom + 4 * np.sqrt(2 * freedom)


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1e-30}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}]
)
def test_options_that_leave_one_token(options):
    logits = logits_of(101)
    assert draws(logits, 5, **options) == [logits.argmax()] * 5


def test_top_k_among_equals():
    logits = np.float32([0, 0, 3, 0, 0, 2.5, 0, 0])
    assert set(draws(logits, 300, top_k=3, top_p=0.95, seed=0)) == {2, 5}
    assert set(draws(logits, 300, top_k=3, top_p=0.99, seed=0)) > {2, 5}


@every_isa
def test_passes_between_guard_pages(isa, monkeypatch):
    monkeypatch.setenv("TALLOW_ISA", isa)
    for size, at_end in itertools.product([*range(1, 35), 1023, 1024, 1025, 4099], (False, True)):
        logits, passes = logits_of(size), Passes(size)
        logits[size // 2 :: 37] = logits.max()
        kept = guarded_bytes(4 * size, at_end=at_end).view(np.float32)
        kept[:] = logits
        row = passes.Row.from_buffer(kept)
        assert passes.largest(row) == (logits.argmax(), logits.max())
        weights = np.exp((logits.astype(np.float64) - logits.max()) / 2)
        assert passes.weigh(row, logits.max(), 2) == pytest.approx(weights.sum(), 1e-6)
        np.testing.assert_allclose(kept, weights, 1e-5)
        weights[weights <= 0.1] = 0
        assert passes.above(row, 0.1) == (np.count_nonzero(weights), pytest.approx(weights.sum(), 1e-6))
        for token in weights.nonzero()[0][[0, -1]]:
            assert passes.find(row, 0.1, weights[: token + 1].sum() - 0.05) == (token, kept[token])
        assert passes.find(row, 0.1, weights.sum() + 0.05)[0] == -1


def test_a_seed_repeats_an_answer():
    logits = logits_of(1024, 1.0)
    assert draws(logits, 20, seed=-3) == draws(logits, 20, seed=-3) != draws(logits, 20, seed=4)
    assert draws(logits, 20) != draws(logits, 20)


def test_penalties_and_bias():
    logits, prompt, answer = logits_of(12, 1.0), [3, 3, 8], []
    for _ in range(40):
        counts = np.bincount(answer, minlength=12)
        adjusted, seen = logits.astype(np.float64), list({*prompt, *answer})
        adjusted[seen] *= np.where(adjusted[seen] > 0, 1 / 1.5, 1.5)
        adjusted[[2, 5]] += [1.25, -100]
        answer.append((adjusted - 0.7 * (counts > 0) - 0.3 * counts).argmax())
    options = {"repetition_penalty": 1.5, "presence_penalty": 0.7, "frequency_penalty": 0.3}
    assert draws(logits, 40, prompt, temperature=0, logit_bias={2: 1.25, 5: -100}, **options) == answer


@pytest.mark.parametrize("size, wanted", [(7, 20), (101, 0), (1024, 5)])
def test_log_probabilities_are_the_models_own(size, wanted):
    logits = logits_of(size)
    expected = np.log(probabilities(logits))
    sampling = Sampling(logprobs=wanted, temperature=0.5, logit_bias={2: 100})
    token, logprob, top = Sampler(sampling, [], size).choose(logits.copy())
    assert (token, logprob) == (2, pytest.approx(expected[2], abs=1e-5))
    assert list(top) == np.argsort(-logits)[:wanted].tolist()
    np.testing.assert_allclose(list(top.values()), expected[list(top)], atol=1e-5)


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_is_an_error_and_minus_infinity_is_never_drawn(temperature):
    logits = np.full(101, -np.inf, np.float32)
    logits[17] = 0
    assert draws(logits, 20, temperature=temperature) == [17] * 20
    logits[100] = np.nan
    with pytest.raises(ModelError, match="logit of nan"):
        draws(logits, 1, temperature=temperature)


@pytest.mark.parametrize(
    "name, value",
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", "1"),
        ("top_p", 1.5),
        ("top_k", 2.5),
        ("seed", True),
        ("logprobs", 21),
        ("repetition_penalty", 0),
        ("logit_bias", {7: 1}),
        ("logit_bias", {-1: 1}),
        ("logit_bias", {1: 1e9}),
        ("logit_bias", [1]),
    ],
)
def test_wrong_options_are_named(name, value):
    with pytest.raises(OptionError, match=name) as caught:
        Sampler(Sampling(**{name: value}), [], 7)
    assert caught.value.option == name
