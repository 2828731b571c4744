"""A loop over a row in vectors, for bodies that are too large to emit twice without need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tallow.targets.cpu.codegen.builder import Val
from tallow.targets.cpu.kernel import Job


def cover(
    job: Job, count: Val, lanes: int, body: Callable[..., Any], carried: Sequence[Val] = ()
) -> list[Val]:
    """`Builder.sweep` from zero, but with a single, masked copy of the body where masks are cheap."""
    if not job.isa.cheap_masks:
        return job.k.sweep(0, count, lanes, body, carried)
    with job.k.loop(0, count, lanes, carried) as each:
        each.carried = body(each.index, job.k.first_lanes(count - each.index, lanes), *each.carried) or []
    return each.carried


def settled(job: Job, vector: Val) -> Val:
    """Keeps LLVM from reordering integer sums across this point, which it does until they spill."""
    if not job.isa.name.startswith("avx"):
        return vector
    return job.k.emit(vector.type, f'call {vector.type} asm sideeffect "", "=v,0"({vector})')


def free_registers(job: Job) -> None:
    """Keeps whatever LLVM has hoisted, such as an epilogue's constants, out of the next loop's registers."""
    if prefix := {"avx512": "zmm", "avx2": "ymm", "neon": "v"}.get(job.isa.name):
        clobbers = ",".join(f"~{{{prefix}{number}}}" for number in range(job.isa.registers))
        job.k.line(f'call void asm sideeffect "", "{clobbers}"()')
