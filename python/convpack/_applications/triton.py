"""A model's folder in a repository for Triton Inference Server."""

import os
import shutil
import tempfile
from pathlib import Path

import onnx_ir as ir
from google.protobuf.text_encoding import CEscape

from convpack import _files, _library
from convpack._errors import ConvpackError

_DEFAULT_BATCH = 8
_TYPES = {
    **{name: name for name in ("BOOL", "STRING")},
    **{f"{kind}{bits}": f"{kind}{bits}" for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)},
    **{"FLOAT16": "FP16", "FLOAT": "FP32", "DOUBLE": "FP64", "BFLOAT16": "BF16"},
}


def configuration(model: ir.Model, served: Path, max_batch_size: int | None, instances: int) -> str:
    """`served` is the model's folder as the server sees it."""
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    values = [*inputs, *model.graph.outputs]
    if max_batch_size is None:
        # An open first axis of another name may count detections, which Triton must not split.
        names = set(map(_batch_name, values))
        max_batch_size = _DEFAULT_BATCH if len(names) == 1 and None not in names else 0
    is_batched, library = max_batch_size > 0, served / Path(_library.library_path()).name
    lines = [
        f"name: {_quoted(served.name)}",
        'backend: "onnxruntime"',
        f"max_batch_size: {max_batch_size}",
        *(f"input {{ {_described(value, is_batched)} }}" for value in inputs),
        *(f"output {{ {_described(value, is_batched)} }}" for value in model.graph.outputs),
        *(["dynamic_batching { }"] if is_batched else []),
        f"instance_group {{ kind: KIND_GPU count: {instances} }}",
        f"model_operations {{ op_library_filename: {_quoted(str(library))} }}",
    ]
    return "\n".join(lines) + "\n"


def check_place(folder: Path) -> None:
    if os.path.lexists(folder):
        raise ConvpackError(f"{folder} exists already: remove it, or choose another --name")


def write(model: ir.Model, config: str, folder: Path) -> None:
    """All at once, since a running server may be watching the repository."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".convpack-") as scratch:
            new = Path(scratch, "model")
            (new / "1").mkdir(parents=True)
            _files.write(model, new / "1" / "model.onnx")
            (new / "config.pbtxt").write_text(config)
            shutil.copy(_library.library_path(), new)
            new.rename(folder)
    except OSError as error:
        raise ConvpackError(f"cannot write {folder}: {error.strerror or error}") from error


def _quoted(text: str) -> str:
    return f'"{CEscape(os.fsencode(text), as_utf8=False)}"'


def _batch_name(value: ir.Value) -> str | None:
    first = next(iter(value.shape or ()), None)
    return first.value if isinstance(first, ir.SymbolicDim) else None


def _described(value: ir.Value, is_batched: bool) -> str:
    name, dtype = value.name or "", value.dtype
    if not isinstance(value.type, ir.TensorType) or dtype is None or dtype.name not in _TYPES:
        raise ConvpackError(f"Triton has no type for {name!r}, which is {value.type}")
    if not value.shape:
        raise ConvpackError(f"Triton needs {name!r} to have a declared shape, of at least one axis")
    sizes = [size if isinstance(size, int) and size >= 0 else -1 for size in value.shape]
    if is_batched and (first := sizes.pop(0)) != -1:
        raise ConvpackError(
            f"Triton cannot batch {name!r}, whose first axis is fixed at {first}: "
            "export the model with an open batch, or give --max-batch-size 0"
        )
    shape = f"dims: {sizes}" if sizes else "dims: [1] reshape { }"
    return f"name: {_quoted(name)} data_type: TYPE_{_TYPES[dtype.name]} {shape}"
