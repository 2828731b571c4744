"""OrtValue: a NumPy array, a list of them, or None, behind onnxruntime's methods."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tallow.frontends.onnx.dtypes import code_of, dtype_of
from tallow.onnxruntime.errors import InvalidArgument
from tallow.onnxruntime.metadata import type_name


def as_dtype(element_type: Any) -> np.dtype:
    """From one of NumPy's types or ONNX's numbers."""
    return dtype_of(element_type) if isinstance(element_type, int) else np.dtype(element_type)


def unwrapped(value: Any) -> Any:
    return value._value if isinstance(value, OrtValue) else value


class OrtDevice:
    """Values are always in the CPU's memory, whichever device was asked for."""

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        return OrtDevice()

    def device_id(self) -> int:
        return 0

    def device_type(self) -> int:
        return 0


class OrtValue:
    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """On the CPU it shares the array's memory, if that is contiguous."""
        return cls(np.array(numpy_obj, order="C", copy=None if device_type == "cpu" else True))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, onnx_element_type: int) -> OrtValue:
        dtype = dtype_of(onnx_element_type)
        if dtype.itemsize != data.itemsize or dtype.hasobject or data.dtype.hasobject:
            cause = f"an array of {data.dtype} can't be read as {dtype}"
            raise InvalidArgument(cause, remedy="give numbers of the same width")
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: Any = None,
    ) -> OrtValue:
        return cls(np.zeros(tuple(shape), as_dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> np.ndarray:
        if not self.is_tensor():
            raise InvalidArgument("this OrtValue holds no tensor", remedy="use InferenceSession.run")
        return self._value

    def update_inplace(self, data: Any) -> None:
        array, data = self.numpy(), np.asarray(unwrapped(data))
        if (data.dtype, data.size) != (array.dtype, array.size):
            cause = f"can't fill {array.dtype}{list(array.shape)} from {data.dtype}{list(data.shape)}"
            raise InvalidArgument(cause, remedy="give as many elements, of the same dtype")
        array[...] = data.reshape(array.shape)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        if self.is_tensor_sequence():
            return type_name(self._value[0].dtype if self._value else None, "sequence")
        return type_name(self.numpy().dtype)

    def element_type(self) -> int:
        return code_of(self.numpy().dtype)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()
