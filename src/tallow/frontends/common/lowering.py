"""What an importer works with: a graph builder that knows the node at hand."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from tallow.errors import InputError, ModelError, Origin, TallowError, over_limit
from tallow.frontends.common.importers import Importer
from tallow.frontends.common.limits import MAX_ELEMENTS, MAX_PARTS, check_shape
from tallow.frontends.common.steps import Body, ImportStep, unique_name
from tallow.frontends.common.type_rules import misfit
from tallow.ir.graph import Graph, Op, Value
from tallow.ir.guards import NeedsSizes, SizeFacts, at_least
from tallow.ir.sizes import Dim, Shape, Sym, call, product, variable
from tallow.ir.types import FLOAT32, TensorType, is_half
from tallow.ops.builder import GraphBuilder
from tallow.ops.conversions import Conversion
from tallow.ops.halves import HalfCast, Narrow, Widen, operands_of, unrounded
from tallow.ops.host import HostOp, Table
from tallow.ops.refolding import expand_conversions, widen_halves
from tallow.ops.size_folding import elements_of, fold_sizes, is_small
from tallow.ops.views import Expand

# A tensor, a sequence of them, or an optional that is empty.
Item: TypeAlias = Value | list[Value] | None
# What is known of a shape: sizes, names that equal sizes share, and None for anything.
Pattern: TypeAlias = tuple[Dim | str | None, ...]

# What Python and NumPy raise when a node's inputs make no sense for it.
MISFITS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)
MISFITS += (MemoryError, RecursionError, StopIteration)  # type: ignore[assignment]
# Inputs up to this size are followed through arithmetic when they turn out to decide a shape.
_MAX_FOLLOWED_ELEMENTS = 8
_MAX_FOLLOWED_NODES = 24


class NeedsValue(Exception):
    """The node needs the contents of a tensor that this stage computes: it waits for the next one."""


class NeedsStaticShape(Exception):
    """The stage must be built again with the shape of the input `args[0]` fixed."""


@dataclass
class OnHost:
    """An importer's answer for a node that Python runs between two stages, on its inputs' arrays.

    With a `body`, `function` is first given a function from the body's first `arity` inputs to its
    outputs. If it `folds`, it is quick enough to run on small constants while the graph is built.
    If it `converts`, it makes one new object out of one array, and can't fail.
    """

    function: Callable[..., Any]
    shapes: Sequence[Pattern | None] = ()
    body: Body | None = None
    arity: int = 0
    folds: bool = False
    converts: bool = False


@dataclass
class Inline:
    """An importer's answer for a node that stands for other steps."""

    steps: Sequence[ImportStep]
    constants: Mapping[str, Value]
    items: Mapping[str, Any] = field(default_factory=dict)  # Parts of the graph at hand that the steps read.


def misfit_error(error: Exception, origin: Origin | None) -> InputError:
    cause = f"it can't take these inputs ({type(error).__name__}: {error})"
    return InputError(cause, remedy="check their shapes and values", origin=origin)


@contextlib.contextmanager
def misfits_as_errors(origin: Origin | None) -> Iterator[None]:
    try:
        yield
    except MISFITS as error:
        raise misfit_error(error, origin) from error


@dataclass(frozen=True)
class _Guarded:
    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        with misfits_as_errors(None):
            return self.function(*arguments)


def half_among(tensors: Iterable[Value]) -> np.dtype | None:
    """The 16-bit type that float32 results of these inputs stand for: that of the first float."""
    first = next((x.dtype for x in tensors if x.dtype == FLOAT32 or is_half(x.dtype)), FLOAT32)
    return first if is_half(first) else None


