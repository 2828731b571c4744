"""Views as a shader sees them: one element at a time, or in quads of four along the last axis."""

from __future__ import annotations

from collections.abc import Sequence

from tallow.ir.formula import Formula, identity
from tallow.ir.memory import View
from tallow.ir.sizes import Dim, Sym, ceil_div, product
from tallow.ir.types import INT64
from tallow.passes import strides
from tallow.targets.wgpu.wgsl.builder import Shader
from tallow.targets.wgpu.wgsl.types import quad_type

LANES = range(4)


def _is_multiple_of_four(size: Dim) -> bool:
    return all(factor % 4 == 0 for factor in (size.terms.values() if isinstance(size, Sym) else [size]))


def is_aligned(view: View) -> bool:
    """Whether each quad is a vec4 of the buffer that holds nothing else. Buffers end in spare room."""
    length = view.shape[-1]
    is_whole = length * view.dtype.itemsize == view.buffer.size and not any(s != 0 for s in view.strides[:-1])
    return (
        view.dtype != INT64
        and view.strides[-1] == 1
        and all(map(_is_multiple_of_four, (view.offset, *view.strides[:-1])))
        and (is_whole or _is_multiple_of_four(length))
    )


def with_unit_axis(view: View) -> View:
    return view._replace(shape=(*view.shape, 1), strides=(*view.strides, 0))


class Elements:
    """A view that is read or written at addresses, which count elements from the start of its buffer."""

    def __init__(self, k: Shader, view: View, *, written: bool = False) -> None:
        self._slot = k.slot(view.buffer, view.dtype)
        self._slot.written |= written
        self._slot.in_quads = False
        self._k, self.view, self.offset = k, view, k.stride(view.offset)

    def address(self, coordinates: Sequence[str]) -> str:
        """Of the element at these coordinates on the leading axes."""
        return f"{self.offset} + {self._k.dot(coordinates, self.view.strides[: len(coordinates)])}"

    def __getitem__(self, address: str) -> str:
        return f"{self._slot.name}[{address}]"


class Quads:
    """A view that is moved in quads. Each is given by the address of its row and its first column.

    The column is a multiple of four and lies in the row. What lanes past the row's end read is
    unspecified, and they are not written.
    """

    def __init__(self, k: Shader, view: View, *, written: bool = False) -> None:
        self._k, self.view, self._name = k, view, k.fresh("store" if written else "load")
        quad, value = quad_type(view.dtype), view.buffer.value
        self._head = f"fn {self._name}(row: u32, column: u32" + (
            f", value: {quad})" if written else f") -> {quad}"
        )
        if value and value.is_constant and value.type.size == 1:
            self.offset = "0u"
            number = k.number(value.data.reshape(()), view.dtype)
            k.declare(f"{self._head} {{ let x = {number}; return {quad}(x, x, x, x); }}")
            return
        slot, self.offset = k.slot(view.buffer, view.dtype), k.stride(view.offset)
        slot.written |= written
        if is_aligned(view):
            whole = f"{slot.name}[(row + column) >> 2u]"
            lanes = [f"{slot.name}[row + column + {lane}u]" for lane in LANES]
            if written:
                bodies = f"{whole} = value;", " ".join(f"{at} = value[{i}];" for i, at in enumerate(lanes))
            else:
                bodies = f"return {whole};", f"return {quad}({', '.join(lanes)});"
            k.declare_for(slot, *(f"{self._head} {{ {body} }}" for body in bodies))
        else:
            slot.in_quads = False
            k.declare(f"{self._head} {{ {self._one_by_one(slot.name, written)} }}")

    def _one_by_one(self, buffer: str, written: bool) -> str:
        quad = quad_type(self.view.dtype)
        if self.view.strides[-1] == 0 and not written:
            return f"let x = {buffer}[row]; return {quad}(x, x, x, x);"
        length, stride = self._k.size(self.view.shape[-1]), self._k.stride(self.view.strides[-1])
        if written:
            return " ".join(
                f"if column + {i}u < {length} {{ {buffer}[row + (column + {i}u) * {stride}] = value[{i}]; }}"
                for i in LANES
            )
        lanes = [f"{buffer}[row + min(column + {i}u, {length} - 1u) * {stride}]" for i in LANES]
        return f"return {quad}({', '.join(lanes)});"

    def address(self, coordinates: Sequence[str]) -> str:
        return f"{self.offset} + {self._k.dot(coordinates, self.view.strides[: len(coordinates)])}"

    def load(self, row: str, column: str) -> str:
        return f"{self._name}({row}, {column})"

    def load_or_zero(self, row: str, column: str, inside: str) -> str:
        """A float quad, with zeros past the row's end and wherever `inside` is false. Any column will do."""
        k, length = self._k, self._k.size(self.view.shape[-1])
        quad = k.var("quad", "vec4<f32>()")
        with k.block(f"if ({inside}) & ({column} < {length})"):
            loaded = self.load(row, column)
            if not (is_aligned(self.view) and _is_multiple_of_four(self.view.shape[-1])):
                loaded = f"select({quad}, {loaded}, {column} + vec4(0u, 1u, 2u, 3u) < vec4({length}))"
            k.line(f"{quad} = {loaded};")
        return quad

    def store(self, row: str, column: str, value: str) -> None:
        self._k.line(f"{self._name}({row}, {column}, {value});")


def in_memory_order(views: Sequence[View]) -> list[View]:
    """Merged, with their axes in the first one's memory order."""
    order = strides.memory_order(views[0])
    return merged([view.permuted(order) for view in views], keep_last=False)


def merged(views: Sequence[View], *, keep_last: bool) -> list[View]:
    """Views of one shape with as few axes as they can have together, and at least one."""
    rank = len(views[0].shape)
    groups = strides.joint_groups(views, range(rank - keep_last)) + [[rank - 1]] * keep_last
    result = strides.regrouped(views, groups or [[]])
    assert result is not None
    return result


def by_lane(function: str, quad: str, arguments: Sequence[str]) -> str:
    calls = [f"{function}({', '.join(f'{name}[{lane}]' for name in arguments)})" for lane in LANES]
    return f"{quad}({', '.join(calls)})"


class Output:
    """A result with its epilogue. `views` are the result and the epilogue's operands, all of one shape.

    A row is a position, in C order, on all axes but the last.
    """

    def __init__(self, views: Sequence[View], epilogue: Formula | None = None) -> None:
        self.views, self.epilogue = list(views), epilogue or identity(views[0].dtype)
        *outer, self.columns = views[0].shape
        self.rows = product(outer)

    def writer(self, k: Shader) -> str:
        """Declares `name(row, column, quad)`, for rows and columns that lie in the result."""
        views = merged(self.views, keep_last=True)
        result, operands = Quads(k, views[0], written=True), [Quads(k, view) for view in views[1:]]
        formula, name = k.formula(self.epilogue), k.fresh("write")
        with k.function(name, f"(row: u32, column: u32, value: {quad_type(self.epilogue.inputs[0])})"):
            at = k.unravel("row", views[0].shape[:-1])
            loaded = [k.let("operand", operand.load(operand.address(at), "column")) for operand in operands]
            finished = by_lane(formula, quad_type(self.epilogue.dtype), ["value", *loaded])
            result.store(result.address(at), "column", finished)
        return name


def each_quad(k: Shader, rows: Dim, columns: Dim) -> tuple[str, str]:
    """Gives each thread a row and the first column of a quad."""
    quads = ceil_div(columns, 4)
    row, quad = k.unravel(k.each_item(rows * quads), [rows, quads])
    return row, k.let("column", f"{quad} * 4u")
