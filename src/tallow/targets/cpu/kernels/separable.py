"""A depthwise convolution with the 1x1 convolutions before and after it, a few rows at a time.

What passes between them is the widest data in a mobile network, and here it never leaves L2. The
arithmetic is that of the three kernels on their own, bit for bit.
"""

from __future__ import annotations

from tallow.targets.cpu.codegen.builder import Val
from tallow.targets.cpu.kernel import InnerJob, Job, Kernel
from tallow.targets.cpu.kernels.channelwise import Channelwise
from tallow.targets.cpu.kernels.gemm import Gemm
from tallow.targets.cpu.kernels.operands import Strided, share, unravel


class Separable(Kernel):
    """A job takes a band of one image's output rows, in strides of a few.

    Arguments: the input as a `Strided` over [batch, y, x]; the sizes of a `Channelwise`, whose band
    is a stride here; bands per image; the floats of a pixel in scratch, and where in scratch the rows
    before and after the depthwise stage are; the result as a `Strided` over [batch, y, x]. Then for
    each stage: its packed weights, its epilogue's operands like the result, and for a 1x1 stage the
    channels on its outer side and the depth of a chunk.

    Rows of pixels follow each other without a gap wherever a 1x1 stage reads or writes. Only the last
    stage has operands that differ from pixel to pixel.
    """

    expand: Gemm | None
    depthwise: Channelwise
    project: Gemm | None

    def emit(self, job: Job) -> None:
        _Emitter(self, job).emit()


class _Stage:
    def __init__(self, job: Job, kernel: Gemm | Channelwise) -> None:
        self.job, self.kernel, self.weights = job, kernel, job.address()
        self.operands = [Strided(job, 3) for _ in kernel.epilogue.modes]
        self.outer_channels, self.chunk = job.sizes(2) if isinstance(kernel, Gemm) else [job.k.lift(0)] * 2

    def multiply(self, pixels: Val, columns: Val, depth: Val, tensors: list[Val]) -> None:
        """`tensors` are a pointer and a pixel stride for the left side, the result and each operand."""
        self.kernel.emit(
            InnerJob(self.job, [pixels, columns, depth, 1, 1, 0, 1, self.chunk, self.weights, *tensors])
        )


class _Emitter:
    def __init__(self, spec: Separable, job: Job) -> None:
        self.spec, self.job, self.k = spec, job, job.k
        self.source = Strided(job, 3)
        self.height, self.width, self.channels, self.output_height, self.output_width = job.sizes(5)
        self.window, self.stride, self.dilation, self.above, self.before, self.step, self.slab = job.sizes(7)
        bands, self.pitch = job.sizes(2)
        self.expanded, self.filtered = (job.scratch + offset for offset in job.sizes(2))
        self.result = Strided(job, 3)
        self.expand = _Stage(job, spec.expand) if spec.expand else None
        self.depthwise = _Stage(job, spec.depthwise)
        self.project = _Stage(job, spec.project) if spec.project else None
        self.image, band = unravel(job.index, [bands, bands])
        self.first, self.stop = share(job, self.output_height, bands, band)

    def emit(self) -> None:
        k = self.k
        with k.loop(self.first, self.stop, self.step, [k.lift(0)] * 2) as y:
            rows, top = k.min(self.step, self.stop - y.index), y.index * self.stride - self.above
            if self.expand:
                bottom = top + (rows - 1) * self.stride + (self.window - 1) * self.dilation + 1
                low, high = (k.min(k.max(line, 0), self.height) for line in (top, bottom))
                self._expand(self.expand, low, high, *y.carried)
                y.carried = [low, high]
                image = [*self._in_scratch(self.expanded, self.width), high - low]
                self._filter(image, low - top, y.index, rows)
            else:
                image = [self.source.at(self.image), *self.source.strides, self.height]
                self._filter(image, -top, y.index, rows)
            if self.project:
                tensors = [
                    self.filtered,
                    self.pitch,
                    *self._pixels([self.result, *self.project.operands], y.index),
                ]
                self.project.multiply(
                    rows * self.output_width, self.project.outer_channels, self.channels, tensors
                )

    def _in_scratch(self, start: Val, width: Val) -> list[Val]:
        return [start, self.k.lift(0), width * self.pitch, self.pitch]

    def _pixels(self, tensors: list[Strided], y: Val) -> list[Val]:
        return [part for tensor in tensors for part in (tensor.at(self.image, y), tensor.strides[2])]

    def _expand(self, stage: _Stage, low: Val, high: Val, held_low: Val, held_high: Val) -> None:
        """Brings the input rows from `low` to `high` into scratch. Those that it holds already move up."""
        k, lanes, line = self.k, self.job.isa.lanes, self.width * self.pitch
        kept, old = k.max(held_high - low, 0), self.expanded + (low - held_low) * line
        with k.loop(0, kept * line, lanes) as at:
            (self.expanded + at.index).store((old + at.index).load(lanes))
        pixels, y = (high - low - kept) * self.width, low + kept
        with k.when(pixels > 0):
            result = [self.expanded + kept * line, self.pitch]
            tensors = [*self._pixels([self.source], y), *result, *self._pixels(stage.operands, y)]
            stage.multiply(pixels, self.channels, stage.outer_channels, tensors)

    def _filter(self, image: list[Val], above: Val, y: Val, rows: Val) -> None:
        def from_row(tensor: Strided) -> list[Val]:
            return [tensor.at(self.image, y), *tensor.strides]

        kernel, stage = self.spec.depthwise, self.depthwise
        result = self._in_scratch(self.filtered, self.output_width) if self.project else from_row(self.result)
        arguments: list[Val | int] = [
            *(*image, self.width, self.channels, rows, self.output_width),
            *(self.window, self.stride, self.dilation, above, self.before, rows, self.slab, stage.weights),
            *result,
            *(part for operand in stage.operands for part in from_row(operand)),
            *(1, 1, 1, (self.output_width + (kernel.pixels - 1)) // kernel.pixels),
        ]
        kernel.emit(InnerJob(self.job, arguments))
