"""Cuts a failing case down to the few nodes that matter."""

import contextlib

import numpy as np

import tallow
from random_graphs.comparing import OracleRefused, compare, references


def _smaller(case):
    for node in case.nodes:
        for name in node.output:
            if case.outputs != [name]:
                yield case._replace(outputs=[name])
    if len(case.outputs) > 2:
        for name in case.outputs:
            yield case._replace(outputs=[other for other in case.outputs if other != name])
    for node in reversed(case.nodes):
        if set(node.output).isdisjoint(case.outputs):
            with contextlib.suppress(tallow.TallowError):
                yield _fed(case, list(node.output))


def _fed(case, names):
    """With what a node computed turned into inputs."""
    values = references(case._replace(outputs=names).pruned())
    feeds = [
        old | {name: np.array(new[name]) for name in names}
        for old, new in zip(case.feeds, values, strict=True)
    ]
    return case._replace(feeds=feeds)


def shrink(case, difference, setup):
    """The smallest case found that fails in the same way, and how it fails."""
    for candidate in _smaller(case):
        candidate = candidate.pruned()
        if (len(candidate.nodes), len(candidate.outputs)) < (len(case.nodes), len(case.outputs)):
            with contextlib.suppress(OracleRefused):
                found = compare(candidate, setup)
                if found and found.kind == difference.kind:
                    return shrink(candidate, found, setup)
    return case, difference
