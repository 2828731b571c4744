import numpy as np
import pytest

from tallow.ir.formula import Formula, scalar, where
from tallow.ir.types import FLOAT32, INT32


def test_a_formula_shares_equal_work_and_can_be_inlined():
    inner = Formula.trace(lambda x, y: (x + y) * (x + y), [FLOAT32] * 2)
    assert [step.op for step in inner.instructions] == ["add", "mul"]
    outer = Formula.trace(lambda x: where(x < 0, inner.inline(x, x.constant(1)), x).cast(INT32), [FLOAT32])
    assert outer.evaluate(np.float32([-4, 2.5])).tolist() == [9, 2]


def test_literals_are_compared_by_their_bits():
    def times(number):
        return Formula.trace(lambda x: x * number, [FLOAT32])

    assert times(0.0) != times(-0.0)
    assert times(np.nan) == times(np.nan)


def test_operands_share_a_dtype():
    with pytest.raises(TypeError, match="float32, int32"):
        Formula.trace(lambda x, y: x + y, [FLOAT32, INT32])


@pytest.mark.parametrize(
    "op, wanted", [("div", [-3, -3, 0]), ("mod", [1, -1, 0]), ("fmod", [-1, 1, 0]), ("pow", [49, 0, 1])]
)
def test_integer_operations_on_negatives_and_zero(op, wanted):
    formula = Formula.trace(lambda a, b: scalar(op, a, b), [INT32] * 2)
    assert formula.evaluate(np.int32([-7, 7, 5]), np.int32([2, -2, 0])).tolist() == wanted
