"""One-node models of the ai.onnx.ml domain, and comparisons that know maps."""

import numpy as np
from onnx import helper

from frontends.onnx.models import assert_same, on_onnxruntime, on_tallow, one_node
from tallow.frontends.onnx.registry import ML


def strings(*rows):
    return np.array(rows, object)


def ml_node(op, *inputs, domain=ML, opset=3, **options):
    """A model and its feeds. An input may be a dict of NumPy scalars or strings."""
    stand_ins = [np.float32(0) if isinstance(x, dict) else x for x in inputs]
    model, feeds = one_node(op, stand_ins, **{"fed": len(inputs), **options})
    model.graph.node[0].domain = domain
    model.opset_import.add(domain=domain, version=opset if domain == ML else 1)
    for info, x in zip(model.graph.input, inputs, strict=False):
        if isinstance(x, dict):
            key, value = (_code(each) for each in next(iter(x.items())))
            info.type.CopyFrom(helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, [])))
            feeds[info.name] = {key: np.asarray(value).item() for key, value in x.items()}
    return model, feeds


def _code(entry):
    return helper.np_dtype_to_tensor_dtype(np.dtype(object if isinstance(entry, str) else type(entry)))


def _as_table(output):
    if not isinstance(output, list):
        return output
    assert all(type(row) is dict for row in output)
    keys = sorted(output[0]) if output else []
    assert all(sorted(row) == keys for row in output)
    return [np.array(keys, object), np.array([[row[key] for key in keys] for row in output], float)]


def assert_same_outputs(got, wanted, tolerance=1e-5):
    assert_same(list(map(_as_table, got)), list(map(_as_table, wanted)), tolerance)


def ml_run(op, *inputs, **options):
    return on_tallow(*ml_node(op, *inputs, **options))


def ml_agree(op, *inputs, oracle=on_onnxruntime, tolerance=1e-5, **options):
    """With the inputs' sizes symbolic, and with them fixed."""
    wanted = oracle(*ml_node(op, *inputs, **options)) if callable(oracle) else oracle
    for dynamic in (True, False):
        assert_same_outputs(ml_run(op, *inputs, dynamic=dynamic, **options), wanted, tolerance)
