"""Compiles models' kernels for NEON on any machine, and shows what their innermost loops are made of.

python scripts/neon_spills.py MODEL.onnx... [--cpu apple-m1] [--save FOLDER]
"""

from __future__ import annotations

import argparse
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import llvmlite.binding as llvm

from tallow.frontends.onnx import open_program
from tallow.passes import optimize
from tallow.targets.cpu.isa import ISAS
from tallow.targets.cpu.kernel import Kernel
from tallow.targets.cpu.lowering.rules import lower
from tallow.targets.cpu.steps import KernelStep

TRIPLE = "aarch64-unknown-linux-gnu"
MIN_MULTIPLIES = 8


def kernels_of(path: Path) -> list[Kernel]:
    stage = open_program(path).guess()
    if stage is None:
        raise SystemExit(f"{path} can't be planned without inputs")
    optimize(stage.graph)
    steps = lower(stage.graph, ISAS["neon"], threads=2).steps
    return [step.kernel for step in steps if isinstance(step, KernelStep)]


def inner_loops(assembly: str) -> Iterator[Counter[str]]:
    """LLVM's comments say which loop a block is in, and which accesses are spills."""
    blocks = re.split(r"^(?=\.LBB\d+_\d+:|// %bb\.\d+:)", assembly, flags=re.MULTILINE)
    for header in (block for block in blocks if "This Inner Loop Header" in block):
        label = header.partition(":")[0].removeprefix(".L")
        body = header + "".join(block for block in blocks if f"in Loop: Header={label} " in block)
        counts: Counter[str] = Counter()
        for line in re.findall(r"^\t[a-z].*", body, re.MULTILINE):
            name, is_vector = line.split()[0], bool(re.search(r"\b[qv]\d+\b", line))
            counts["instructions"] += 1
            counts["multiplies"] += name in ("fmla", "fmls", "fmul")
            counts["moves"] += is_vector and name in ("mov", "dup")
            counts["vector spills" if is_vector else "scalar spills"] += "Spill" in line or "Reload" in line
        yield counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--cpu", default="neoverse-n1")
    parser.add_argument("--save", type=Path, help="a folder for the assembly")
    arguments = parser.parse_args()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(arguments.cpu, opt=2)
    machine.set_asm_verbosity(True)
    for number, kernel in enumerate(dict.fromkeys(k for path in arguments.models for k in kernels_of(path))):
        module = llvm.parse_assembly(kernel.source("kernel", ISAS["neon"]))
        module.triple = TRIPLE
        assembly = machine.emit_assembly(module)
        if arguments.save:
            arguments.save.mkdir(parents=True, exist_ok=True)
            (arguments.save / f"{number}-{kernel.name}.s").write_text(f"// {kernel}\n{assembly}")
        print(number, repr(kernel)[:100])
        for counts in inner_loops(assembly):
            if counts["multiplies"] >= MIN_MULTIPLIES:
                print("    " + ", ".join(f"{count} {what}" for what, count in counts.items() if count))


if __name__ == "__main__":
    main()
