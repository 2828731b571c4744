"""Seeded damage to a model and its feeds. Each mutation edits a `Draft` in place."""

import contextlib
import functools
import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

SMALL = [-3, -2, -1, 0, 0, 1, 1, 2, 3, 4, 5, 7, 17]
LARGE = [255, 1000, 4097, 2**16, 2**20, 2**24 + 1, 2**31 - 1, 2**31, 2**32, 2**40, 2**62, 2**63 - 1]
FLOATS = [0.0, -0.0, -1.0, 0.5, 1e-8, 1e-45, 3.0, 1e4, 1e9, 3e38, -3e38, np.inf, -np.inf, np.nan]
TEXTS = [
    "",
    "NOTSET",
    "SAME_UPPER",
    "SAME_LOWER",
    "VALID",
    "linear",
    "cubic",
    "reflect",
    "max",
    "mean",
    "ii->i",
]
TEXTS += ["{0.__class__}", "%s%n", '"); import os #', "../x", "\0", "\N{SNOWMAN}\n"]
DTYPES = [1, 1, 2, 3, 5, 6, 7, 7, 8, 9, 10, 11, 13, 16, 17, 19, 22]


@dataclass
class Draft:
    rng: random.Random
    model: onnx.ModelProto
    feeds: dict
    others: list  # Models to take parts from.

    def pick(self, choices):
        return choices[self.rng.randrange(len(choices))] if len(choices) else None

    def integer(self):
        if self.rng.random() < 0.6:
            return self.pick(SMALL)
        return self.pick(LARGE) if self.rng.random() < 0.75 else -self.pick(LARGE) - 1

    def node(self):
        return self.pick(list(_nodes(self.model.graph))) or onnx.NodeProto()

    def tensor_feed(self):
        return self.pick([name for name, value in self.feeds.items() if isinstance(value, np.ndarray)])

    def replace_feed(self, name, array):
        """The declared type usually follows, so that the array gets past the first check."""
        self.feeds[name] = array
        for info in self.model.graph.input:
            if info.name == name and self.rng.random() < 0.95:
                code = 8 if array.dtype.kind in "OU" else helper.np_dtype_to_tensor_dtype(array.dtype)
                info.CopyFrom(helper.make_tensor_value_info(name, code, array.shape))


def _nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


@functools.cache
def _schemas():
    return {
        schema.name: schema for schema in onnx.defs.get_all_schemas() if schema.domain in ("", "ai.onnx.ml")
    }


def _scramble(d, attribute):
    if attribute.type == AttributeProto.INT:
        attribute.i = d.integer()
    elif attribute.type == AttributeProto.FLOAT:
        attribute.f = d.pick(FLOATS)
    elif attribute.type == AttributeProto.STRING:
        attribute.s = d.pick(TEXTS).encode()
    elif attribute.type == AttributeProto.STRINGS:
        place = d.rng.randrange(len(attribute.strings) + 1)
        choices = [*attribute.strings[:9], *(text.encode() for text in TEXTS[-3:])]
        strings = list(attribute.strings)
        strings[place : place + d.pick([0, 1, 1])] = d.pick([[], [d.pick(choices)], [d.pick(choices)]])
        attribute.strings[:] = strings
    elif attribute.type == AttributeProto.TENSOR:
        _scramble_tensor(d, attribute.t)
    elif attribute.type in (AttributeProto.INTS, AttributeProto.FLOATS):
        is_int = attribute.type == AttributeProto.INTS
        numbers = attribute.ints if is_int else attribute.floats
        if not numbers or d.rng.random() < 0.15:
            numbers[:] = [1] * d.pick([0, 1, 2, 2, 2, 3, 4, 4, 6])
        for _ in range(d.pick([1, 1, 2]) if numbers else 0):
            numbers[d.rng.randrange(len(numbers))] = d.integer() if is_int else d.pick(FLOATS)


