"""Keeps x86's `pmaddubsw` exact on any weights.

It adds products of bytes in 16 bits, where they fit only while the positive weights among them add up to
at most 128, and the negative ones too. The few weights that break this are left out of their panel, and
listed after all the panels as *excess*: further steps of depth, each of which names its tap and its word.
"""

from __future__ import annotations

import numpy as np

from tallow.targets.cpu.kernels.integer_packing import panel_lines, panel_of

MAX_WEIGHT_SUM = 2**15 // 255
ENTRY_HEADER = 2  # Words before the weights of a step of excess.


def _sharing_a_sum(lines: np.ndarray, words: int) -> list[np.ndarray]:
    """Views of [..., bytes] whose like elements meet in one 16-bit sum, if so many `words` share it."""
    grouped = lines.reshape(*lines.shape[:-1], lines.shape[-1] // (4 * words), words, 2, 2)
    return [grouped[..., word, :, byte] for word in range(words) for byte in range(2)]


def _take_excess(lines: np.ndarray, words: int) -> np.ndarray:
    """Moves weights from `lines` to the result until every sum fits."""
    excess = np.zeros_like(lines)
    own, moved = _sharing_a_sum(lines, words), _sharing_a_sum(excess, words)
    wide = [each.astype(np.int16) for each in own]
    # Twice the larger of the positive and the negative weights' sums.
    places = np.nonzero(sum(map(np.abs, wide)) + np.abs(sum(wide)) > 2 * MAX_WEIGHT_SUM)
    above, below = np.zeros((2, len(places[0])), np.int16)
    for source, target in zip(own, moved, strict=True):
        weights = source[places]
        fits = (above + weights <= MAX_WEIGHT_SUM) & (below + weights >= -MAX_WEIGHT_SUM)
        kept = weights * fits
        source[places], target[places] = kept, weights - kept
        above, below = above + np.maximum(kept, 0), below + np.minimum(kept, 0)
    return excess


def split_off(lines: np.ndarray, words: int) -> np.ndarray:
    """Takes the excess out of int8 [columns, taps, bytes], as int32 [steps, header + columns]."""
    whole = lines.shape[-1] - lines.shape[-1] % (4 * words)
    first = np.concatenate([_take_excess(lines[..., :whole], words), _take_excess(lines[..., whole:], 1)], -1)
    steps = []
    for layer in (first, _take_excess(first, 1)) if words > 1 and first.any() else (first,):
        as_words = layer.view(np.int32)
        taps, places = np.nonzero(as_words.any(0))
        steps.append(np.column_stack([taps, places, as_words[:, taps, places].T]))
    return np.concatenate(steps).astype(np.int32)


def pack_unsaturated_panels(
    matrix: np.ndarray, batch_axes: int, tap_axes: int, words: int, width: int
) -> np.ndarray:
    """As `pack_integer_panels`, flat. The bounds of each panel's excess follow, and then the excess."""
    panels, excess = [], []
    for lines in panel_lines(matrix, batch_axes, tap_axes, 4, width):
        sums = lines.sum((1, 2), np.int32)
        excess.append(split_off(lines, words).ravel())
        panels.append(panel_of(lines, sums).ravel())
    starts = np.cumsum([len(panels) + 1, *map(len, excess)], dtype=np.int32)
    return np.concatenate([*panels, starts, *excess])
