"""Updates state in place."""

from __future__ import annotations

from tallow.targets.cpu.codegen.builder import I64, Type, Val
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.operands import each_unit, grid_parameters
from tallow.targets.cpu.parameters import Address, Parameters, named_sizes

PART_BYTES = 4096  # Of each row, in a unit of work. Jobs split columns, as two rows may have one index.


class StoreRows(Kernel):
    """Writes a dense [outer, count, inner] into a dense [outer, size, inner].

    Every job checks all the indices first, so a bad one leaves the state as it was.
    """

    item_bytes: int

    def parameters(self) -> Parameters:
        item = Address(Type("u", 8 * self.item_bytes))
        return {
            "state": item,
            "indices": Address(I64),
            "rows": item,
            **named_sizes("size", "count", "inner"),
            "grid": grid_parameters(2),  # Outer, and parts of inner.
        }

    def emit(self, job: Job) -> None:
        k, a = job.k, job.arguments
        lanes, columns = 4 * job.isa.lanes // self.item_bytes, PART_BYTES // self.item_bytes
        state, indices, rows, size, count, inner = a.state, a.indices, a.rows, a.size, a.count, a.inner
        with k.loop(0, count, 1, [count]) as check:
            (first_bad,) = check.carried
            check.carried = [k.min(first_bad, k.select(indices[check.index].below(size), count, check.index))]
        (first_bad,) = check.carried

        def store() -> None:
            with each_unit(job) as (outer, part), k.loop(0, count) as each:
                source = rows + (outer * count + each.index) * inner
                target = state + (outer * size + indices[each.index]) * inner

                def copy(column: Val | int, mask: Val | None) -> None:
                    (target + column).store((source + column).load(lanes, mask), mask)

                k.sweep(part * columns, k.min((part + 1) * columns, inner), lanes, copy)

        k.either(first_bad.equals(count), store, lambda: job.report_bad_index(indices[first_bad], size))
