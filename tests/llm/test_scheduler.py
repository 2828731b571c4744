"""The scheduler against a cache that stores, in each slot, the whole prefix that it was computed from."""

import random

import numpy as np
import pytest

from tallow.llm.kv_cache import PAGE_SLOTS
from tallow.llm.scheduler import Scheduler, Sequence


class Simulation:
    def __init__(self, pages, rows=4):
        self.table, self.slots, self.computed = np.zeros((rows, pages), np.int32), {}, 0
        self.scheduler, self.ends = Scheduler(pages, self.table, 100), {}

    def add(self, tokens, count=1):
        self.scheduler.waiting.append(sequence := Sequence(list(tokens)))
        self.ends[sequence] = len(tokens) + count
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.ends[sequence]

    def _place(self, sequence, position):
        return self.table[sequence.row, position // PAGE_SLOTS], position % PAGE_SLOTS

    def step(self):
        step = self.scheduler.next_step()
        assert step and all(0 < count <= sequence.pending for sequence, count in step)
        for sequence, count in step:
            self.computed += count
            for position in range(sequence.computed, sequence.computed + count):
                self.slots[self._place(sequence, position)] = sequence.tokens[: position + 1]
        for sequence, count in step:
            for position in range(sequence.computed + count):
                assert self.slots[self._place(sequence, position)] == sequence.tokens[: position + 1]
        for sequence, count in step:
            self.scheduler.advance(sequence, count)
            if not sequence.pending:
                sequence.tokens.append(sum(sequence.tokens) % 2)
                if len(sequence.tokens) == self.ends[sequence]:
                    self.remove(sequence)

    def finish(self):
        while self.ends:
            self.step()


@pytest.mark.parametrize("seed", range(6))
def test_no_sequence_meets_a_slot_of_another_prefix(seed):
    rng, simulation = random.Random(seed), Simulation(pages=5 + seed)
    texts, size = [[0] * 200], (5 + seed) * PAGE_SLOTS
    for _ in range(400):
        if len(simulation.ends) < 6:
            tokens = rng.choice(texts[-8:])[: rng.randrange(150)] + [rng.randrange(2)] * rng.randint(1, 9)
            texts.append(simulation.add(tokens, rng.randint(1, min(70, size - len(tokens)))).tokens)
        simulation.step()
        if simulation.ends and rng.random() < 0.05:
            simulation.remove(rng.choice(list(simulation.ends)))
    simulation.finish()
    assert simulation.scheduler.pages.available == 5 + seed


def test_prompts_that_arrive_together_compute_their_prefix_about_once():
    simulation = Simulation(pages=80)
    sequences = [simulation.add([*range(500), last]) for last in range(4)]
    simulation.finish()
    assert simulation.computed < 700 and sum(each.cached_tokens for each in sequences) > 1300


def test_a_short_prompt_passes_a_long_one():
    simulation = Simulation(pages=40)
    long, short = simulation.add(range(900)), simulation.add([7] * 20)
    simulation.step()
    assert short not in simulation.ends and long.computed == 80