class ImportContext(GraphBuilder):
    step: ImportStep
    is_body = False  # Whether this is a loop's body or a branch, which can't end a stage.

    def __init__(
        self, facts: SizeFacts, values: Mapping[str, Any], read: Callable[[str], Any] | None = None
    ) -> None:
        """`read` gives what a name that the node reads stands for."""
        super().__init__(facts)
        self._values, self.read = values, read or values.__getitem__
        self.fed: dict[Value, str] = {}  # The name under which the call already holds each of these.
        self.pinned: dict[str, np.ndarray] = {}
        # Importers compute in float32, so they are given each 16-bit float widened. This maps both ways.
        self._wide: MutableMapping[Value, Value] = {}
        self._narrow: MutableMapping[Value, Value] = {}
        self._keeps_type = True
        self.shared: dict[Any, Any] = {}  # What several nodes make of the same constants.
        # Values that would be constants if conversions were folded, each with its node's position.
        self._unfolded: dict[Value, int] = {}
        self._folded: dict[Value, Value] = {}

    def run_importer(self, step: ImportStep, inputs: Sequence[Item]) -> tuple[Item, ...] | OnHost | Inline:
        self.step, self.facts.origin, self._keeps_type = step, step.origin, True
        tensors = [item for item in inputs if isinstance(item, Value)]
        if not step.importer.takes_containers and len(tensors) < sum(map(bool, step.inputs)):
            raise self.invalid("it takes tensors, but is given a sequence or an empty optional")
        try:
            results = step.importer.function(self, *map(self.widen, inputs), **step.attributes)
        except MISFITS as error:
            self.facts.blame_guesses()
            types = ", ".join(str(value.type) for value in tensors)
            cause = f"its attributes and inputs ({types}) don't fit together"
            raise self.invalid(f"{cause} ({type(error).__name__}: {error})") from error
        except TallowError as error:
            if any(0 in value.shape for value in tensors):
                self.facts.blame_guesses()
            error.origin = error.origin or step.origin
            raise
        if isinstance(results, OnHost | Inline):
            return results
        results = results if isinstance(results, tuple) else (results,)
        if any(step.outputs[len(results) :]):
            raise self.invalid(f"it has {len(step.outputs)} outputs, where {len(results)} are supported")
        half = half_among(tensors) if self._keeps_type and not step.importer.takes_containers else None
        return tuple([self._settle(item, half) for item in results])

    def apply_many(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        if (dtype := misfit(op, inputs)) is not None:
            name = "string" if dtype.hasobject else dtype.name
            raise self.invalid(f"it can't take {name} tensors", "cast the input to a type that the op takes")
        if isinstance(op, Expand | Table):  # They can be of any size, whatever memory their inputs take.
            self.require_at_most(op.shape, MAX_ELEMENTS)
        if any(value.elements is not None for value in inputs):  # Arithmetic on sizes is folded at once.
            inputs = tuple(self.folded(value) if is_small(value.type) else value for value in inputs)
            if isinstance(op, Conversion) and all(map(self.is_known, inputs)):
                op.infer(self.facts, *(value.type for value in inputs))
                return (op.decompose(self, *inputs),)
        results = super().apply_many(op, *inputs)
        is_late = isinstance(op, Conversion | HalfCast) or any(value in self._unfolded for value in inputs)
        if is_late and all(value.is_constant or value in self._unfolded for value in inputs):
            self._unfolded.update(dict.fromkeys(results, len(self.nodes) - 1))
        return results

    def folded(self, value: Value) -> Value:
        """`value`, as a constant if only a conversion keeps it from being one."""
        if value in self._unfolded and value not in self._folded:
            positions, pending = set(), [value]
            while pending:
                position = self._unfolded.get(pending.pop())
                if position is not None and position not in positions:
                    positions.add(position)
                    pending += self.nodes[position].inputs
            part = Graph([], [self.nodes[at] for at in sorted(positions)], [value], self.facts).copy()
            widen_halves(part)
            expand_conversions(part)
            self._folded[value] = part.outputs[0] if part.outputs[0].is_constant else value
        return self._folded.get(value, value)

    def require_at_most(self, shape: Shape, limit: int) -> None:
        cause = f"a tensor of shape {{}} has too many elements, over tallow's limit of {limit:,}"
        self.facts.require(at_least(limit, product(shape)), cause, shape)

    def _settle(self, value: Any, half: np.dtype | None) -> Any:
        if isinstance(value, list) and self.step.importer.takes_containers:
            return (
                [self._narrow.get(x, x) if isinstance(x, Value) else x for x in value]
                if self._narrow
                else value
            )
        if isinstance(value, list):
            return [self._settle(part, half) for part in value]
        if not isinstance(value, Value):
            return value
        try:
            check_shape(value.shape, "its output")
        except ModelError as error:
            error.origin = self.facts.origin
            raise
        return self._narrow.get(value) or self.narrow(value, half)

    def narrow(self, value: Value, half: np.dtype | None) -> Value:
        """A float32 value as the 16-bit type, if any, that the model gives it."""
        return self.apply(Narrow(half), value) if half is not None and value.dtype == FLOAT32 else value

    def widen(self, item: Any) -> Any:
        """An `Item` with float32 in place of its 16-bit floats."""
        if isinstance(item, list):
            return list(map(self.widen, item))
        if not isinstance(item, Value) or not is_half(item.dtype):
            return item
        if item not in self._wide:
            source = unrounded(item)
            if is_small(item.type) and self.is_known(source):  # Importers may go by such numbers.
                wide = self.pointwise(lambda x: x.cast(FLOAT32), self.folded(source))
            else:
                wide = self.apply(Widen(), item)
            self._wide[item], self._narrow[wide] = wide, item
            if item in self.fed:
                self.fed[wide] = self.fed[item]
        return self._wide[item]

    def as_declared(self, value: Value) -> Value:
        """`value` in the model's dtype, which may be narrower than the one that it is computed in."""
        return self._narrow.get(value, value)

    def declared_dtype(self, value: Value) -> np.dtype:
        return self.as_declared(value).dtype

    def convert(self, value: Value, dtype: np.dtype) -> Value:
        """A result whose dtype the node states, and does not take over from its inputs."""
        self._keeps_type = False
        if dtype == FLOAT32 and value in self._narrow:
            return self.pointwise(lambda x: x, value)
        return self.cast(value, dtype)

    @property
    def opset(self) -> int:
        return self.step.opset

    def kept(self, key: str, make: Callable[[], Any]) -> Any:
        """What `make` gave when the node was first imported. On strings it is imported for every call."""
        if key not in self.step.state:
            self.step.state[key] = make()
        return self.step.state[key]

    def wants(self, output: int) -> bool:
        """Whether an optional output is read. If it is not, the importer may give None for it."""
        return any(name and name not in self.step.unread for name in self.step.outputs[output : output + 1])

    def invalid(self, cause: str, remedy: str = "") -> ModelError:
        return ModelError(cause, remedy=remedy or self.step.importer.remedy, origin=self.facts.origin)

    def expect_rank(self, value: Value, *ranks: int) -> None:
        if value.rank not in ranks:
            wanted = " or ".join(map(str, ranks))
            raise self.facts.error(f"it takes a tensor of {wanted} axes, and is given {value.type}")

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            raise self.facts.error(f"there is no axis {axis} in a tensor of {rank} axes")
        return axis % rank

    def axes(self, axes: Iterable[int], rank: int) -> list[int]:
        resolved = [self.axis(axis, rank) for axis in axes]
        if len(set(resolved)) < len(resolved):
            raise self.invalid(f"the axes {resolved} repeat")
        return resolved

    def host(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Value],
        types: Sequence[TensorType],
        *arguments: Any,
        pure: bool = True,
    ) -> tuple[Value, ...]:
        """`function(*inputs, *arguments)` in NumPy, inside the graph."""
        op = HostOp(self.step.origin.kind, _Guarded(function), tuple(types), arguments, pure)
        return self.apply_many(op, *inputs)

    def then(self, function: Callable[..., Any], *items: Any, keeps_inputs: bool = False) -> Inline:
        """Leaves the rest of the node to a second importer, of `items`, which may wait for their contents."""
        names = tuple(unique_name("part") for _ in items)
        importer = Importer(function, takes_containers=True, remedy=self.step.importer.remedy)
        reads = (*names, *(self.step.reads if keeps_inputs else ()))
        step = self.step._replace(importer=importer, inputs=names, attributes={}, reads=reads, state={})
        return Inline([step], {}, dict(zip(names, items, strict=True)))

    # The rest reads tensors whose contents decide how a node is imported.

    def is_known(self, value: Value) -> bool:
        return self.folded(value).is_constant or value.elements is not None

    def dims(self, value: Value) -> list[Dim]:
        """Integers that may stay symbolic, such as a shape."""
        if value.dtype.kind not in "iu":
            return [int(number) for number in self.array(value).flat]
        return self.numbers(value)

    def dim(self, value: Value) -> Dim:
        sizes = self.dims(value)
        if len(sizes) != 1:
            raise self.facts.error(f"it takes a single number, and is given {value.type}")
        return sizes[0]

    def ints(self, value: Value) -> list[int]:
        """Integers that the graph is tied to, such as axes."""
        return [int(number) for number in self.array(value).flat]

    def numbers(self, value: Value) -> list[Any]:
        """Numbers of any kind. A symbolic one that is no integer may only be passed to `sizes.call`."""
        if (value := self.folded(value)).is_constant:
            if value.data.size > MAX_PARTS:
                raise over_limit(f"{value.type} is used as a list of sizes", MAX_PARTS)
            return value.data.ravel().tolist()
        kinds = "if" if value.dtype.kind == "f" else "i"
        if value.elements is None and value in self.fed and not value.node and value.dtype.kind in "iuf":
            self._expose(value)
        if value.elements is None and not self._follow(value, kinds):
            return self.array(value).ravel().tolist()
        assert value.elements is not None
        return list(value.elements.flat)

    def array(self, value: Value) -> np.ndarray:
        """The exact contents. Other contents need another stage."""
        if (value := self.folded(value)).is_constant:
            return value.data
        if value.type.size == 0:
            return np.empty(0, value.dtype)
        if value.elements is None and value in self.fed:
            if self.facts.guessed:
                raise NeedsSizes
            name = self.fed[value]
            return self.pinned.setdefault(name, np.array(self._values[name])).astype(value.dtype)
        if value.elements is None and not self._follow(value):
            raise NeedsValue
        assert value.elements is not None
        numbers = [self._concrete(number, value.dtype) for number in value.elements.flat]
        return np.array(numbers, value.dtype).reshape(value.elements.shape)

    def _concrete(self, number: Any, dtype: np.dtype) -> Any:
        if not isinstance(number, Sym) or dtype.kind != "f":
            return self.facts.concrete(number)
        return np.int64(self.facts.concrete(call(_float_bits, number, natural=False))).view(np.float64)

    def _expose(self, value: Value) -> None:
        """Makes each element of a small input a variable."""
        if self.facts.guessed:
            raise NeedsSizes
        name = self.fed[value]
        array = np.asarray(self._values[name])
        if not is_small(TensorType(array.dtype, array.shape)):
            return
        if value.shape != array.shape:
            raise NeedsStaticShape(name)
        symbols = [variable(f"{name}[{index}]", natural=False) for index in range(array.size)]
        self.facts.add_hints(dict(zip(symbols, array.ravel().tolist(), strict=True)))
        value.elements = np.array(symbols, object).reshape(array.shape)
        for symbol in symbols if array.dtype.kind == "f" else ():  # The two zeros would share a binding.
            self.facts.concrete(call(_is_negative_zero, symbol))

    def _follow(self, value: Value, kinds: str = "i") -> bool:
        """Gives `value` elements if it only takes a little arithmetic on small inputs of these `kinds`."""
        chain: dict[Value, None] = {}

        def reaches_inputs(at: Value, depth: int) -> bool:
            if at in chain or elements_of(at) is not None:
                return True
            if depth + len(chain) > _MAX_FOLLOWED_NODES or not is_small(at.type):
                return False
            if at.node is None:
                found = at in self.fed and at.dtype.kind in kinds and not is_half(at.dtype) and at.rank < 2
                found = found and at.type.size in range(_MAX_FOLLOWED_ELEMENTS + 1)
            else:
                found = all(reaches_inputs(source, depth + 1) for source in operands_of(at.node))
            chain[at] = None
            return found

        if not reaches_inputs(value, 0):
            return False
        for link in chain:
            if link.node is None:
                self._expose(link)
            else:
                link.elements = fold_sizes(link.node.op, operands_of(link.node), link.type, self.facts)
        return value.elements is not None


def _is_negative_zero(number: float) -> int:
    return int(number == 0 and np.signbit(number))


def _float_bits(number: float) -> int:
    return int(np.float64(number).view(np.int64))
