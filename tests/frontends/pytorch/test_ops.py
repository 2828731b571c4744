import inspect
from pathlib import Path

import pytest
from reference_device import REFERENCE

import tallow
from tallow.frontends.pytorch.registry import find_importer

torch = pytest.importorskip("torch")

from frontends.pytorch import op_checks  # noqa: E402
from frontends.pytorch.op_cases import seeded_calls  # noqa: E402
from tallow.frontends.pytorch.eager import overload_named  # noqa: E402


def plain(default):
    """A list of equal numbers stands for that number on every axis."""
    default = 0 if default == "valid" else default
    return (
        (set(default) or None)
        if isinstance(default, list | tuple)
        else None
        if default is None
        else {default}
    )


def test_importers_take_their_schemas_parameters_and_defaults():
    wrong = []
    for op in op_checks.claimed():
        own = list(inspect.signature(find_importer(op).function).parameters.values())[1:]
        by_name = {each.name: each for each in own}
        positional = iter([each for each in own if each.kind < each.KEYWORD_ONLY])
        for argument in overload_named(op)._schema.arguments:
            found = (
                by_name.get(argument.name, by_name.get("placement"))
                if argument.kwarg_only
                else next(positional, None)
            )
            is_read = found and found.annotation != "Any" and argument.has_default_value()
            if not found or (is_read and plain(found.default) != plain(argument.default_value)):
                wrong.append((op, argument.name))
    assert not wrong


def test_the_manual_gives_the_count():
    ops = op_checks.claimed()
    manual = (Path(__file__).parents[3] / "docs/pytorch.md").read_text("utf-8")
    assert f"{len({op.split('.')[1] for op in ops})} ATen ops, in {len(ops)} overloads" in manual


def test_what_the_database_has_no_samples_for():
    outcomes, failures = op_checks.check_all(seeded_calls(), REFERENCE)
    assert not failures
    assert not [op for op, counts in outcomes.items() if not counts["agrees"]]


@pytest.mark.slow
def test_every_importer_agrees_with_eager():
    dtypes, cpu = [torch.float32, torch.int64, torch.bool], tallow.device("cpu")
    outcomes, failures = op_checks.check_all(op_checks.database_calls((), dtypes, 25), cpu)
    seeded, more = op_checks.check_all(seeded_calls(), cpu)
    assert not failures | more
    assert not [op for op in op_checks.claimed() if not outcomes[op]["agrees"] + seeded[op]["agrees"]]
