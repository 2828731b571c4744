"""Keeps the grey parts of a picture grey. The built-in network draws coloured fringes on fine grey detail."""

from __future__ import annotations

import numpy as np

_MAX_SPREAD = 2.5 / 255  # Between the channels of a grey pixel, which lossy formats leave a little apart.
_COLOUR_REACH = 2  # Pixels over which a neighbour's colour rightly shows.


def without_tint(large: np.ndarray, small: np.ndarray) -> np.ndarray:
    """`large` takes the hue of `small` wherever that has no colour nearby. Both are [3, height, width]."""
    grey = np.ptp(small, axis=0) <= _MAX_SPREAD
    for lines in (grey, grey.T) * _COLOUR_REACH:
        pairs = lines[1:] & lines[:-1]
        lines[1:] = pairs
        lines[:-1] &= pairs
    if not grey.any():
        return large
    scale = large.shape[1] // small.shape[1]
    hue, grey = (each.repeat(scale, -1).repeat(scale, -2) for each in (small - small.mean(axis=0), grey))
    hue += large.mean(axis=0)
    return np.where(grey, hue, large)
