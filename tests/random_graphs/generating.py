"""From a seed to a case."""

import contextlib

from random_graphs import arithmetic, layers, movement, sequences
from random_graphs.drafts import Draft, Unsuitable


def generate(seed):
    g = Draft(seed)
    rules = [
        *g.favourites("arithmetic", arithmetic.RULES, 3),
        *g.favourites("movement", movement.RULES, 5),
        *g.favourites("layers", layers.RULES, 2),
        *g.favourites("sequences", sequences.RULES, 1),
    ]
    wanted, attempts = g.randint(3, 12), 0
    while len(g.case.nodes) < wanted or not g.results():
        attempts += 1
        with contextlib.suppress(Unsuitable):
            if attempts % 20 == 0:  # Nothing at hand suits the theme.
                g.fresh()
                arithmetic.binary(g)
            g.choice(rules)(g)
    return g.finish()
