"""Reads what `torch.export.save` wrote, without torch. Its pickles are never opened."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from tallow.errors import ModelError, Origin, over_limit
from tallow.formats import mapped_files
from tallow.formats.mapped_files import Malformed, naturals, shown
from tallow.formats.zip_members import ZipMembers
from tallow.frontends.common.limits import MAX_NESTING, MAX_NODES, check_shape
from tallow.frontends.common.steps import unique_name
from tallow.frontends.onnx.metadata import Metadata
from tallow.frontends.pytorch.aten import (
    AtenGraph,
    AtenModel,
    Meta,
    Node,
    Ref,
    dtype_named,
    memory_order,
    origin_of,
)
from tallow.frontends.pytorch.exports import Export, functional_model
from tallow.frontends.pytorch.registry import as_view, find_importer, out_of_place
from tallow.frontends.pytorch.size_conditions import Input
from tallow.ir.types import BOOL, FLOAT64, INT64

SCHEMA_MAJOR, NEWEST_MINOR = 8, 20
MAX_JSON_BYTES = 1 << 29
_SAVE_AGAIN = "export the module again, and save it with torch.export.save of PyTorch 2.9 or newer"

_DTYPE_NAMES = "uint8 int8 int16 int32 int64 float16 float32 float64 ? complex64 complex128 bool bfloat16"
_DTYPES = dict(enumerate(_DTYPE_NAMES.split(), 1)) | {28: "uint16", 34: "uint32", 35: "uint64"}
_STRIDED = 7
_NUMBERS = {"as_sym_int": INT64, "as_sym_float": FLOAT64, "as_sym_bool": BOOL}
_LITERALS: dict[str, Any] = {"as_int": int, "as_bool": bool, "as_string": str}
_SCALAR_MODULES = ("_operator", "math", "torch", "builtins")
_WEIGHTS = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}
_STATEFUL = ("buffer_mutation", "parameter_mutation")
# These are views only where the strides allow it, and otherwise copies.
_RESHAPES = ("reshape", "reshape_as", "flatten", "ravel")
_CONVERSIONS = ("to", "type_as", "contiguous")


def read_archive(data: memoryview, label: str) -> tuple[AtenModel, Metadata]:
    try:
        return _read(ZipMembers(data, "archive_format", "torch.export.save"))
    except Malformed as error:
        raise ModelError(f"{label} can't be read: {error}", remedy=_SAVE_AGAIN) from None
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        cause = f"{label} is damaged ({type(error).__name__}: {str(error)[:200]})"
        raise ModelError(cause, remedy=f"download it again, or {_SAVE_AGAIN}") from error


def _json(parts: ZipMembers, name: str) -> Any:
    content = parts.read(name)
    if content.size > MAX_JSON_BYTES:
        raise over_limit(f"{shown(name)} has {content.size:,} bytes", MAX_JSON_BYTES)
    return json.loads(content.tobytes())


def _model_name(parts: ZipMembers) -> str:
    names = [name[7:-5] for name in parts.members if name.startswith("models/") and name.endswith(".json")]
    if not names:
        raise Malformed("it holds no exported program; AOTInductor's packages hold only compiled code")
    if len(names) > 1 and "model" not in names:
        raise Malformed(f"it holds {len(names)} programs")
    return names[0] if len(names) == 1 else "model"


def _only(union: dict[str, Any]) -> tuple[str, Any]:
    (pair,) = union.items()
    return pair


def _read(parts: ZipMembers) -> tuple[AtenModel, Metadata]:
    if (version := parts.read("archive_version")[:20].tobytes().decode()) != "0":
        raise ModelError(
            f"tallow does not know .pt2 archives of version {version!r}", remedy="upgrade tallow"
        )
    program = _json(parts, f"models/{(name := _model_name(parts))}.json")
    major, minor = (int(program["schema_version"][key]) for key in ("major", "minor"))
    if major != SCHEMA_MAJOR or minor > NEWEST_MINOR:
        cause = f"tallow does not know the .pt2 schema version {major}.{minor}"
        remedy = f"use a PyTorch that writes {SCHEMA_MAJOR}.{NEWEST_MINOR}, such as 2.13, or upgrade tallow"
        raise ModelError(cause, remedy=remedy)
    module, reader = program["graph_module"], _GraphReader()
    graph = reader.read(module["graph"], 0)
    stored = {
        key: (folder, entry)
        for folder in ("constants", "weights")
        for key, entry in _json(parts, f"data/{folder}/{name}_{folder}_config.json")["config"].items()
    }
    weights, given, changed = {}, [], []
    specs = zip(graph.inputs, module["signature"]["input_specs"], module["graph"]["inputs"], strict=True)
    for value, spec, argument in specs:
        kind, about = _only(spec)
        if kind in _WEIGHTS:
            weights[value] = _weight(parts, about[_WEIGHTS[kind]], *stored[about[_WEIGHTS[kind]]])
        elif kind in ("user_input", "constant_input"):
            given.append(_input(value, argument, module["graph"]) if value else None)
        else:
            raise Malformed(f"it has an input of the kind {shown(kind)}")
    results = []
    for result, spec in zip(graph.outputs, module["signature"]["output_specs"], strict=True):
        kind, about = _only(spec)
        results += [result] * (kind == "user_output")
        changed += [about.get("buffer_name") or about["parameter_name"]] if kind in _STATEFUL else []
    signature, fields = (
        module["module_call_graph"][0]["signature"],
        module.get("treespec_namedtuple_fields", {}),
    )
    labels = _input_labels(signature, fields)
    outputs = list(_labels(json.loads(signature["out_spec"])[1], "", fields))
    export = Export(
        graph.nodes,
        reader.metas,
        weights,
        {label: each for label, each in zip(labels, given, strict=True) if each},
        {label or "output": y for label, y in zip(outputs, results, strict=True) if isinstance(y, Ref)},
        {key: _bounds(**each) for key, each in program["range_constraints"].items()},
        program.get("guards_code", []),
    )
    model, written = functional_model(export)
    if changed or written:
        cause = (
            f"the program changes {shown([*changed, *written][0])} on every call, and a model keeps no state"
        )
        raise ModelError(
            cause, remedy="call eval() before the export, or make that tensor an input and an output"
        )
    opsets = {str(key): int(number) for key, number in program["opset_version"].items()}
    return model, Metadata(
        "pytorch", str(program.get("torch_version", ""))[:100], "", "", "", "", 0, 0, opsets, {}
    )


def _bounds(min_val: int | None, max_val: int | None) -> tuple[int | None, int | None]:
    """PyTorch records a least size of 2 wherever none was asked for, and does not hold inputs to it."""
    return None if min_val is None or min_val <= 2 else int(min_val), max_val and int(max_val)


def _labels(spec: dict[str, Any], name: str, fields: dict[str, Any]) -> Iterator[str]:
    """A name for each leaf of one of PyTorch's trees."""
    if spec["type"] is None:
        yield name
        return
    children, keys = spec["children_spec"], None
    if spec["type"] == "collections.namedtuple":
        keys = fields.get(spec["context"], {}).get("field_names")
    elif isinstance(spec["context"], str):
        with contextlib.suppress(ValueError):
            keys = json.loads(spec["context"])
    if (
        not isinstance(keys, list)
        or len(keys) != len(children)
        or not all(isinstance(k, str | int) for k in keys)
    ):
        name, keys = name or "output", list(range(len(children)))
    for key, child in zip(keys, children, strict=True):
        yield from _labels(child, f"{name}_{key}" if name else str(key), fields)


