"""The shared library: where it is, and what it says of itself and of the machine."""

import ctypes
import functools
import json
import os
import sys
from pathlib import Path
from typing import Any, TypedDict, cast

from convpack._errors import ConvpackError

_FILE_NAME = "libconvpack.so"


class Gpu(TypedDict):
    name: str
    capability: int


class OperatorDescription(TypedDict):
    inputs: list[str]
    attributes: dict[str, str]


class Description(TypedDict):
    operators: dict[str, OperatorDescription]
    fusions: list[str]
    driver_cuda: int
    gpus: list[Gpu]
    obstacle: str


class Device(TypedDict):
    code: int
    """The capability for which the loaded code was written."""
    has_wgmma: int
    largest_cluster: int
    shared_bytes: int


def library_path() -> str:
    """The path of `libconvpack.so`, for `SessionOptions.register_custom_ops_library`."""
    # An editable install spreads the package over two folders.
    for folder in sys.modules["convpack"].__path__:
        path = Path(folder, _FILE_NAME)
        if path.is_file():
            return str(path.resolve())
    raise ConvpackError(f"{_FILE_NAME} is missing: install convpack with pip, which builds it")


def function(name: str, result: Any, *arguments: Any) -> Any:
    """One of the library's private functions, with these ctypes."""
    try:
        found = getattr(ctypes.CDLL(library_path()), f"convpack_private_{name}")
    except OSError as error:
        raise ConvpackError(f"cannot load {_FILE_NAME}: {error}") from error
    found.restype, found.argtypes = result, arguments
    return found


def _ask(name: str) -> bytes:
    return cast(bytes, function(name, ctypes.c_char_p)())


@functools.cache
def describe() -> Description:
    return cast(Description, json.loads(_ask("describe")))


def device() -> Device:
    """This makes a CUDA context."""
    found = json.loads(_ask("device"))
    if isinstance(found, str):
        raise ConvpackError(found)
    return cast(Device, found)


def tuning_path() -> Path:
    if not (path := _ask("tuning_path")):
        raise ConvpackError("there is no place for a tuning file: set CONVPACK_TUNING to a path")
    return Path(os.fsdecode(path))
