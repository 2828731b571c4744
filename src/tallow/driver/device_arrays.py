"""Arrays that live on a device other than the CPU."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from tallow.driver.device import Device


class DeviceArray(ABC):
    """Dense, in C order, and written once. Its device's bindings take it wherever they take an ndarray."""

    device: Device
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @abstractmethod
    def numpy(self) -> np.ndarray:
        """Waits for the call that writes it, and gives a read-only host copy, or raises that call's error."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on {self.device.name}>"
