"""What a graph needs of its symbolic sizes, and what was assumed of them while it was built.

A requirement that fails is the user's error. An assumption that fails only means that this graph
is the wrong one for those sizes: the graph is built again with them as its hints.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tallow.errors import Origin, ShapeError
from tallow.ir.size_program import SizeProgram
from tallow.ir.sizes import Dim, Sym, evaluator, is_natural
from tallow.support.forks import cached_property

DEFAULT_REMEDY = "check the sizes of the inputs against the ones that the model was made for"


class NeedsSizes(Exception):
    """A graph can't be built further on guessed sizes; build it when real ones arrive."""


class Condition(NamedTuple):
    """`size` compared with zero."""

    size: Dim
    relation: Literal["==", "!=", ">="]

    def negated(self) -> Condition:
        if self.relation == ">=":
            return Condition(-self.size - 1, ">=")
        return Condition(self.size, "!=" if self.relation == "==" else "==")

    def proven(self) -> bool | None:
        """True or False if it is so for all sizes, else None."""
        size = self.size
        if is_natural(-size - 1) or is_natural(size - 1):
            return self.relation == "!=" or (self.relation == ">=" and is_natural(size))
        if size == 0:
            return self.relation != "!="
        return True if self.relation == ">=" and is_natural(size) else None


def equal(a: Dim, b: Dim) -> Condition:
    return Condition(0 if a == b else a - b, "==")


def differ(a: Dim, b: Dim) -> Condition:
    return Condition(a - b, "!=")


def at_least(a: Dim, b: Dim) -> Condition:
    return Condition(a - b, ">=")


class Complaint(NamedTuple):
    """The error for a failed requirement. `values` are sizes or shapes for the braces in `cause`."""

    cause: str
    values: tuple[Any, ...]
    remedy: str
    origin: Origin | None

    def error(self, evaluate: Callable[[Any], Any]) -> ShapeError:
        shown = [list(value) if type(value) is tuple else value for value in evaluate(self.values)]
        return ShapeError(self.cause.format(*shown), remedy=self.remedy, origin=self.origin)


class SizeFacts:
    """Collects guards while a graph is built.

    `hints` gives each variable the value that it has in the call at hand. At load there is no call
    yet and the hints are `guessed`: they still settle assumptions, but prove no error.
    """

    def __init__(self, hints: Mapping[Sym, int] | None = None, *, guessed: bool = False) -> None:
        self.hints = dict(hints or {})
        self.guessed = guessed
        self.guards: dict[Condition, Complaint | None] = {}  # In order; None marks an assumption.
        self.origin: Origin | None = None  # Who is asking at the moment.

    @cached_property
    def hint(self) -> Callable[[Any], Any]:
        return evaluator(self.hints)

    def add_hints(self, hints: Mapping[Sym, int]) -> None:
        """For variables that come to light while the graph is built."""
        self.hints.update(hints)
        vars(self).pop("hint", None)

    def _holds(self, condition: Condition) -> bool:
        return bool(Condition(self.hint(condition.size), condition.relation).proven())

    def error(self, cause: str, remedy: str = DEFAULT_REMEDY) -> ShapeError:
        """For a fault that no sizes can cure, such as a wrong rank."""
        return ShapeError(cause, remedy=remedy, origin=self.origin)

    def blame_guesses(self) -> None:
        """Call it before reporting sizes that don't fit: a wrong guess may have led to them."""
        if self.guessed and None in self.guards.values():
            raise NeedsSizes from None

    def require(self, condition: Condition, cause: str, *values: Any, remedy: str = DEFAULT_REMEDY) -> None:
        """Sizes that break `condition` raise a ShapeError, now if we can tell and else when bound."""
        proven = condition.proven()
        if proven:
            return
        complaint = Complaint(cause, values, remedy, self.origin)
        if self.guessed and proven is False:
            self.blame_guesses()
            raise complaint.error(lambda symbolic: symbolic)
        if not self.guessed and not self._holds(condition):
            raise complaint.error(self.hint)
        self.guards.setdefault(condition, complaint)

    def decide(self, condition: Condition, *, guess: bool | None = None) -> bool:
        """Whether `condition` holds for the hints; the answer becomes an assumption.

        `guess` is the answer to take when the hints are themselves guessed.
        """
        answer = condition.proven()
        if answer is not None:
            return answer
        if condition in self.guards:
            return True
        if condition.negated() in self.guards:
            return False
        answer = guess if self.guessed and guess is not None else self._holds(condition)
        self.guards[condition if answer else condition.negated()] = None
        return answer

    def concrete(self, size: Dim) -> int:
        """Ties the graph to the present value of `size`. Use it sparingly: each value costs a plan."""
        if not isinstance(size, Sym):
            return size
        if self.guessed:
            raise NeedsSizes
        value: int = self.hint(size)
        self.guards.setdefault(equal(size, value), None)
        return value

    def checker(self, variables: Sequence[Sym]) -> Callable[..., bool]:
        """A function of the variables: False if an assumption fails, an error if a requirement does."""
        complaints = list(self.guards.values())
        program = SizeProgram(variables)
        for index, (size, relation) in enumerate(self.guards):
            program.add_line(f"if not {program.name(size)} {relation} 0: return {index}")
        first_failure = program.finish("None")

        def check(*values: int) -> bool:
            failed = first_failure(*values)
            if failed is not None and (complaint := complaints[failed]):
                raise complaint.error(evaluator(dict(zip(variables, values, strict=True))))
            return failed is None

        return check
