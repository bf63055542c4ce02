"""The shared library: where it is, and what it says of itself and of the machine."""

import ctypes
import functools
import json
import sys
from pathlib import Path
from typing import TypedDict, cast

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
    driver_cuda: int
    gpus: list[Gpu]
    obstacle: str


def library_path() -> str:
    """The path of `libconvpack.so`, for `SessionOptions.register_custom_ops_library`."""
    # An editable install spreads the package over two folders.
    for folder in sys.modules["convpack"].__path__:
        path = Path(folder, _FILE_NAME)
        if path.is_file():
            return str(path.resolve())
    raise ConvpackError(f"{_FILE_NAME} is missing: install convpack with pip, which builds it")


@functools.cache
def describe() -> Description:
    try:
        function = ctypes.CDLL(library_path()).convpack_private_describe
    except OSError as error:
        raise ConvpackError(f"cannot load {_FILE_NAME}: {error}") from error
    function.restype = ctypes.c_char_p
    return cast(Description, json.loads(function()))
