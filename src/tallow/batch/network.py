"""An upscaling network, and what tiling needs to know about it. Most of that is found by trying it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np

import tallow
from tallow.errors import InputError, ModelError, ShapeError
from tallow.frontends.onnx.hub import local_source
from tallow.samples.files import check_readable
from tallow.samples.picture_input import PictureInput, picture_input
from tallow.support.forks import cached_property

EMBEDDED = Path(__file__).with_name("upscaler_2x.onnx")
EMBEDDED_REACH = 9
CHECKPOINTS = (".pth", ".pt", ".safetensors")
MAX_REACH = 64
_MULTIPLES = (1, 2, 4, 8, 16, 32, 64)
_MIN_SIDE = 16
_LEAST_BYTES_PER_PIXEL = 512
_NOT_AN_UPSCALER = (
    "give a model that takes one picture in 0..1 and gives it back a whole number of times larger"
)


class Network:
    """Called on float32 [channels, height, width] in 0..1, whose sides it `accepts`."""

    def __init__(
        self,
        run: Callable[[np.ndarray], np.ndarray],
        takes: PictureInput,
        reach: int | None,
        *,
        tints_grey: bool = False,
    ) -> None:
        self.tints_grey = tints_grey
        self._run, self.takes, self._known_reach = run, takes, reach
        self.multiple, self.scale = self._measure_sizes()

    def __call__(self, planes: np.ndarray) -> np.ndarray:
        batch = planes[None] if self.takes.channels_first else planes.transpose(1, 2, 0)[None]
        result = self._run(np.ascontiguousarray(batch, self.takes.dtype))
        if result.ndim != 4 or len(result) != 1:
            raise ModelError(f"the model's output has shape {list(result.shape)}", remedy=_NOT_AN_UPSCALER)
        result = result[0] if self.takes.channels_first else result[0].transpose(2, 0, 1)
        return result.astype(np.float32, copy=False)

    def accepts(self, height: int, width: int) -> tuple[int, int]:
        """The nearest sides, no smaller than these, that the network takes."""
        height, width = (-(-side // self.multiple) * self.multiple for side in (height, width))
        return self.takes.height or height, self.takes.width or width

    def _noise(self, height: int, width: int, seed: int = 0) -> np.ndarray:
        shape = self.takes.channels, self.takes.height or height, self.takes.width or width
        return 0.3 + 0.4 * np.random.default_rng(seed).random(shape, np.float32)

    def _measure_sizes(self) -> tuple[int, int]:
        for multiple in _MULTIPLES:
            side = max(_MIN_SIDE, 2 * multiple) + multiple  # No larger power of two divides it.
            planes = self._noise(side, side)
            try:
                shape = self(planes).shape
            except ShapeError as error:
                problem = error.cause
                continue
            scale = shape[1] // planes.shape[1]
            if scale and shape == (len(planes), planes.shape[1] * scale, planes.shape[2] * scale):
                return multiple, scale
            problem = f"it turns {list(planes.shape)} into {list(shape)}"
        raise ModelError(f"the model is not an upscaler: {problem}", remedy=_NOT_AN_UPSCALER)

    @cached_property
    def reach(self) -> int:
        """How many pixels away a change of the input still shows in the output."""
        if self._known_reach is not None:
            return self._known_reach
        planes = self._noise(*self.accepts(2 * _MIN_SIDE, 2 * MAX_REACH))
        changed, edge = planes.copy(), planes.shape[2] // 4
        changed[..., :edge] = 0
        difference = np.abs(self(planes) - self(changed)).max(axis=(0, 1))[edge * self.scale :]
        farthest = np.flatnonzero(difference > 0.1 / 255).max(initial=0) // self.scale + 1
        return min(MAX_REACH, int(farthest) * 3 // 2 + 2)  # Real pictures can carry farther than noise.

    @cached_property
    def bytes_per_pixel(self) -> int:
        """Working memory for each pixel of a tile: what the pool is left holding after a call."""
        planes = self._noise(*self.accepts(*[max(64, 192 // self.scale)] * 2))
        tallow.clear_cache()
        self(planes)
        converting = 2 * planes.itemsize * len(planes) * self.scale**2
        return max(_LEAST_BYTES_PER_PIXEL, tallow.memory().cached // planes[0].size + converting)


def model_path(model: str | None) -> Path:
    return EMBEDDED if model is None else Path(local_source(model))


def open_network(model: str | None, device: str | None, threads: int | None) -> Network:
    """`model` is an ONNX file, a Real-ESRGAN checkpoint, the hub address of either, or None for our own."""
    path = model_path(model)
    if path.suffix.lower() in CHECKPOINTS:
        from tallow.batch.esrgan import open_checkpoint

        check_readable(path)
        run, channels = open_checkpoint(path, device, threads)
        return Network(run, PictureInput("", np.dtype(np.float32), True, channels, None, None), None)
    loaded = tallow.load(path, device, threads)
    if len(loaded.inputs) != 1 or not loaded.outputs:
        raise ModelError(f"the model has {len(loaded.inputs)} inputs", remedy=_NOT_AN_UPSCALER)
    takes, output = picture_input(loaded.inputs[0]), loaded.outputs[0].name
    if takes.dtype.kind != "f":
        raise InputError(f"the model takes {takes.dtype}", remedy=_NOT_AN_UPSCALER)
    reach = EMBEDDED_REACH if model is None else None
    return Network(
        lambda batch: loaded.run({takes.name: batch}, [output])[output],
        takes,
        reach,
        tints_grey=model is None,
    )
