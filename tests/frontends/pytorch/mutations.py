"""Damaged and hostile .pt2 archives, for the fuzzer. Only making the seeds needs torch."""

import copy
import json
import random

import numpy as np

from frontends.pytorch.archives import parts_of, saved, zipped
from tallow.frontends.pytorch.registry import all_importers

NUMBERS = [-(2**63), -(2**31), -7, -2, -1, 0, 1, 2, 3, 5, 8, 255, 2**16, 2**31, 2**40, 2**63 - 1, 2**70]
ODDITIES = [None, True, 0.5, float("nan"), 1e300, "", "s0", "9 ** 9 ** 9", "Symbol(1)", [], {}, [[]]]


class Seeds(list):
    """Each is an archive's parts, and its feeds."""


def make_seeds(most=None):
    import torch
    import torch.nn.functional as F

    from frontends.pytorch.programs import PROGRAMS, Calling, pair

    class Layers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.up = torch.nn.Conv2d(1, 4, 3, padding=1), torch.nn.ConvTranspose2d(4, 2, 2, 2)
            self.norm, self.table = torch.nn.BatchNorm2d(4), torch.nn.Embedding(2, 6)
            self.gru = torch.nn.GRU(6, 3)

        def forward(self, x, y):
            image = F.max_pool2d(self.norm(self.conv(x[None, None])), 3, 1, 1)
            image = F.interpolate(
                F.pad(self.up(image), (1, 1, 0, 0), "reflect"), scale_factor=1.5, mode="bilinear"
            )
            words = F.layer_norm(self.table((y > 0).long()), (6,))
            attended = F.scaled_dot_product_attention(words, words, words, is_causal=True)
            rest = (
                F.unfold(image, 2).cumsum(1),
                x.topk(2)[1],
                x.roll(1, 1).repeat(1, 2),
                self.gru(words[0])[0],
            )
            return F.adaptive_avg_pool2d(image, 2), attended.flatten(1).softmax(1), *rest

    feeds = {name: x.numpy() for name, x in zip("xy", pair(4), strict=True)}
    layers, programs = (
        parts_of(saved(Layers().eval(), *pair(4))),
        PROGRAMS[:: len(PROGRAMS) // most if most else 1],
    )
    others = [parts_of(saved(Calling(function), *pair(4))) for function in programs]
    return Seeds((parts, feeds) for parts in [*[layers] * len(others), *others])


def _places(tree, found):
    for key in range(len(tree)) if isinstance(tree, list) else tree if isinstance(tree, dict) else ():
        if key not in ("metadata", "device", "kind", "requires_grad"):
            found.append((tree, key))
            _places(tree[key], found)
    return found


def _change(rng, tree):
    places = _places(tree, [])
    if rng.random() < 0.7:  # Arguments matter most.
        places = [
            place for holder, key in places if key == "arg" for place in _places(holder[key], [])
        ] or places
        places = [
            (holder, key) for holder, key in places if not isinstance(holder[key], list | dict)
        ] or places
    if rng.random() < 0.2 and (nodes := [holder for holder, key in _places(tree, []) if key == "target"]):
        rng.choice(nodes)["target"] = "torch.ops." + (op := rng.choice(list(all_importers())))
        return f"an op became {op}"
    holder, key = rng.choice(places)
    old, chance = holder[key], rng.random()
    if chance < 0.07:
        del holder[key]
        return f"{key} was dropped"
    if chance < 0.14:
        holder[key] = rng.choice(ODDITIES)
    elif type(old) is int:
        holder[key] = rng.choice(NUMBERS)
    elif type(old) is bool:
        holder[key] = not old
    else:
        holder[key] = copy.deepcopy(rng.choice([other[name] for other, name in places if name == key]))
    return f"{key} became {holder[key]!r:.80}"


def mutated(number, seeds):
    """Case `number`: an archive's bytes, the feeds for two calls, and what was done."""
    rng = random.Random(number)
    parts, feeds = rng.choice(seeds)
    name = "models/model.json" if rng.random() < 0.9 else "data/weights/model_weights_config.json"
    tree = json.loads(parts[name])
    story = [_change(rng, tree) for _ in range(rng.choice([1, 1, 2, 3])) if tree]
    archive = bytearray(zipped(parts | {name: json.dumps(tree)}))
    if rng.random() < 0.1:
        story.append("damage_bytes")
        archive[rng.choice([rng.randrange(len(archive)), -rng.randrange(1, 800)])] = rng.randrange(256)
    rows = rng.choice([0, 1, 2, 9])
    return (
        bytes(archive),
        [feeds, {key: np.resize(x, (rows, 6)) for key, x in feeds.items()}],
        ", ".join(story),
    )
