"""A generated graph with its inputs."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 23


class Tensor(NamedTuple):
    name: str
    dtype: np.dtype
    sizes: np.ndarray  # [rank, runs]: every graph is run on more than one set of sizes.
    # Whether every correct runtime gives the same bits. Only such values may reach a discontinuous op.
    exact: bool

    @property
    def rank(self):
        return len(self.sizes)

    @property
    def is_float(self):
        return self.dtype.kind == "f"

    def fixed(self, axis):
        """The axis's size if it is the same in every run, else None."""
        first, *others = self.sizes[axis].tolist()
        return first if all(other == first for other in others) else None

    def shape(self, run):
        return tuple(self.sizes[:, run].tolist())

    def declaration(self):
        shape = [
            "d" + "_".join(map(str, sizes)) if self.fixed(axis) is None else self.fixed(axis)
            for axis, sizes in enumerate(self.sizes)
        ]
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), shape)


class Case(NamedTuple):
    nodes: list[onnx.NodeProto]  # Each is named after its first output.
    tensors: dict[str, Tensor]
    constants: dict[str, np.ndarray]
    feeds: list[dict[str, np.ndarray]]  # One for each run.
    outputs: list[str]

    def pruned(self):
        needed, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.output).difference(self.feeds[0]):
                nodes.insert(0, node)
                needed.update(node.input)
                needed.update(
                    name for each in node.attribute for inner in each.g.node for name in inner.input
                )

        def used(arrays):
            return {name: array for name, array in arrays.items() if name in needed}

        return self._replace(nodes=nodes, constants=used(self.constants), feeds=list(map(used, self.feeds)))

    def model(self):
        graph = helper.make_graph(
            self.nodes,
            "random",
            [self.tensors[name].declaration() for name in self.feeds[0]],
            [self.tensors[name].declaration() for name in self.outputs],
            [numpy_helper.from_array(array, name) for name, array in self.constants.items()],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=11)

    def __str__(self):
        lines = [
            f"  input {name}: {array.dtype} {[feeds[name].shape for feeds in self.feeds]}"
            for name, array in self.feeds[0].items()
        ]
        for name, array in self.constants.items():
            shown = f" = {array.tolist()}" if array.size <= 8 else ""
            lines.append(f"  constant {name}: {array.dtype}{list(array.shape)}{shown}")
        for node in self.nodes:
            attributes = [f"{each.name}={_shown(each)}" for each in node.attribute]
            lines.append(
                f"  {', '.join(node.output)} = {node.op_type}({', '.join([*node.input, *attributes])})"
            )
        return "\n".join([*lines, f"  outputs {', '.join(self.outputs)}"])


def _shown(attribute):
    return onnx.printer.to_text(attribute.g) if attribute.g.node else helper.get_attribute_value(attribute)
