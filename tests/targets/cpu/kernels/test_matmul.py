import pytest
from kernel_checks import Check, every_isa, whole

from tallow.driver import trace
from tallow.ops.builder import constant
from tallow.ops.compose.arithmetic import add, swap_last
from tallow.ops.linear import MatMul


@every_isa
@pytest.mark.parametrize("depth, columns", [(1, 5), (7, 33), (0, 17), (131, 48), (1201, 67)])
def test_fixed_weights_at_every_height(isa, depth, columns):
    def build(g, x):
        return add(g, g.apply(MatMul(), x, constant(whole(depth, columns))), constant(whole(columns)))

    check = Check(build, ("m", depth), isa=isa)
    for rows in (*range(19), 257, 601):
        check.at(m=rows)
    assert check.algorithms == {"packed matmul"}


@every_isa
def test_both_sides_arrive_with_the_call(isa):
    check = Check(lambda g, a, b: g.apply(MatMul(), a, b), ("b", "m", "k"), ("b", "k", "n"), isa=isa)
    for index, columns in enumerate((0, *range(1, 19), 31, 32, 33, 63, 64, 65, 129)):
        check.at(b=1 + index % 3, m=1 + index % 13, k=index % 11, n=columns)


@every_isa
def test_transposed_and_broadcast_sides(isa):
    def build(g, a, b):
        return g.apply(MatMul(), g.transpose(a, (0, 1, 3, 2)), g.transpose(b, (0, 1, 3, 2)))

    check = Check(build, (2, 1, "k", "m"), (1, 3, "n", "k"), isa=isa)
    for m, k, n in [(1, 1, 1), (7, 7, 7), (13, 37, 67), (67, 5, 3)]:
        check.at(m=m, k=k, n=n)


@every_isa
@pytest.mark.parametrize("shape", [(1, 1), ("m", 1), ("m", 67)], ids=str)
def test_each_way_that_an_operand_repeats(isa, shape):
    def build(g, x, operand):
        return add(g, g.apply(MatMul(), x, constant(whole(5, 67))), operand)

    check = Check(build, ("m", 5), shape, isa=isa).at(m=13).at(m=2)
    assert check.algorithms == {"packed matmul"}


@every_isa
@pytest.mark.parametrize("is_column", [True, False], ids=["by a column", "a row by"])
def test_a_matrix_and_a_vector_are_read_in_place(isa, is_column):
    def build(g, matrix, vector, operand):
        sides = (matrix, swap_last(g, vector)) if is_column else (vector, swap_last(g, matrix))
        return add(g, g.apply(MatMul(), *sides), swap_last(g, operand) if is_column else operand)

    check = Check(build, ("b", "m", "k"), (1, 1, "k"), ("b", 1, "m"), isa=isa)
    for index, rows in enumerate((*range(19), 1301)):
        check.at(b=1 + index % 2, m=rows, k=7 * index % 37)
    assert check.algorithms == {"matrix by vector"}


@every_isa
def test_a_transposed_batch_is_one_product(isa):
    """Else the weights would be read again for each time step of a sequence."""

    def build(g, x, residual):
        y = g.apply(MatMul(), g.transpose(x, (1, 0, 2)), constant(whole(1, 64, 67)))
        return add(g, y, g.transpose(residual, (1, 0, 2)))

    check = Check(build, ("b", "t", 64), ("b", "t", 67), isa=isa).at(b=3, t=5).at(b=0, t=2)
    steps = []
    with trace.listening(lambda span: steps.append(span.detail)):
        check.runners[0].run(whole(1, 200, 64), whole(1, 200, 67))
    products = [step for step in steps if isinstance(step, trace.StepReport) and "matmul" in step.algorithm]
    assert [step.jobs for step in products] == [1]
