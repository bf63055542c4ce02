"""Finds where another library's array lies, and makes new ones of its kind."""

import ctypes
import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convpack import _library
from convpack._arrays import dlpack
from convpack._errors import ArgumentError

CPU = -1
LEGACY_STREAM = 1

# The library's number for each, and its bytes.
TYPES = {
    "float32": (0, 4),
    "float16": (1, 2),
    "bfloat16": (2, 2),
    "float64": (3, 8),
    "int16": (6, 2),
    "int32": (-1, 4),
    "int64": (-1, 8),
}


@dataclass(slots=True)
class View:
    name: str
    source: Any
    data: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    device: int | None
    """None for an empty array that does not say."""
    stream: int | None = None
    """On which its library works now."""
    writable: bool = True
    capsule: Any = None
    scale: float = 1.0
    """Of an array in fixed point."""

    def reordered(self, order: Sequence[int]) -> "View":
        return self.restrided(
            tuple([self.shape[i] for i in order]), tuple([self.strides[i] for i in order])
        )

    def restrided(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> "View":
        return View(
            self.name,
            self.source,
            self.data,
            self.dtype,
            shape,
            strides,
            self.device,
            self.stream,
            self.writable,
            self.capsule,
            self.scale,
        )

    def reach(self) -> int:
        """The elements from its first to just past its last."""
        if 0 in self.shape:
            return 0
        return 1 + sum(
            [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        )


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """`order` lists the axes from the slowest on."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return tuple(strides)


def is_tensor(array: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(array, torch.Tensor)


def current_stream(device: int) -> int:
    """PyTorch's. The public way to ask takes as long as a launch."""
    return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(device)) or LEGACY_STREAM


def mark_written(tensor: Any) -> None:
    """Autograd then refuses a gradient that needs the old values."""
    sys.modules["torch"].autograd.graph.increment_version(tensor)


def view_of(name: str, array: Any, stream: int | None, is_output: bool) -> View:
    """`stream` is the call's, if that is known yet."""
    if is_tensor(array):
        return _of_tensor(name, array if is_output else _materialized(array))
    if isinstance(array, np.ndarray):
        dtype = array.dtype.name if array.dtype.isnative else array.dtype.str
        strides = _in_elements(name, array.shape, array.strides, array.itemsize)
        return View(
            name,
            array,
            array.ctypes.data,
            dtype,
            array.shape,
            strides,
            CPU,
            None,
            array.flags.writeable,
        )
    interface = getattr(array, "__cuda_array_interface__", None)
    # The interface has no name for bf16.
    if interface is not None and not ("V" in interface["typestr"] and hasattr(array, "__dlpack__")):
        return _of_interface(name, array, interface)
    if hasattr(array, "__dlpack__"):
        return _of_capsule(name, array, stream, is_output)
    raise ArgumentError(
        name,
        f"is a {type(array).__name__}, and not an array with DLPack or __cuda_array_interface__",
    )


def _materialized(tensor: Any) -> Any:
    """Autograd passes zeros that have no memory, and negations that are only a flag."""
    if tensor._is_zerotensor():
        return sys.modules["torch"].zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def _has_memory(tensor: Any) -> bool:
    """A fake, wrapped or freed tensor has sizes all the same."""
    if not sys.modules["torch"]._C._has_storage(tensor) or tensor._is_zerotensor():
        return False
    if type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__:
        return False
    return not tensor.numel() or bool(tensor.untyped_storage().data_ptr())


def _of_tensor(name: str, tensor: Any) -> View:
    """Both protocols refuse a tensor that has a gradient, and take longer than most kernels."""
    torch = sys.modules["torch"]
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ArgumentError(name, f"is on the device {tensor.device}, and not on a GPU or the CPU")
    if tensor.layout != torch.strided or tensor.is_neg():
        raise ArgumentError(name, "is not a plain, strided tensor")
    if not _has_memory(tensor):
        raise ArgumentError(name, "is a tensor without memory of its own")
    device = tensor.get_device()
    stream = None if device == CPU else current_stream(device)
    return View(
        name,
        tensor,
        tensor.data_ptr(),
        str(tensor.dtype)[6:],
        tuple(tensor.shape),
        tensor.stride(),
        device,
        stream,
    )


@functools.cache
def _device_finder() -> Any:
    return _library.function("device_of", ctypes.c_int, ctypes.c_void_p)


def _of_interface(name: str, array: Any, interface: dict[str, Any]) -> View:
    dtype, shape = np.dtype(interface["typestr"]), tuple(map(int, interface["shape"]))
    data, read_only = interface["data"]
    if interface.get("mask") is not None:
        raise ArgumentError(name, "has a mask")
    given = interface.get("strides")
    strides = _in_elements(name, shape, given, dtype.itemsize) if given else dense_strides(shape)
    device = None if 0 in shape else _device_finder()(int(data))
    if device == CPU:
        raise ArgumentError(name, "points to memory that is on no GPU")
    type_name = dtype.name if dtype.isnative else dtype.str
    return View(
        name,
        array,
        int(data or 0),
        type_name,
        shape,
        strides,
        device,
        interface.get("stream"),
        not read_only,
    )


def _of_capsule(name: str, array: Any, stream: int | None, is_output: bool) -> View:
    kind = array.__dlpack_device__()[0]
    if kind not in (dlpack.CPU, dlpack.CUDA_HOST, dlpack.CUDA, dlpack.CUDA_MANAGED):
        raise ArgumentError(name, "is on a device that is neither an NVIDIA GPU nor the CPU")
    on_gpu = kind in (dlpack.CUDA, dlpack.CUDA_MANAGED)
    stream = (stream or LEGACY_STREAM) if on_gpu else None
    try:
        capsule, tensor, writable = dlpack.export(array, stream, is_output)
    except BufferError as error:
        raise ArgumentError(name, f"cannot be shared through DLPack: {error}") from error
    shape = tuple(tensor.shape[: tensor.rank])
    strides = tuple(tensor.strides[: tensor.rank]) if tensor.strides else dense_strides(shape)
    device = tensor.device if on_gpu else CPU
    return View(
        name,
        array,
        tensor.data + tensor.byte_offset,
        tensor.type_name(),
        shape,
        strides,
        device,
        stream,
        writable,
        capsule,
    )


def _in_elements(
    name: str, shape: Sequence[int], strides: Sequence[int], size: int
) -> tuple[int, ...]:
    if not size or any(stride % size and n > 1 for n, stride in zip(shape, strides, strict=True)):
        raise ArgumentError(
            name, f"has strides of {tuple(strides)} bytes, which are not whole elements"
        )
    return tuple(int(stride) // size for stride in strides)


def empty_like(like: View, shape: Sequence[int], order: Sequence[int], dtype: str) -> Any | None:
    """None if its library is not known. `order` lists the axes in memory, from the slowest on."""
    array, strides = like.source, dense_strides(shape, order)
    if is_tensor(array):
        return array.new_empty_strided(shape, strides, dtype=getattr(sys.modules["torch"], dtype))
    kind = array.dtype if dtype == like.dtype and hasattr(array, "dtype") else dtype
    in_memory, back = [shape[axis] for axis in order], np.argsort(order).tolist()
    if isinstance(array, np.ndarray):
        return np.empty(in_memory, kind).transpose(back)
    if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        with array.device:
            return cupy.empty(in_memory, kind).transpose(back)
    if (gpuarray := sys.modules.get("pycuda.gpuarray")) and isinstance(array, gpuarray.GPUArray):
        in_bytes = tuple(stride * TYPES[dtype][1] for stride in strides)
        return gpuarray.GPUArray(tuple(shape), kind, array.allocator, strides=in_bytes)
    return None
