import itertools
import operator
import random

import pytest

from tallow.errors import ShapeError
from tallow.ir import sizes
from tallow.ir.guards import NeedsSizes, SizeFacts, at_least, equal
from tallow.ir.size_program import compile_sizes

H, W, OFFSET = sizes.variable("h"), sizes.variable("w"), sizes.variable("offset", natural=False)
OPERATIONS = [(op, op) for op in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)]
OPERATIONS += [(sizes.minimum, min), (sizes.maximum, max)]


def expression(rng, depth):
    """A symbolic size, and the same as a function of plain ints."""
    if depth == 0 or rng.random() < 0.15:
        index, number = rng.randrange(5), rng.choice([-4, -1, 1, 2, 3, 6])
        return (
            ([H, W, OFFSET][index], lambda *values: values[index])
            if index < 3
            else (number, lambda *_: number)
        )
    (symbolic, plain), (a, left), (b, right) = (
        rng.choice(OPERATIONS),
        expression(rng, depth - 1),
        expression(rng, depth - 1),
    )
    return symbolic(a, b), lambda *values: plain(left(*values), right(*values))


def test_simplifying_keeps_the_value_and_sign_claims_hold():
    rng, compared = random.Random(0), 0
    for _ in range(600):
        try:
            size, plain = expression(rng, 3)
        except ZeroDivisionError:
            continue
        compiled = compile_sizes([H, W, OFFSET], [size])
        for values in itertools.product([0, 1, 13], [0, 7], [-5, 2]):
            try:
                wanted = plain(*values)
            except ZeroDivisionError:
                continue
            assert compiled(*values) == [wanted], size
            assert sizes.evaluator(dict(zip([H, W, OFFSET], values, strict=True)))(size) == wanted
            assert wanted >= 0 or not sizes.is_natural(size)
            compared += 1
    assert compared > 4000


def test_sizes_that_were_reached_in_different_ways_are_identical():
    assert (H + 1) * (W + 2) - 2 is H * W + W + H * 2
    assert H // 2 // 4 is H // 8
    assert H * W * 6 // (W * 3) is H * 2
    assert (H * 2 + 1) // 2 is H


@pytest.mark.parametrize(
    "grow", [lambda x: x * x, lambda x: x * 2**62, lambda x: sizes.maximum(x - 1, W), lambda x: x * x // 3]
)
def test_growth_is_bounded(grow):
    size = H + W
    with pytest.raises(sizes.TooIntricate):
        for _ in range(200):
            size = grow(size)
    assert len(repr(size)) < 10**5


def test_a_failed_assumption_asks_for_another_graph_and_a_failed_requirement_is_an_error():
    facts = SizeFacts({H: 8, W: 8})
    assert facts.decide(at_least(H, 4))
    facts.require(equal(H, W), "{} is not square", (H, W))
    check = facts.checker([H, W])
    assert check(5, 5) and not check(3, 9)
    with pytest.raises(ShapeError, match=r"\[5, 6\] is not square"):
        check(5, 6)


def test_guessed_sizes_prove_no_error_and_fix_nothing():
    facts = SizeFacts({H: 8}, guessed=True)
    facts.require(equal(H, 3), "not three")
    with pytest.raises(NeedsSizes):
        facts.concrete(H)