def _scramble_tensor(d, tensor):
    choice = d.rng.randrange(6)
    if choice == 0:
        tensor.dims[:] = [*tensor.dims[1:], d.integer()]
    elif choice == 1:
        tensor.raw_data = tensor.raw_data[: d.rng.randrange(len(tensor.raw_data) + 1)]
    elif choice == 2:
        tensor.data_type = d.rng.randrange(31)
    else:
        tensor.CopyFrom(
            numpy_helper.from_array(_with_odd_values(d, numpy_helper.to_array(tensor)), tensor.name)
        )


def _with_odd_values(d, array):
    array = array.copy()
    for _ in range(d.pick([1, 1, 2, 5]) if array.size else 0):
        kind = array.dtype.kind
        value = d.pick(TEXTS) if kind in "OU" else d.integer() if kind in "iub" else d.pick(FLOATS)
        array.flat[d.rng.randrange(array.size)] = np.array(value).astype(array.dtype).item()
    return array


def change_attribute(d):
    node = d.node()
    _scramble(d, d.pick(node.attribute)) if node.attribute else add_attribute(d)


def add_attribute(d):
    node = d.node()
    known = _schemas()[node.op_type].attributes if node.op_type in _schemas() else {}
    if name := d.pick(sorted(set(known) - {each.name for each in node.attribute})):
        _scramble(d, node.attribute.add(name=name, type=int(known[name].type)))


def drop_attribute(d):
    if attributes := d.node().attribute:
        del attributes[d.rng.randrange(len(attributes))]


def change_values(d):
    names = [name for name, value in d.feeds.items() if isinstance(value, np.ndarray)]
    # Small tensors are the shapes, axes and indices.
    if name := d.pick([name for name in names if d.feeds[name].size <= 12] * 3 + names):
        d.feeds[name] = _with_odd_values(d, d.feeds[name])


def change_shape(d):
    if name := d.tensor_feed():
        shape = list(d.feeds[name].shape)
        place, size = d.rng.randrange(len(shape) + 1), d.pick([0, 1, 1, 2, 3, 5, 17, 33])
        shape[place : place + d.pick([0, 1, 1, 1, 1])] = d.pick([[], [size], [size], [size], [size]])
        d.replace_feed(name, np.resize(d.feeds[name], shape))


def change_one_size_everywhere(d):
    """Keeps the inputs in agreement, so that kernels see the new size."""
    arrays = {name: value for name, value in d.feeds.items() if isinstance(value, np.ndarray)}
    old, new = (
        d.pick([size for array in arrays.values() for size in array.shape]),
        d.pick([0, 0, 1, 1, 2, 7, 17]),
    )
    for name, array in arrays.items():
        if old in array.shape and array.size and array.dtype != np.int64:
            d.replace_feed(name, np.resize(array, [new if size == old else size for size in array.shape]))


def change_dtype(d):
    if name := d.tensor_feed():
        old, new = d.feeds[name].dtype, helper.tensor_dtype_to_np_dtype(d.pick(DTYPES))
        alike = [other for other, value in d.feeds.items() if getattr(value, "dtype", None) == old]
        for each in alike if d.rng.random() < 0.7 else [name]:
            array = d.feeds[each].astype(np.float32)
            d.replace_feed(each, array.astype(str).astype(object) if new.hasobject else array.astype(new))


def change_initializer(d):
    if tensor := d.pick(d.model.graph.initializer):
        _scramble_tensor(d, tensor)


def change_opset(d):
    d.pick(d.model.opset_import).version = d.rng.randrange(31)


def change_op(d):
    node = d.node()
    node.op_type = d.pick(sorted(_schemas()))
    node.domain = _schemas()[node.op_type].domain
    kept = [each for each in node.attribute if each.name in _schemas()[node.op_type].attributes]
    del node.attribute[:]
    node.attribute.extend(kept)


