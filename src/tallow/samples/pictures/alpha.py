"""Enlarging pictures that have transparency."""

from __future__ import annotations

import numpy as np
from PIL import Image

_BLEED = 4  # Pixels.
_BAND = 128  # Rows.
_BICUBIC_REACH = 2


def bled(colour: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Spreads visible colours under the transparency beside them, which is often black and would show."""
    known = np.pad(alpha > 0, 1)
    hidden = alpha == 0
    if not hidden.any():
        return colour
    padded = np.pad(colour, ((1, 1), (1, 1), (0, 0)))
    for _ in range(_BLEED):
        beside_known = known[:-2, 1:-1] | known[2:, 1:-1] | known[1:-1, :-2] | known[1:-1, 2:]
        rows, columns = np.nonzero(hidden & beside_known)
        total, count = np.zeros((len(rows), colour.shape[2]), np.uint32), np.zeros((len(rows), 1), np.uint32)
        for down, across in ((0, 1), (2, 1), (1, 0), (1, 2)):
            counts = known[rows + down, columns + across, None]
            total += padded[rows + down, columns + across] * counts
            count += counts
        padded[rows + 1, columns + 1] = total // count
        known[rows + 1, columns + 1], hidden[rows, columns] = True, False
    return padded[1:-1, 1:-1]


def enlarged_alpha(alpha: np.ndarray, scale: int) -> np.ndarray:
    """Bicubic: a network would invent texture in it, and make what was opaque a little transparent."""
    height, width = alpha.shape
    result = np.empty((height * scale, width * scale), alpha.dtype)
    for top in range(0, height, _BAND):
        start = max(0, top - _BICUBIC_REACH)
        band = Image.fromarray(alpha[start : top + _BAND + _BICUBIC_REACH].astype(np.float32))
        large = np.asarray(band.resize((band.width * scale, band.height * scale), Image.Resampling.BICUBIC))
        kept = large[(top - start) * scale :][: _BAND * scale]
        result[top * scale : (top + _BAND) * scale] = np.rint(kept.clip(0, np.iinfo(alpha.dtype).max))
    return result
