"""The left side of a product with packed weights: activations as bytes, with a scale for every 32."""

from __future__ import annotations

from typing import NamedTuple

from tallow.targets.cpu.codegen.builder import F32, I32, U8, Operand, Val
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.operands import Strided, each_unit, grid_parameters
from tallow.targets.cpu.kernels.packed_panels import STEP
from tallow.targets.cpu.parameters import Address, Parameters, named_sizes

_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in a float's lowest bits.
_NEGLIGIBLE = 2.0**-100  # A smaller number's reciprocal could overflow.


class RowLayout(NamedTuple):
    """Records lie as [step, row, digit]. Each has 32 signed bytes, their scale, and a sum for each group.

    One digit rounds the activations to 8 bits. Each further one holds what the last has left over, so three
    are as exact as float32, relative to the step's largest. With no digits a record is 32 floats.
    """

    digits: int
    group: int
    # Each sum is then the int32 that makes up for the weights' codes being this much too high. With None it
    # is a scaled float, for the weights' minimums to multiply.
    zero: int | None

    @property
    def record_bytes(self) -> int:
        return STEP + 4 + 4 * (STEP // self.group) * (self.zero != 0)

    @property
    def cost(self) -> int:
        """Of the arithmetic on a row, against that with one digit."""
        return self.digits or 3

    @property
    def row_bytes(self) -> int:
        """Of one step."""
        return self.digits * self.record_bytes or 4 * STEP

    def write_row(self, source: Val, depth: Val, steps: Val, target: Val, pitch: Operand) -> None:
        """Steps past `depth` get zeros."""
        k = source.k
        with k.loop(0, steps) as step:
            at, left = source + step.index * STEP, depth - step.index * STEP
            (x,) = k.either(
                left >= STEP, lambda: [at.load(STEP)], lambda: [at.load(STEP, k.first_lanes(left, STEP))]
            )
            record = target + step.index * pitch
            if self.digits:
                self._write_digits(x, record)
            else:
                record.pointing_to(F32).store(x)

    def _write_digits(self, x: Val, record: Val) -> None:
        k = x.k
        # As integers, so that NaN is the largest and spoils the scale.
        most = k.fold_lanes(x.bits_as(I32.times(STEP)) & 0x7FFFFFFF, k.max).bits_as(F32)
        is_negligible = most < _NEGLIGIBLE
        scale, y = k.select(is_negligible, 0, most * (1 / 127)), x * k.select(is_negligible, 0, 127 / most)
        for _ in range(self.digits):
            rounded = y + _ROUNDER
            codes = rounded.bits_as(I32.times(STEP))
            record.store(codes.to(U8))
            (record + STEP).pointing_to(F32).store(scale)
            for index, first in enumerate(range(0, STEP if self.zero != 0 else 0, self.group)):
                part = k.shuffle(codes, codes, range(first, first + self.group))
                total = k.fold_lanes(part, Val.__add__) - self.group * 0x4B400000
                total = total.to(F32) * scale if self.zero is None else total * -self.zero
                (record + (STEP + 4 + 4 * index)).pointing_to(total.type).store(total)
            y, scale, record = (y - (rounded - _ROUNDER)) * 254, scale * (1 / 254), record + self.record_bytes


class QuantizeRows(Kernel):
    layout: RowLayout

    def parameters(self) -> Parameters:
        return {
            **named_sizes("rows", "depth", "steps"),
            "left": Strided.parameters(1),
            "records": Address(U8),
            "grid": grid_parameters(1),
        }

    def emit(self, job: Job) -> None:
        a, size = job.arguments, self.layout.row_bytes
        left, depth, steps, records, pitch = Strided(a.left), a.depth, a.steps, a.records, a.rows * size
        with each_unit(job) as (row,):
            self.layout.write_row(left.at(row), depth, steps, records + row * size, pitch)