def _input_labels(signature: dict[str, Any], fields: dict[str, Any]) -> list[str]:
    positional, by_keyword = json.loads(signature["in_spec"])[1]["children_spec"]
    names = signature.get("forward_arg_names") or [
        f"input_{at}" for at in range(len(positional["children_spec"]))
    ]
    pairs = zip(positional["children_spec"], names, strict=False)
    labels = [
        *(label for spec, name in pairs for label in _labels(spec, str(name), fields)),
        *_labels(by_keyword, "", fields),
    ]
    if len(set(labels)) < len(labels):
        raise Malformed("two of its inputs have one name")
    return labels


def _input(value: str, argument: dict[str, Any], graph: dict[str, Any]) -> Input:
    kind, about = _only(argument)
    is_number = kind != "as_tensor"
    sizes = (
        [graph["sym_int_values"][about["as_name"]]]
        if is_number
        else graph["tensor_values"][about["name"]]["sizes"]
    )
    return Input(
        value,
        [size["as_expr"]["expr_str"] if "as_expr" in size else size["as_int"] for size in sizes],
        is_number,
    )


def _dtype(code: int) -> np.dtype:
    if _DTYPES.get(code, "?") == "?":
        raise Malformed(f"it has tensors of PyTorch's type number {int(code)}, which tallow does not read")
    return dtype_named(_DTYPES[code])


