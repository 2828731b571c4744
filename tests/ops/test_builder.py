import numpy as np

from tallow.ir.guards import SizeFacts
from tallow.ir.sizes import variable
from tallow.ir.types import FLOAT32, TensorType
from tallow.ops.builder import Deferred, GraphBuilder, constant
from tallow.ops.compose.arithmetic import elementwise, reduce
from tallow.ops.host import HostOp
from tallow.ops.interpreter import interpret

N = variable("n")


def test_constants_fold_and_large_ones_are_computed_on_demand():
    g = GraphBuilder(SizeFacts())
    small, large = (elementwise(g, "neg", constant(np.ones(size))) for size in (10, 10**5))
    assert not g.nodes and not isinstance(small.source, Deferred) and isinstance(large.source, Deferred)
    assert (small.data.sum(), large.data.sum()) == (-10, -(10**5))


def test_the_folding_budget_grows_with_the_weights_given():
    g, weight = GraphBuilder(SizeFacts()), np.broadcast_to(np.float16(1), (2**13, 2**13))
    assert all(g.transpose(g.cast(constant(weight), FLOAT32), (1, 0)).is_constant for _ in range(20))


def test_what_is_impure_or_far_larger_than_its_inputs_is_left_to_run_time():
    g = GraphBuilder(SizeFacts())
    assert not g.expand(constant(1.0), (2**15, 2**15)).is_constant
    assert not g.apply(HostOp("noise", np.random.rand, (TensorType(FLOAT32, ()),), pure=False)).is_constant


def test_arithmetic_on_a_shape_stays_symbolic():
    g = GraphBuilder(SizeFacts({N: 5}))
    x = g.input("x", TensorType(FLOAT32, (N, 6)))
    half = elementwise(g, "div", reduce(g, "prod", g.sizes(x.shape), [0]), constant(2))
    assert half.elements.tolist() == [N * 3]
    assert interpret(g.finish([half]), [np.zeros((7, 6), np.float32)])[0].tolist() == [21]
