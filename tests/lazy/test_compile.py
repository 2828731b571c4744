import collections

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tallow
from tallow import nn


def counted(function, **options):
    calls = []

    def wrapped(*arguments, **keywords):
        calls.append(1)
        return function(*arguments, **keywords)

    return tallow.compile(wrapped, **options), calls


def test_one_trace_serves_every_size():
    function, calls = counted(lambda x, y: (x * 2 + y).flatten(), threads=1)
    for shape, other in [((2, 3), (2, 3)), ((5, 1), (5, 4)), ((1, 7), (1, 7)), ((0, 2), (1, 2))]:
        a, b = np.ones(shape, np.float32), np.full(other, 3, np.float32)
        assert_array_equal(function(tallow.tensor(a), b).numpy(), (a * 2 + b).ravel())
    assert len(calls) == 1


def test_a_function_that_reads_a_shape_is_traced_for_each_but_planned_once():
    function, calls = counted(lambda x: x / x.shape[0] + tallow.arange(len(x), dtype="float32"))
    plans = set()
    for size in (2, 4, 2, 8):
        assert_array_equal(function(tallow.ones(size)).numpy(), 1 / size + np.arange(size))
        plans.add(tallow.stats().plans)
    assert len(calls) == 3 and len(plans) == 1


def test_other_arguments_and_dtypes_are_told_apart():
    function, calls = counted(lambda x, scale=1: x * scale)
    x = tallow.tensor([2])
    results = [
        function(x, 1),
        function(x, 1.0),
        function(x, scale=-0.0),
        function(x, scale=0.0),
        function(x, 1),
    ]
    assert [repr(result.item()) for result in results] == ["2", "2.0", "-0.0", "0.0", "2"]
    assert function(tallow.tensor([2.0]), 1).dtype == np.float32 and len(calls) == 5


def test_nested_arguments_and_results():
    Pair = collections.namedtuple("Pair", "low high")

    @tallow.compile
    def function(pair, *, extra):
        total = pair.low + pair.high
        return {"sum": total, "all": Pair(total, extra["x"]), "constant": [tallow.ones(1), None, 3]}

    x = tallow.tensor([1.0])
    for other in (x, x * 5):
        result = function(Pair(x, other), extra={"x": other})
        assert result["sum"].item() == result["all"].low.item() == 1 + other.item()
        assert result["all"].high.item() == other.item()
        assert result["constant"][0].item() == 1 and result["constant"][1:] == [None, 3]


def test_results_are_lazy_and_chain():
    function, source = tallow.compile(lambda x: x + 1), np.zeros(2, np.float32)
    x = function(source)
    source[:] = 100
    assert not x.is_ready()
    for _ in range(1500):
        x = function(x)
    assert (x * 2).tolist() == [3002, 3002]
    assert tallow.compile(lambda x: function(function(x)))(x).tolist() == [1503, 1503]


def test_a_changed_module_is_traced_again():
    network = nn.Sequential(nn.Linear(3, 2), nn.LeakyReLU(0.5))
    fast, x = tallow.compile(network), tallow.ones(1, 3)
    assert_allclose(fast(x).numpy(), network(x).numpy())
    network.load_state_dict({"0.weight": -np.ones((2, 3), np.float32), "0.bias": np.zeros(2, np.float32)})
    assert fast(x).tolist() == [[-1.5, -1.5]]
    network[1].negative_slope = 2
    assert fast(x).tolist() == [[-6, -6]]


def test_so_is_one_whose_weights_were_only_read():
    layer = nn.Linear(3, 1)
    function, x = tallow.compile(lambda x: x @ layer.weight.T), tallow.ones(1, 3)
    for value in (1, 2):
        layer.weight = np.full((1, 3), value, np.float32)
        assert function(x).item() == 3 * value


def test_captured_tensors_are_computed_and_packed_once():
    weight = tallow.ones(30, 20) + tallow.tensor(1.0)
    function = tallow.compile(lambda x: x @ weight)
    before = tallow.stats().weights_packed
    for rows in (1, 2):
        assert function(tallow.ones(rows, 30)).tolist() == [[60] * 20] * rows
    assert weight.is_ready() and tallow.stats().weights_packed == before + 1


def test_weights_that_are_arguments_may_change():
    function, weight = tallow.compile(tallow.conv2d), np.ones((1, 1, 2, 2), np.float32)
    for value in (1, 2):
        weight[:] = value
        assert function(tallow.ones(1, 1, 2, 2), weight).item() == 4 * value


def test_random_numbers_stay_random():
    function, x = tallow.compile(lambda x: x + tallow.randn(1)), tallow.tensor([0.0])
    assert function(x).item() != function(x).item()


def test_a_method_can_be_compiled():
    class Scale(nn.Module):
        def __init__(self, factor):
            self.factor = factor

        @tallow.compile
        def forward(self, x):
            return x * self.factor

    double, triple, x = Scale(2), Scale(3), tallow.tensor([1.0])
    assert (double(x).item(), triple(x).item()) == (2, 3)
    double.factor = 4
    assert double(x).item() == 4


