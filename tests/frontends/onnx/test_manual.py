import runpy
from pathlib import Path

from tallow.formats import inert_pickles, mapped_files, protobuf
from tallow.frontends.common import limits
from tallow.ir import sizes
from tallow.ops import trees
from tallow.samples.pictures import reading

ROOT = Path(__file__).parents[3]


def test_the_operator_tables_are_current():
    script = runpy.run_path(str(ROOT / "scripts/operator_table.py"))
    assert script["tables"]() in script["PAGE"].read_text("utf-8"), "run scripts/operator_table.py"


def test_the_stated_limits_are_the_real_ones():
    page = (ROOT / "SECURITY.md").read_text("utf-8")
    for module in (limits, protobuf, trees, sizes, reading, inert_pickles, mapped_files):
        for name, limit in vars(module).items():
            if name.startswith("MAX_"):
                spellings = [f"{limit:,}", f"2^{limit.bit_length() - 1}", f"{limit >> 20} MiB"]
                is_round = limit & (limit - 1) == 0
                assert any(f" {each} " in page for each in spellings[: 3 if is_round else 1]), name
