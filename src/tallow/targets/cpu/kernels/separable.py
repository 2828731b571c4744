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
from tallow.targets.cpu.parameters import SIZE, Address, Arguments, Fields, Parameters, named_sizes


class Separable(Kernel):
    """A job takes a band of one image's output rows, in strides of a few.

    Rows of pixels follow each other without a gap wherever a 1x1 stage reads or writes. Only the last
    stage has operands that differ from pixel to pixel.
    """

    expand: Gemm | None
    depthwise: Channelwise
    project: Gemm | None

    def parameters(self) -> Parameters:
        return {
            "source": Strided.parameters(3),  # All tensors are over [batch, y, x].
            **named_sizes("height", "width", "channels", "output_height", "output_width"),
            **named_sizes("kernel_height", "stride", "dilation", "above", "before"),
            **named_sizes("step_rows", "slab_channels"),
            "bands": SIZE,  # In an image.
            "pitch": SIZE,  # The floats of a pixel in scratch.
            **named_sizes("expanded", "filtered"),  # Where in it the depthwise stage reads and writes.
            "result": Strided.parameters(3),
            "expand": _Stage.parameters(self.expand) if self.expand else None,
            "depthwise": _Stage.parameters(self.depthwise),
            "project": _Stage.parameters(self.project) if self.project else None,
        }

    def emit(self, job: Job) -> None:
        _Emitter(self, job).emit()


def _tensor(start: Val, *strides: Val | int) -> Arguments:
    return {"start": start, "strides": strides}


class _Stage:
    @staticmethod
    def parameters(kernel: Gemm | Channelwise) -> Parameters:
        """A 1x1 stage's outer side is the one away from the depthwise stage."""
        sizes = named_sizes("outer_channels", "chunk_depth") if isinstance(kernel, Gemm) else {}
        return {
            "weights": Address(),
            "operands": [Strided.parameters(3)] * len(kernel.epilogue.modes),
            **sizes,
        }

    def __init__(self, job: Job, kernel: Gemm | Channelwise, a: Fields) -> None:
        self.job, self.kernel, self.weights = job, kernel, a.weights
        self.operands = list(map(Strided, a.operands))
        if isinstance(kernel, Gemm):
            self.outer_channels, self.chunk_depth = a.outer_channels, a.chunk_depth

    def multiply(self, pixels: Val, columns: Val, depth: Val, tensors: list[Arguments]) -> None:
        """`tensors` are the left side, the result and each operand, over the pixels."""
        left, result, *operands = tensors
        arguments: Arguments = {"batch": [], "rows": pixels, "columns": columns, "depth": depth}
        arguments |= {"row_blocks": 1, "panel_blocks": 1}
        arguments |= {"chunk_taps": 1, "chunk_depth": self.chunk_depth, "panels": _tensor(self.weights)}
        arguments |= {"left": left, "output": {"result": result, "operands": operands}}
        self.kernel.emit(InnerJob(self.job, self.kernel, arguments))


class _Emitter:
    def __init__(self, spec: Separable, job: Job) -> None:
        self.spec, self.job, self.k, a = spec, job, job.k, job.arguments
        self.source, self.height, self.width, self.channels = Strided(a.source), a.height, a.width, a.channels
        self.output_height, self.output_width = a.output_height, a.output_width
        self.kernel_size, self.stride, self.dilation = a.kernel_height, a.stride, a.dilation
        self.above, self.before, self.step, self.slab = a.above, a.before, a.step_rows, a.slab_channels
        bands, self.pitch = a.bands, a.pitch
        self.expanded, self.filtered = (job.scratch + offset for offset in (a.expanded, a.filtered))
        self.result = Strided(a.result)
        self.expand = _Stage(job, spec.expand, a.expand) if spec.expand else None
        self.depthwise = _Stage(job, spec.depthwise, a.depthwise)
        self.project = _Stage(job, spec.project, a.project) if spec.project else None
        self.image, band = unravel(job.index, [bands, bands])
        self.first, self.stop = share(job, self.output_height, bands, band)

    def emit(self) -> None:
        k = self.k
        with k.loop(self.first, self.stop, self.step, [k.lift(0)] * 2) as y:
            rows, top = k.min(self.step, self.stop - y.index), y.index * self.stride - self.above
            if self.expand:
                bottom = top + (rows - 1) * self.stride + (self.kernel_size - 1) * self.dilation + 1
                low, high = (k.min(k.max(line, 0), self.height) for line in (top, bottom))
                self._expand(self.expand, low, high, *y.carried)
                y.carried = [low, high]
                image = self._in_scratch(self.expanded, self.width)
                self._filter(image, high - low, low - top, y.index, rows)
            else:
                image = _tensor(self.source.at(self.image), *self.source.strides)
                self._filter(image, self.height, -top, y.index, rows)
            if self.project:
                written = self._pixels([self.result, *self.project.operands], y.index)
                tensors = [_tensor(self.filtered, self.pitch), *written]
                self.project.multiply(
                    rows * self.output_width, self.project.outer_channels, self.channels, tensors
                )

    def _in_scratch(self, start: Val, width: Val) -> Arguments:
        return _tensor(start, 0, width * self.pitch, self.pitch)

    def _pixels(self, tensors: list[Strided], y: Val) -> list[Arguments]:
        return [_tensor(tensor.at(self.image, y), tensor.strides[2]) for tensor in tensors]

    def _expand(self, stage: _Stage, low: Val, high: Val, held_low: Val, held_high: Val) -> None:
        """Brings the input rows from `low` to `high` into scratch. Those that it holds already move up."""
        k, lanes, line = self.k, self.job.isa.lanes, self.width * self.pitch
        kept, old = k.max(held_high - low, 0), self.expanded + (low - held_low) * line
        with k.loop(0, kept * line, lanes) as at:
            (self.expanded + at.index).store((old + at.index).load(lanes))
        pixels, y = (high - low - kept) * self.width, low + kept
        with k.when(pixels > 0):
            result = _tensor(self.expanded + kept * line, self.pitch)
            tensors = [*self._pixels([self.source], y), result, *self._pixels(stage.operands, y)]
            stage.multiply(pixels, self.channels, stage.outer_channels, tensors)

    def _filter(self, image: Arguments, height: Val, above: Val, y: Val, rows: Val) -> None:
        def from_row(tensor: Strided) -> Arguments:
            return _tensor(tensor.at(self.image, y), *tensor.strides)

        kernel, stage = self.spec.depthwise, self.depthwise
        result = self._in_scratch(self.filtered, self.output_width) if self.project else from_row(self.result)
        arguments = {
            "image": image,
            "height": height,
            "width": self.width,
            "channels": self.channels,
            "output_height": rows,
            "output_width": self.output_width,
            "kernel_height": self.kernel_size,
            "stride": self.stride,
            "dilation": self.dilation,
            "above": above,
            "before": self.before,
            "band_rows": rows,
            "slab_channels": self.slab,
            "layers": None,
            "filters": stage.weights,
            "output": {"result": result, "operands": list(map(from_row, stage.operands))},
            "grid": {"jobs": 1, "sizes": [1, 1, (self.output_width + (kernel.pixels - 1)) // kernel.pixels]},
        }
        kernel.emit(InnerJob(self.job, kernel, arguments))