def test_a_bad_size_names_the_line_inside_the_function():
    def add(x, y):
        return x + y

    function = tallow.compile(add)
    function(tallow.ones(2), tallow.ones(2))
    with pytest.raises(tallow.ShapeError, match=r"can't broadcast \[2\] with \[3\]") as raised:
        function(tallow.ones(2), tallow.ones(3))
    assert raised.value.origin.line == add.__code__.co_firstlineno + 1


@pytest.mark.parametrize(
    "function, argument, message",
    [
        (lambda x: x if x.sum() > 0 else -x, tallow.ones(2), "has no value"),
        (lambda x: collections.UserList([x]), tallow.ones(2), "returned a UserList"),
        (lambda x: x, {1, 2}, "got a set"),
    ],
)
def test_what_can_not_be_traced_is_refused(function, argument, message):
    with pytest.raises(tallow.InputError, match=message):
        tallow.compile(function)(argument)


FACTOR = 2


def scaled_by_a_global(x):
    return x * FACTOR


def test_a_changed_global_is_noticed_through_calls(monkeypatch):
    class Scale(nn.Module):
        def forward(self, x):
            return scaled_by_a_global(x)

    functions = [tallow.compile(each) for each in (scaled_by_a_global, nn.Sequential(Scale()))]
    for factor in (2, 3):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        assert [function(tallow.ones(1)).item() for function in functions] == [factor] * 2


def test_so_is_a_variable_of_a_closure():
    function = tallow.compile(lambda x: x * factor)
    for value in (2, 3):
        for factor in (value, tallow.tensor([value * 2.0])):
            assert function(tallow.ones(1)).item() == float(factor)


class Plain:
    def __init__(self):
        self.factor = 2

    def __call__(self, x):
        return x * self.factor


def with_list():
    module = nn.Module()
    module.layers = [nn.LeakyReLU(-2)]
    return module


def tied():
    first, second = nn.Linear(1, 1), nn.Linear(1, 1)
    first.weight = second.weight = nn.Parameter([[2.0]])
    return first


CHANGES = {
    "list": (lambda: [2], lambda x, s: x * s[0], lambda s: s.__setitem__(0, 3)),
    "dict": (lambda: {"a": [2]}, lambda x, s: x * s["a"][-1], lambda s: s["a"].append(3)),
    "array": (lambda: np.float32([2]), lambda x, s: x * s, lambda s: s.fill(3)),
    "object": (Plain, lambda x, s: s(x), lambda s: setattr(s, "factor", 3)),
    "number in a module": (
        lambda: nn.ELU(2), lambda x, s: x * s.alpha, lambda s: setattr(s, "alpha", 3)
    ),
    "list in a module": (
        with_list, lambda x, s: s.layers[-1](-x), lambda s: s.layers.append(nn.LeakyReLU(-3))
    ),
    "deleted attribute": (
        lambda: nn.ELU(2), lambda x, s: x * getattr(s, "alpha", 3), lambda s: delattr(s, "alpha")
    ),
    "tied weight": (tied, lambda x, s: x * s.weight, lambda s: setattr(s, "weight", np.float32([[3]]))),
}  # fmt: skip


@pytest.mark.parametrize("make, use, change", CHANGES.values(), ids=CHANGES)
def test_so_is_whatever_else_the_function_reaches(make, use, change):
    state, x = make(), tallow.ones(1)
    function, calls = counted(lambda x: use(x, state))
    assert [function(x).item(), function(x).item()] == [2, 2]
    change(state)
    assert [function(x).item(), function(x).item()] == [3, 3] and len(calls) == 2


def test_so_is_an_object_among_the_arguments():
    function, state = tallow.compile(lambda x, state: state(x)), Plain()
    for state.factor in (2, 3):
        assert function(tallow.ones(1), state).item() == state.factor


def test_what_the_function_does_not_read_costs_no_trace():
    state = Plain()
    function, calls = counted(state)
    for state.other in range(3):
        function(tallow.ones(1))
    assert len(calls) == 1


def test_a_pytorch_tensor_is_data():
    source = pytest.importorskip("torch").zeros(1)
    function, calls = counted(lambda x: tallow.tensor(x) * 2)
    assert [function(source.add_(1)).item() for _ in range(3)] == [2, 4, 6] and len(calls) == 1


class Stateful(nn.Module):
    def __init__(self, update, read):
        self.update, self.read, self.state, self.traces = update, read, None, []

    def forward(self, x):
        self.traces.append(1)
        self.state = self.update(x, tallow.zeros(1) if self.state is None else self.state)
        return self.read(x, self.state)


def test_state_in_a_module_is_never_stale():
    x = tallow.ones(1)
    counter = tallow.compile(Stateful(lambda x, state: state + 1, lambda x, state: x * state))
    assert [counter(x).item() for _ in range(4)] == [1, 2, 3, 4]

    cache = tallow.compile(Stateful(lambda x, state: state + x, lambda x, state: state))
    assert cache(x).item() == 1
    with pytest.raises(tallow.InputError, match="pass state such as a cache in as an argument"):
        cache(x)

    for update in (lambda x, state: x * 2, lambda x, state: state):  # Only written, and written once.
        module = Stateful(update, lambda x, state: x + state)
        function = tallow.compile(module)
        assert len({function(x).item() for _ in range(5)}) == 1 and len(module.traces) == 2
