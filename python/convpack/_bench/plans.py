"""What the library would launch for a region on an H100. This needs no GPU."""

import ctypes
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from convpack import _library
from convpack._errors import ConvpackError
from convpack._rewriter.format.steps import Step
from convpack._rewriter.format.text import write_steps
from convpack._rewriter.format.weights import constants_by_flat, flat_tensor

InputShapes = Sequence[Sequence[int]]


def plans(steps: Sequence[Step], *runs: InputShapes) -> list[dict[str, Any]]:
    """One for each set of shapes, as one session would make them: only the first packs weights."""
    flats = [
        np.frombuffer(flat_tensor(constants, dtype, "").tobytes() if constants else b"", np.uint8)
        for dtype, constants in constants_by_flat(steps).items()
    ]
    weights = np.array([(flat.ctypes.data, flat.nbytes) for flat in flats], np.int64)
    sizes = np.array([size for shapes in runs for shape in shapes for size in shape], np.int64)
    pointer, text = ctypes.c_void_p, ctypes.c_char_p
    plan = _library.function("plan", text, text, pointer, pointer, ctypes.c_int)
    answer = plan(write_steps(steps).encode(), weights.ctypes.data, sizes.ctypes.data, sizes.size)
    found: str | list[dict[str, Any]] = json.loads(answer)
    if isinstance(found, str):
        raise ConvpackError(found)
    return found
