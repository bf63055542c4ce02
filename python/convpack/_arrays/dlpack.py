"""Reads a DLPack capsule. It is never consumed, so it frees its tensor when it goes."""

import ctypes
from typing import Any

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_READ_ONLY, _COPIED = 1, 2


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    def type_name(self) -> str:
        lanes = f"x{self.lanes}" if self.lanes > 1 else ""
        return f"{_KINDS.get(self.kind, 'unknown')}{self.bits}{lanes}"


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    """With a prototype of its own, since other packages share those of `pythonapi`."""
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *arguments)((name, ctypes.pythonapi))


_name_of = _python_function("PyCapsule_GetName", ctypes.c_char_p)
_pointer_of = _python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.c_char_p)


def export(array: Any, stream: int | None, is_output: bool) -> tuple[Any, Tensor, bool]:
    """The capsule, its tensor, and whether that may be written. `stream` then follows its work.

    Raises BufferError, as the protocol does, if the array cannot be given.
    """
    try:
        capsule = array.__dlpack__(
            stream=stream, max_version=(1, 0), **({"copy": False} if is_output else {})
        )
    except TypeError:
        capsule = array.__dlpack__(stream=stream)
    name = _name_of(capsule)
    address = _pointer_of(capsule, name)
    if name == b"dltensor":
        return capsule, Tensor.from_address(address), True
    versioned = _Versioned.from_address(address)
    if versioned.version[0] != 1:
        raise BufferError(f"it uses version {versioned.version[0]} of DLPack, and not 1")
    if is_output and versioned.flags & _COPIED:
        raise BufferError("its library gives only a copy, in which the result would be lost")
    return capsule, versioned.tensor, not versioned.flags & _READ_ONLY
