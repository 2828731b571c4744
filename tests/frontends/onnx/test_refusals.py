"""What can't be run is refused by name, and what a hostile file asks for is refused before it is done."""

import numpy as np
import pytest
from onnx import helper

import tallow
from frontends.onnx.models import (
    assert_same,
    floats,
    ints,
    load,
    on_reference,
    on_tallow,
    one_node,
    parsed,
    run,
)
from tallow.formats import protobuf
from tallow.frontends.common import limits
from tallow.frontends.onnx import open_program

SIGNATURE = "(float[n] x) => (float[n] y)"


def test_everything_unsupported_is_listed_at_once_with_node_names():
    model = parsed(
        """(float[n] x, bool c) => (float[n] y) {
            ["first"] a = Unheard(x)
            ["second"] b = Unheard(a)
            ["third"] d = Relu <leak = 2> (b)
            ["fourth"] e = Gelu <approximate = "cubic"> (d)
            y = If(c) <then_branch = t () => (p) { ["inner"] p = local.Absent(e) },
                       else_branch = f () => (e) {}>
        }"""
    )
    with pytest.raises(tallow.ModelError) as caught:
        load(model)
    for part in [
        "Unheard, at 'first', 'second'",
        "'leak' is not supported, at 'third'",
        "'cubic'",
        "local.Absent, at 'inner'",
    ]:
        assert part in str(caught.value)


@pytest.mark.parametrize(
    "body, message",
    [
        ("y = Add(x, z) z = Relu(y)", "cycle"),
        ("y = Add(x, y)", "cycle"),
        ("y = Add(x, ghost)", "'ghost'"),
        ("z = Relu(x)", "output 'y'"),
        ("y = Relu(x) y = Neg(x)", "more than once"),
        ("y = Add(x)", "missing"),
        ("y = Relu(x, x)", "2 inputs"),
        ("y, z = Relu(x)", "2 outputs"),
        ("y = Softmax <axis = 1> (x)", "no axis 1"),
        ("y = Softmax <axis = 1.5> (x)", "axis=1.5"),
        ("y = Cast <to = 14> (x)", "complex64"),
        ("i = Cast <to = 7> (x) y = Softmax(i)", "Softmax.*can't take int64"),
        ("s = Cast <to = 19> (x) y = Relu(s)", "Relu.*can't take float8_e5m2"),
        ("i = Cast <to = 7> (x) y = Add(x, i)", "float32, int64"),
    ],
)
def test_a_malformed_graph_is_refused_at_load(body, message):
    with pytest.raises(tallow.TallowError, match=message):
        load(parsed(f"{SIGNATURE} {{ {body} }}", 21))


def test_an_opset_from_the_future_is_refused():
    with pytest.raises(tallow.ModelError, match="opset 99"):
        load(parsed(f"{SIGNATURE} {{ y = Relu(x) }}", 99))


def test_names_are_only_data():
    name = '"); raise SystemExit # {0.__class__} %s\n@x = '
    model, _ = one_node("Reshape", [floats(4), ints(2, 2)])
    model.graph.node[0].name = model.graph.node[0].input[0] = model.graph.input[0].name = name
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    assert_same(on_tallow(model, {name: floats(4)}), [floats(4).reshape(2, 2)])
    with pytest.raises(tallow.ShapeError, match=r"SystemExit.*can't reshape \[5\]"):
        on_tallow(model, {name: floats(5)})


def function(name, body):
    return f'<domain: "local", opset_import: ["": 18, "local": 1]> {name} (x) => (y) {{ {body} }}'


def test_functions_that_multiply_or_recur_are_refused_before_they_are_expanded():
    doubling = [function(f"F{i}", f"t = local.F{i + 1}(x) y = local.F{i + 1}(t)") for i in range(40)]
    with pytest.raises(tallow.ModelError, match="too many nodes"):
        load(
            parsed(f"{SIGNATURE} {{ y = local.F0(x) }} {' '.join(doubling)} {function('F40', 'y = Neg(x)')}")
        )
    with pytest.raises(tallow.ModelError, match="call themselves"):
        load(parsed(f"{SIGNATURE} {{ y = local.F(x) }} {function('F', 'y = local.F(x)')}"))


def field(number, payload):
    length, size = b"", len(payload)
    while size > 127:
        length, size = length + bytes([size & 127 | 128]), size >> 7
    return bytes([number << 3 | 2]) + length + bytes([size]) + payload


def test_deep_subgraphs_and_floods_of_nodes_are_refused():
    nested = b""
    for _ in range(2000):
        nested = field(1, field(5, field(1, b"body") + field(6, nested)))
    for graph, message in [
        (nested, "nested too deeply"),
        (field(1, b"") * (limits.MAX_NODES + 1), "too many nodes"),
        (b"\x18\x01" * (protobuf.MAX_REPEATS + 1), "repeats too often"),
    ]:
        with pytest.raises(tallow.ModelError, match=message):
            load(b"\x08\x08" + field(7, graph) + field(8, b"\x10\x12"))


