import itertools

import numpy as np
import pytest
from toy_schedules import chain, executable, ramp

import tallow
from tallow.driver import pool
from tallow.driver.arena import Arena, Lifetime, assign_slots

MB = 1 << 20


def test_a_block_returns_only_when_its_last_view_dies():
    blocks = pool.HostPool()
    array = np.ndarray((512, 512), np.float32, blocks.take(MB))
    address, view = pool.address_of(array), memoryview(array[3:].T[0])
    del array
    assert blocks.memory() == (MB, 0, MB)
    del view
    assert blocks.memory() == (0, MB, MB)
    assert pool.address_of(blocks.take(MB + 999)) == address


def test_the_pool_keeps_to_its_limit_and_can_be_emptied():
    blocks = pool.HostPool(limit=3 * MB)
    arrays = [blocks.take(MB) for _ in range(5)]
    assert len(set(map(pool.address_of, arrays))) == 5
    del arrays
    assert blocks.memory() == (0, 3 * MB, 5 * MB)
    blocks.clear()
    assert blocks.memory() == (0, 0, 5 * MB)


def test_memory_that_the_system_refuses_is_a_tallow_error():
    with pytest.raises(tallow.DeviceError, match="refused"):
        pool.HostPool().take(1 << 60)


def test_results_are_the_users_and_clear_cache_frees_the_rest():
    binding = executable(chain(3)).bind((100_000,))
    first, second = (binding.run([ramp(100_000) + i])[0] for i in range(2))
    assert pool.address_of(first) % 64 == 0 and first.flags.writeable
    assert tallow.memory().cached >= 800_000  # The idle arena.
    tallow.clear_cache()
    assert tallow.memory().cached == 0
    third = binding.run([ramp(100_000) + 2])[0]
    assert [array[-1] for array in (first, second, third)] == [100_002, 100_003, 100_004]


def test_an_arena_beyond_the_limit_is_not_kept(monkeypatch):
    binding = executable(chain(3)).bind((MB,))
    tallow.clear_cache()
    monkeypatch.setattr(pool.host_pool, "_limit", 5 * MB)
    for _ in range(2):
        assert binding.run([ramp(MB)])[0][7] == 10
        assert tallow.memory().cached == 4 * MB  # The result's block alone.


@pytest.mark.parametrize("seed", range(10))
def test_live_buffers_never_overlap_whatever_the_real_sizes(seed):
    rng = np.random.default_rng(seed)
    lives = [Lifetime(a, a + b % 9, c) for a, b, c in rng.integers(0, 40, (50, 3)).tolist()]
    sizes = rng.integers(1, 5000, len(lives))
    offsets, total = Arena(lives).lay_out(sizes)
    assert not (offsets % 64).any() and (offsets + sizes).max() <= total
    for (i, a), (j, b) in itertools.combinations(enumerate(lives), 2):
        if a.first <= b.last and b.first <= a.last:
            assert offsets[i] + sizes[i] <= offsets[j] or offsets[j] + sizes[j] <= offsets[i]


@pytest.mark.parametrize("seed", range(10))
def test_a_buffer_takes_the_free_slot_that_is_nearest_in_time(seed):
    rng = np.random.default_rng(seed)
    lives = [
        Lifetime(a, a + b % 9, 100 - i) for i, (a, b) in enumerate(rng.integers(0, 60, (70, 2)).tolist())
    ]
    tenants = {}
    for life, slot in zip(lives, assign_slots(lives), strict=True):
        gaps = {
            each: min(max(life.first - other.last, other.first - life.last) for other in others)
            for each, others in tenants.items()
        }
        free = [gap for gap in gaps.values() if gap > 0]
        assert gaps.get(slot) == min(free, default=None)
        tenants.setdefault(slot, []).append(life)


def test_a_chain_needs_two_slots_and_the_warmest_slot_is_reused():
    assert len(set(assign_slots([Lifetime(i, i + 1, 100) for i in range(30)]))) == 2
    _, recent, new = assign_slots([Lifetime(0, 1, 100), Lifetime(0, 4, 100), Lifetime(5, 6, 100)])
    assert new == recent
