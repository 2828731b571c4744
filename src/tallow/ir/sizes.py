"""Symbolic sizes: polynomials with integer coefficients over variables and opaque calls.

Expressions are kept in a normal form and interned, so `==` is identity, and two sizes that were
computed in different ways usually compare equal. An expression without variables is a plain int.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeAlias, Union

from tallow.errors import ModelError
from tallow.support.forks import fork_safe_lock

Dim: TypeAlias = Union[int, "Sym"]
Shape: TypeAlias = tuple[Dim, ...]
Monomial: TypeAlias = tuple["Atom", ...]

_interned: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_interning = fork_safe_lock()
_serials = itertools.count()
# Layer after layer asks for the same few sums and products.
_remembered = functools.lru_cache(4096, typed=True)

# Far beyond any real size. They bound the time, the recursion and the numbers of evaluating one.
MAX_TERMS, MAX_DEGREE, MAX_DEPTH, MAX_FACTOR_BITS = 1024, 256, 150, 512
_MAX_SHOWN = 6


class TooIntricate(ModelError):
    """A size can't be kept symbolic."""


def _too_intricate() -> TooIntricate:
    cause = "a size depends on the input sizes in too intricate a way, over tallow's limit"
    return TooIntricate(cause, remedy="export the model with fewer dynamic axes")


class Atom:
    """A variable (`function` is None), or `function` applied to other sizes."""

    __slots__ = ("__weakref__", "arguments", "degree", "depth", "function", "name", "natural", "serial")

    def __init__(self, name: str, function: Callable[..., Any] | None, arguments: tuple, natural: bool):
        self.name, self.function, self.arguments = name, function, arguments
        self.natural = natural  # Never negative.
        self.serial = next(_serials)
        self.degree, self.depth = 1, 0
        for argument in arguments:
            if isinstance(argument, Sym):
                self.degree, self.depth = (
                    max(self.degree, argument.degree),
                    max(self.depth, argument.depth + 1),
                )

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled_atom, (self.name, self.function, self.arguments, self.natural)

    def __repr__(self) -> str:
        if self.function is None:
            return self.name
        if self.depth > _MAX_SHOWN:
            return f"{self.name}(...)"
        if self.function is _floor_divide:
            return f"(({self.arguments[0]})//({self.arguments[1]}))"
        return f"{self.name}({', '.join(map(str, self.arguments))})"