def _hints(sizes: list[dict[str, Any]]) -> list[Any]:
    """The sizes as they were in the examples, with None for those that depend on data."""
    return [
        (size["as_expr"]["hint"] or {}).get("as_int") if "as_expr" in size else size["as_int"]
        for size in sizes
    ]


def _weight(parts: ZipMembers, name: str, folder: str, entry: dict[str, Any]) -> np.ndarray:
    if entry["use_pickle"]:
        raise Malformed(f"{shown(name)} is a pickled object, and tallow runs no code from a file")
    meta = entry["tensor_meta"]
    shape, strides, (offset,) = (
        naturals(_hints(sizes), f"the layout of {shown(name)}")
        for sizes in (meta["sizes"], meta["strides"], [meta["storage_offset"]])
    )
    storage = parts.read(f"data/{folder}/{entry['path_name']}", _dtype(meta["dtype"]))
    array = mapped_files.strided(storage, offset, shape, strides)
    return array.view(np.uint8) != 0 if array.dtype == BOOL else array


def _op_name(target: str) -> str:
    if target.startswith("torch.ops.") and not target.startswith(
        ("torch.ops.tallow.", "torch.ops.operator.")
    ):
        return target.removeprefix("torch.ops.").removesuffix(".default")
    module, _, name = target.rpartition(".")
    return f"operator.{name.removeprefix('_')}" if module in _SCALAR_MODULES else f"python.{name}"


