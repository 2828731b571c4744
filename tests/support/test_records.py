import dataclasses
import pickle

import pytest

from tallow.support.records import Record


class Base(Record):
    rows: int


class Tile(Base):
    columns: int = 4


class Twin(Base):
    columns: int = 4


def test_a_record_acts_as_a_frozen_dataclass():
    tile = Tile(2)
    assert repr(tile) == "Tile(rows=2, columns=4)"
    assert tile == Tile(columns=4, rows=2) == pickle.loads(pickle.dumps(tile))
    assert len({tile, Tile(2, 4), Tile(2, 5), Twin(2, 4)}) == 3
    assert dataclasses.replace(tile, columns=8) == Tile(2, 8)
    with pytest.raises(dataclasses.FrozenInstanceError):
        tile.rows = 3


@pytest.mark.parametrize(
    ("fields", "named"), [((), {}), ((1, 2, 3), {}), ((1,), {"rows": 1}), ((1, 2), {"depth": 1})]
)
def test_fields_that_are_missing_or_too_many_are_refused(fields, named):
    with pytest.raises(TypeError, match="Tile"):
        Tile(*fields, **named)
