"""Rewrites the tables at the end of docs/operators.md from the registry of importers."""

from collections import defaultdict
from pathlib import Path

import onnx

from tallow.frontends.onnx.registry import NEWEST_OPSET, all_importers

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
MARK = "<!-- scripts/operator_table.py writes the rest of this page. -->\n"
RUNS = {"native": "Native", "plan": "Planned", "host": "Host"}


def names(ops: list[str]) -> str:
    return ", ".join(f"`{op}`" for op in ops)


def tables() -> str:
    rows: dict[str, dict[tuple[int, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for (domain, op), importer in all_importers().items():
        rows[domain or "ai.onnx"][list(RUNS).index(importer.runs), importer.note].append(op)
    lines = []
    for domain, groups in rows.items():
        lines += ["", f"## {domain}", "", "| Runs | Operators | Note |", "|---|---|---|"]
        for (runs, note), ops in sorted(groups.items()):
            lines.append(f"| {list(RUNS.values())[runs]} | {names(ops)} | {note} |")
    return "\n".join(lines) + "\n"


def refused() -> str:
    schemas = [
        each for each in onnx.defs.get_all_schemas_with_history() if each.since_version <= NEWEST_OPSET
    ]
    missing = {each.name for each in schemas if not each.domain and ("", each.name) not in all_importers()}
    return (
        f"\n## Refused\n\nOf `ai.onnx`: {names(sorted(missing))}. So is every operator of any other domain.\n"
    )


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text("utf-8").partition(MARK)[0] + MARK + tables() + refused(), "utf-8")