class _GraphReader:
    def __init__(self) -> None:
        self.metas: dict[str, Meta] = {}
        self._layouts: dict[str, tuple[list[Any], list[Any]]] = {}
        self._count = 0

    def read(self, graph: dict[str, Any], depth: int) -> AtenGraph:
        self._count += len(graph["nodes"])
        if depth > MAX_NESTING:
            raise over_limit(f"its subgraphs nest {depth} deep", MAX_NESTING)
        if self._count > MAX_NODES:
            raise over_limit(f"it has {self._count:,} nodes or more", MAX_NODES)
        scope: dict[str, Ref] = {}
        inputs = [name for each in graph["inputs"] for name in self._define(each, graph, scope)]
        nodes = [self._node(each, graph, scope, depth) for each in graph["nodes"]]
        return AtenGraph(inputs, nodes, [self._argument(each, scope, depth) for each in graph["outputs"]])

    def _define(self, argument: dict[str, Any], graph: dict[str, Any], scope: dict[str, Ref]) -> list[str]:
        """The names of the values that it introduces, which are empty for anything else."""
        kind, about = _only(argument)
        if kind == "as_tensors":
            return [name for each in about for name in self._define({"as_tensor": each}, graph, scope)]
        if kind != "as_tensor" and not (kind in _NUMBERS and "as_name" in about):
            return [""]
        label = about["name" if kind == "as_tensor" else "as_name"]
        scope[label] = Ref(name := unique_name(label[:200]))
        if kind in _NUMBERS:
            self.metas[name] = Meta(_NUMBERS[kind], is_number=True)
            return [name]
        meta = graph["tensor_values"][label]
        if meta["layout"] != _STRIDED:
            raise Malformed(f"{shown(label)} is not a dense tensor")
        shape = tuple([size.get("as_int") for size in meta["sizes"]])
        if not all(size is None or (type(size) is int and size >= 0) for size in shape):
            raise Malformed(f"the shape of {shown(label)} has an entry that is not a size")
        check_shape(shape, shown(label))
        sizes, strides = self._layouts[name] = _hints(meta["sizes"]), _hints(meta["strides"])
        is_known = None not in sizes + strides and _hints([meta["storage_offset"]]) == [0]
        self.metas[name] = Meta(
            _dtype(meta["dtype"]), shape, memory_order(sizes, strides) if is_known else None
        )
        return [name]

    def _argument(self, argument: dict[str, Any], scope: dict[str, Ref], depth: int) -> Any:
        kind, about = _only(argument)
        if kind in ("as_none", "as_device", "as_layout", "as_memory_format"):
            return None
        if kind in ("as_tensor", "as_name"):
            return scope[about["name"] if kind == "as_tensor" else about]
        if kind in (*_NUMBERS, "as_optional_tensor"):
            return self._argument(about, scope, depth)
        if kind == "as_float":
            return float(about)  # Infinities and NaN are strings.
        if _LITERALS.get(kind) is type(about) and (kind != "as_int" or int(about).bit_length() <= 64):
            return about
        if kind == "as_scalar_type":
            return _dtype(about)
        if kind == "as_graph":
            return self.read(about["graph"], depth + 1)
        if kind.endswith("s") and type(about) is list:
            return [self._argument({kind[:-1]: each}, scope, depth) for each in about]
        raise Malformed(f"it has an argument of the kind {shown(kind)} that tallow does not read")

    def _node(self, node: dict[str, Any], graph: dict[str, Any], scope: dict[str, Ref], depth: int) -> Node:
        op, args, kwargs = _op_name(node["target"]), [], {}
        for each in node["inputs"]:
            value = self._argument(each["arg"], scope, depth)
            if each.get("kind") == 2:
                kwargs[str(each["name"])] = value
            else:
                args.append(value)
        origin = _origin(op, node.get("metadata", {}))
        view = as_view(op)
        if not view and out_of_place(op):
            for each in node["outputs"]:
                scope[each["as_tensor"]["name"]] = args[0]
            return Node(op, args, kwargs, (), origin, writes=(args[0].name,))
        outputs = tuple([name for each in node["outputs"] for name in self._define(each, graph, scope)])
        made = Node(view or op, args, kwargs, outputs if any(outputs) else (), origin)
        return made._replace(is_view=self._is_view(made, node["inputs"]))

    def _is_view(self, node: Node, inputs: list[dict[str, Any]]) -> bool:
        found, name = find_importer(node.op), node.op.split(".")[1]
        if found is None or not found.is_view or not node.outputs:
            return False
        source, result = node.args[0].name, node.outputs[0]
        (old_shape, old), (shape, new) = self._layouts[source], self._layouts[result]
        if name in _CONVERSIONS:
            copies = any(each["name"] == "copy" and each["arg"].get("as_bool") for each in inputs)
            return not copies and self.metas[source].dtype == self.metas[result].dtype and old == new
        if name in _RESHAPES and None not in old_shape + old + shape:
            layout = np.lib.stride_tricks.as_strided(np.empty(0, np.uint8), old_shape, old)
            try:
                layout.reshape(shape, copy=False)  # It reads no element.
            except ValueError:
                return False
        return True


def _origin(op: str, metadata: dict[str, str]) -> Origin:
    innermost = metadata.get("nn_module_stack", "").rpartition(";")[2].split(",")
    return origin_of(
        op[:200], innermost[1][:1000] if len(innermost) > 2 else "", metadata.get("stack_trace", "")
    )
