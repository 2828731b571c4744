"""Seeded weights in any storage format."""

import numpy as np

from tallow.ir.storage import Plain


def random_rows(stored, rows, depth, seed=0):
    """uint8 [rows, bytes] with every bit pattern in its integers, and scales of either sign near 0.01."""
    rng = np.random.default_rng([seed, rows, depth])
    if isinstance(stored, Plain):
        values = rng.standard_normal((rows, depth), np.float32)
        is_bfloat = stored.name == "bfloat16"
        return ((values.view("u4") >> 16).astype("u2") if is_bfloat else values.astype(stored.name)).view(
            np.uint8
        )
    blocks = rng.integers(0, 256, (rows * -(-depth // stored.length), stored.size), np.uint8)
    for field in filter(None, (stored.scale, stored.minimum, stored.zero_point)):
        shape = len(blocks), field.count
        values = rng.uniform(0.005, 0.02, shape) * rng.choice([-1, 1], shape)
        if field is stored.zero_point:
            values = rng.integers(0, 2**stored.codes.bits, shape)
        own = values.astype(f"f{field.size}").view(np.uint8)
        blocks[:, field.offset : field.offset + own.shape[1]] = own
    return blocks.reshape(rows, stored.row_bytes(depth))