def rewire(d):
    node, graph = d.node(), d.model.graph
    names = [
        "",
        *(info.name for info in graph.input),
        *(name for each in _nodes(graph) for name in each.output),
    ]
    ends = node.input if d.rng.random() < 0.8 else node.output
    place = d.rng.randrange(len(ends) + 1)
    ends[:] = [
        *ends[:place],
        *d.pick([[], [d.pick(names)], [d.pick(names)]]),
        *ends[place + d.pick([0, 1, 1]) :],
    ]


def graft(d):
    """Feeds an output to another model, so that mutated sizes flow on through further ops."""
    encoded, feeds = d.pick(d.others)
    prefix = f"graft{d.rng.getrandbits(16)}/"
    other, graph = onnx.compose.add_prefix_graph(onnx.load_from_string(encoded).graph, prefix), d.model.graph
    joint = d.pick([*other.input[:1], *other.input[:1], *other.input])
    graph.node.append(helper.make_node("Identity", [d.pick(graph.output).name], [joint.name]))
    graph.node.extend(other.node)
    graph.initializer.extend(other.initializer)
    graph.input.extend(info for info in other.input if info.name != joint.name)
    if d.rng.random() < 0.7:
        del graph.output[:]
    graph.output.extend(other.output)
    d.feeds.update({prefix + name: value for name, value in feeds.items() if prefix + name != joint.name})


def make_constant(d):
    names = [name for name, value in d.feeds.items() if isinstance(value, np.ndarray)]
    for name in names[d.pick([0, 1, 1, 1]) :]:
        d.model.graph.initializer.append(numpy_helper.from_array(d.feeds.pop(name), name))


def make_dynamic(d):
    for info in d.model.graph.input:
        for axis, size in enumerate(info.type.tensor_type.shape.dim):
            if d.rng.random() < 0.7:
                size.dim_param = d.pick([f"size{size.dim_value}", f"axis{axis}", "?", d.pick(TEXTS)])


def damage_bytes(rng, encoded):
    data = bytearray(encoded)
    if rng.random() < 0.2:
        return bytes(data[: rng.randrange(len(data))])
    for _ in range(rng.choice([1, 1, 2, 4])):
        place = rng.randrange(len(data))
        data[place] = rng.choice(
            [0, 1, 127, 128, 255, data[place] ^ 1 << rng.randrange(8), rng.randrange(256)]
        )
    return bytes(data)


ON_FEEDS = [change_values] * 5 + [change_shape] * 3 + [change_one_size_everywhere] * 3
ON_MODELS = [change_attribute] * 4 + [add_attribute] * 3 + [change_dtype, graft] * 2
ON_MODELS += [drop_attribute, change_initializer, change_opset, change_op, rewire]


def _attempt(mutation, draft):
    # An earlier mutation may have left nothing that this one can work on.
    with (
        np.errstate(all="ignore"),
        contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, NotImplementedError),
    ):
        mutation(draft)


def mutated(number, seeds):
    """Case `number`: a model's bytes, the feeds for two calls, and what was done. `seeds` are by op."""
    rng = random.Random(number)
    name, encoded, feeds = rng.choice(rng.choice(seeds))
    others = [rng.choice(rng.choice(seeds))[1:] for _ in range(2)]
    draft = Draft(rng, onnx.load_from_string(encoded), dict(feeds), others)
    steps = rng.choices(ON_FEEDS + ON_MODELS, k=rng.choice([1, 1, 1, 2, 2, 3]))
    steps += [
        step
        for step, odds in ((make_constant, 0.4), (change_initializer, 0.1), (make_dynamic, 0.5))
        if rng.random() < odds
    ]
    for step in steps:
        _attempt(step, draft)
    encoded, calls, story = (
        draft.model.SerializeToString(),
        [dict(draft.feeds)],
        [step.__name__ for step in steps],
    )
    if rng.random() < 0.1:
        encoded, story = damage_bytes(rng, encoded), [*story, "damage_bytes"]
    _attempt(rng.choice(ON_FEEDS), draft)
    return encoded, [*calls, draft.feeds], f"{name} after {', '.join(story)}"