class Sym:
    """A size that depends on variables. Order comparisons go through `facts.SizeFacts`."""

    __slots__ = ("__weakref__", "degree", "depth", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms, self.degree, self.depth = terms, 0, 0
        for monomial, factor in terms.items():
            degree = 0
            for atom in monomial:
                degree, self.depth = degree + atom.degree, max(self.depth, atom.depth)
            self.degree = max(self.degree, degree)
            if factor.bit_length() > MAX_FACTOR_BITS:
                raise _too_intricate()
        if len(terms) > MAX_TERMS or self.degree > MAX_DEGREE or self.depth > MAX_DEPTH:
            raise _too_intricate()

    @_remembered
    def __add__(self, other: Dim) -> Dim:
        if other == 0:
            return self
        terms = dict(self.terms)
        for monomial, coefficient in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return _polynomial(terms)

    @_remembered
    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        if isinstance(other, Sym) and len(self.terms) * len(other.terms) > 4 * MAX_TERMS:
            raise _too_intricate()
        terms: dict[Monomial, int] = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), _terms(other).items()):
            monomial = tuple(sorted(left + right, key=_serial)) if left and right else left or right
            terms[monomial] = terms.get(monomial, 0) + a * b
        return _polynomial(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_div(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_div(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - floor_div(self, other) * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - floor_div(other, self) * self

    def __bool__(self) -> bool:
        raise TypeError(f"whether {self} is zero depends on the input sizes")

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled_sym, (self.terms,)

    def __deepcopy__(self, memo: dict) -> Sym:
        return self

    @property
    def atom(self) -> Atom | None:
        """The atom that this is, if it is nothing more."""
        if len(self.terms) == 1:
            ((monomial, coefficient),) = self.terms.items()
            if coefficient == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    def __repr__(self) -> str:
        parts = [
            "*".join(([str(factor)] if factor != 1 or not monomial else []) + list(map(repr, monomial)))
            for monomial, factor in sorted(self.terms.items(), key=lambda term: not term[0])
        ]
        return "+".join(parts).replace("+-", "-")


def _serial(atom: Atom) -> int:
    return atom.serial


def _terms(size: Dim) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Sym) else {(): int(size)}


def _intern(key: Hashable, make: Callable[[], Any]) -> Any:
    with _interning:
        found = _interned.get(key)
        if found is None:
            found = _interned[key] = make()
        return found


def _polynomial(terms: dict[Monomial, int]) -> Dim:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    if not terms or (len(terms) == 1 and () in terms):
        return terms.get((), 0)
    return _intern(frozenset(terms.items()), lambda: Sym(terms))


def _atom(name: str, function: Callable[..., Any] | None, arguments: tuple, natural: bool) -> Sym:
    # The types keep 1, 1.0 and True apart.
    key = (name, function, arguments, tuple(map(type, arguments)), natural)
    atom = _intern(key, lambda: Atom(name, function, arguments, natural))
    return _intern(frozenset([((atom,), 1)]), lambda: Sym({(atom,): 1}))


def _unpickled_atom(*fields: Any) -> Atom | None:
    return _atom(*fields).atom


def _unpickled_sym(terms: dict[Monomial, int]) -> Dim:
    return _polynomial({tuple(sorted(monomial, key=_serial)): factor for monomial, factor in terms.items()})


def variable(name: str, *, natural: bool = True) -> Sym:
    return _atom(name, None, (), natural)


def call(function: Callable[..., Any], *arguments: Any, natural: bool = True) -> Any:
    """`function(*arguments)`, put off until the sizes among the (hashable) arguments are known.

    Equal calls are evaluated once per binding. A result that is no integer may only be passed on
    to other calls.
    """
    if not any(isinstance(argument, Sym) for argument in arguments):
        return function(*arguments)
    return _atom(getattr(function, "__name__", "call"), function, arguments, natural)


@_remembered
def is_natural(size: Dim) -> bool:
    """True if `size` is provably never negative."""
    return all(
        factor >= 0 and all(atom.natural for atom in monomial) for monomial, factor in _terms(size).items()
    )


def _floor_divide(a: int, b: int) -> int:
    return a // b if b else 0


@_remembered
def floor_div(a: Dim, b: Dim) -> Dim:
    """`a // b`. What it gives where `b` is zero is of no use, but raises nothing."""
    if isinstance(b, Sym):
        exact = divide_exactly(a, b)
        if exact is not None:
            return exact
        return _atom("div", _floor_divide, (a, b), is_natural(a) and is_natural(b))
    if b == 0:
        return 0
    if not isinstance(a, Sym):
        return a // b
    if b < 0:
        return floor_div(-a, -b)
    whole: dict[Monomial, int] = {}
    rest: dict[Monomial, int] = {}
    for monomial, factor in a.terms.items():
        if not monomial:
            whole[()], rest[()] = divmod(factor, b)
        elif factor % b == 0:
            whole[monomial] = factor // b
        else:
            rest[monomial] = factor
    return _polynomial(whole) + _divide_remainder(rest, b)


def _divide_remainder(terms: dict[Monomial, int], divisor: int) -> Dim:
    constant = terms.pop((), 0)
    if not terms:
        return 0
    common = math.gcd(divisor, *terms.values())
    varying = _polynomial({monomial: factor // common for monomial, factor in terms.items()})
    constant, divisor = constant // common, divisor // common
    inner = varying.atom if isinstance(varying, Sym) else None
    if inner and inner.function is _floor_divide and isinstance(first := inner.arguments[1], int):
        return floor_div(inner.arguments[0] + constant * first, first * divisor)
    return _atom("div", _floor_divide, (varying + constant, divisor), is_natural(varying))


def ceil_div(a: Dim, b: Dim) -> Dim:
    return floor_div(a + b - 1, b)


def round_up(a: Dim, multiple: int) -> Dim:
    return ceil_div(a, multiple) * multiple


@_remembered
def divide_exactly(a: Dim, b: Dim) -> Dim | None:
    """The polynomial q with a == q * b, if there is one."""

    def leading(size: Dim) -> tuple[Monomial, int]:
        return max(_terms(size).items(), key=lambda t: (len(t[0]), [atom.serial for atom in t[0][::-1]]))

    if b == 0:
        return None
    divisor, divisor_factor = leading(b)
    quotient: Dim = 0
    while a != 0:
        monomial, factor = leading(a)
        left = list(monomial)
        for atom in divisor:
            if atom not in left:
                return None
            left.remove(atom)
        if factor % divisor_factor:
            return None
        term = _polynomial({tuple(left): factor // divisor_factor})
        quotient, a = quotient + term, a - term * b
    return quotient


def depends_on(size: Any, symbol: Sym) -> bool:
    pending, seen = [size], set()
    while pending:
        if isinstance(part := pending.pop(), Sym) and part not in seen:
            seen.add(part)
            for atom in itertools.chain.from_iterable(part.terms):
                if atom is symbol.atom:
                    return True
                pending += atom.arguments
    return False


def linear_in(size: Dim, symbol: Sym) -> tuple[Dim, Dim] | None:
    """The a and b, both without `symbol`, for which `size` is `a * symbol + b`."""
    rest = _polynomial({atoms: factor for atoms, factor in _terms(size).items() if symbol.atom not in atoms})
    slope = divide_exactly(size - rest, symbol)
    return None if slope is None or depends_on(slope, symbol) or depends_on(rest, symbol) else (slope, rest)


def minimum(a: Dim, b: Dim) -> Dim:
    if is_natural(b - a):
        return a
    if is_natural(a - b):
        return b
    return _atom("min", min, (a, b), is_natural(a) and is_natural(b))


def maximum(a: Dim, b: Dim) -> Dim:
    if is_natural(a - b):
        return a
    if is_natural(b - a):
        return b
    return _atom("max", max, (a, b), is_natural(a) or is_natural(b))


def product(sizes: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for size in sizes:
        result = result * size
    return result


def is_static(sizes: Iterable[Dim]) -> bool:
    return not any(isinstance(size, Sym) for size in sizes)


def static(sizes: Iterable[Dim]) -> tuple[int, ...]:
    """Sizes that the caller knows to be plain ints."""
    return tuple(int(size) for size in sizes)  # type: ignore[arg-type]


def evaluator(values: Mapping[Sym, int]) -> Callable[[Any], Any]:
    """A function from a size, or nested tuples of sizes, to its value. Anything else passes through."""
    known: dict[Any, Any] = {symbol.atom: value for symbol, value in values.items()}

    def atom_value(atom: Atom) -> Any:
        if atom not in known:
            if atom.function is None:
                raise KeyError(f"the size {atom.name} has no value")
            known[atom] = atom.function(*map(evaluate, atom.arguments))
        return known[atom]

    def evaluate(size: Any) -> Any:
        if type(size) is tuple:
            return tuple(map(evaluate, size))
        if not isinstance(size, Sym):
            return size
        if size not in known:
            known[size] = (
                atom_value(size.atom)
                if size.atom
                else sum(factor * math.prod(map(atom_value, atoms)) for atoms, factor in size.terms.items())
            )
        return known[size]

    return evaluate