HUGE = [
    ("ConstantOfShape", [ints(2**20, 2**20)], {}),
    ("Expand", [floats(1), ints(2**62, 2**62)], {}),
    ("Expand", [floats(0, 1, 1), ints(0, 2**62, 2**62)], {}),
    ("Tile", [floats(3), ints(2**62)], {}),
    ("Range", [np.int64(0), np.int64(2**62), np.int64(1)], {}),
    ("Range", [np.float32(0), np.float32(1), np.float32(1e-30)], {}),
    ("Pad", [floats(3), ints(2**63 - 1, 2**63 - 1)], {}),
    ("Resize", [floats(3), None, np.float32([1e15])], {}),
    ("OneHot", [ints(0), np.int64(2**50), floats(2)], {}),
    ("MaxPool", [floats(1, 1, 3)], {"kernel_shape": [2**40], "pads": [2**39, 2**39]}),
    ("HannWindow", [np.int64(2**30)], {}),
]


@pytest.mark.parametrize("op, inputs, attributes", HUGE, ids=[case[0] for case in HUGE])
@pytest.mark.parametrize("fed", [0, 1, 9])
def test_huge_sizes_are_refused_whether_they_are_constants_or_fed(op, inputs, attributes, fed):
    with pytest.raises(tallow.TallowError):
        run(op, *inputs, fed=fed, **attributes)


def test_work_on_a_huge_view_is_refused():
    model = parsed(
        "(float[1] x, int64[2] s) => (float y) { e = Expand(x, s) y = ReduceSum <keepdims = 0> (e) }"
    )
    with pytest.raises(tallow.TallowError, match="limit"):
        load(model).run({"x": floats(1), "s": ints(2**25, 2**25)})


@pytest.mark.parametrize(
    "op, inputs, attributes",
    [
        ("AveragePool", [np.zeros((1, 1, 3, 3))], {"kernel_shape": [4000] * 2, "pads": [1999] * 4}),
        ("MatMul", [np.broadcast_to(np.int32(1), (3000, 3000))] * 2, {}),
        ("NonMaxSuppression", [floats(1, 10**5, 4), floats(1, 1, 10**5), ints(10**5), np.float32([1])], {}),
    ],
    ids=["pool", "matmul", "suppression"],
)
def test_a_timeout_stops_a_long_host_step(op, inputs, attributes):
    model, feeds = one_node(op, inputs, fed=4, **attributes)
    with pytest.raises(tallow.TimedOutError):
        load(model).run(feeds, timeout=0.3)


def chain(first, link, count, last, opset=18):
    links = " ".join(link.format(a=f"v{i}", b=f"v{i + 1}", i=i) for i in range(count))
    return parsed(
        f"(float[n] x) => (y) {{ {first} {links} y = {last.format(f'v{count}')} }}",
        opset,
        one=ints(1),
        three=ints(3),
    )


@pytest.mark.parametrize(
    "link, count",
    [
        ("t{i} = Sub({a}, one) {b} = Mul(t{i}, t{i})", 60),
        ("t{i} = Mul({a}, {a}) u{i} = Div(t{i}, three) {b} = Add(u{i}, one)", 60),
        ("t{i} = Mul({a}, three) u{i} = Mod(t{i}, v0) {b} = Max(u{i}, {a})", 400),
    ],
)
def test_size_arithmetic_that_would_blow_up_is_left_to_run_time(link, count):
    model, feeds = chain("v0 = Shape(x)", link, count, "Identity({})"), {"x": floats(2)}
    assert_same(on_tallow(model, feeds), on_reference(model, feeds))


def test_size_arithmetic_that_overflows_wraps():
    model = chain("v0 = Shape(x)", "{b} = Mul({a}, {a})", 4, "Identity({})")
    assert_same(on_tallow(model, {"x": floats(100)}), [ints(100) ** 16])


def test_shapes_too_intricate_to_follow_get_a_graph_for_each_size():
    link = '{b} = MaxPool <kernel_shape = [2], strides = [2], auto_pad = "SAME_UPPER"> ({a})'
    model = load(chain("v0 = Unsqueeze <axes = [0, 1]> (x)", link, 100, "Identity({})", 12))
    for size in (9, 4):
        assert model.run({"x": floats(size)})["y"].item() == floats(size).max()


def test_folding_stops_at_its_budget():
    """Each Concat doubles a constant, up to 32 GB."""
    model = chain("v0 = Identity(one)", "{b} = Concat <axis = 0> ({a}, {a})", 32, "ReduceSum({})")
    graph = open_program(model).guess().graph
    folded = [value for node in graph.nodes for value in node.inputs if value.is_constant]
    assert 2**16 < max(value.type.size for value in folded) <= 2**26


def test_a_node_from_a_function_is_named_by_its_path():
    model = parsed(f'{SIGNATURE} {{ ["outer"] y = local.F(x) }} {function("F", "y = Transpose(x)")}')
    model.functions[0].node[0].name = "inner"
    model.functions[0].node[0].attribute.append(helper.make_attribute("perm", [1]))
    with pytest.raises(tallow.TallowError, match="'outer/inner'"):
        load(model)
