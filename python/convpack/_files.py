"""Reading models, and writing files so that a failure leaves nothing behind."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from convpack import _graph
from convpack._errors import ConvpackError, first_line

# Protocol buffers stop at 2 GiB. The rest is room for the graph.
_LARGEST_INLINE_WEIGHTS = 1800 * 2**20

_SOURCES = "convpack.external_files"

_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer, not the model itself: run `git lfs pull`",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint: export the model to ONNX first",
    b"\x80\x02": "a pickle, such as a PyTorch checkpoint: export the model to ONNX first",
}


def load(path: Path) -> ir.Model:
    try:
        with path.open("rb") as file:
            head = file.read(32)
        for magic, description in _OTHER_FORMATS.items():
            if head.startswith(magic):
                raise ConvpackError(f"{path} is {description}")
        if not head:
            raise ConvpackError(f"{path} is empty")
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise ConvpackError(f"cannot read {path}: {error.strerror}") from error
    except DecodeError as error:
        raise ConvpackError(f"{path} is not an ONNX model, or is cut short") from error
    return from_proto(proto, str(path), path.parent)


def from_proto(proto: onnx.ModelProto, label: str, folder: Path | None = None) -> ir.Model:
    if not proto.HasField("graph") or not proto.opset_import:
        raise ConvpackError(f"{label} is not an ONNX model, or is cut short")
    try:
        model = ir.serde.deserialize_model(proto)
        model.graph.sort()  # ONNX asks for sorted nodes, but ONNX Runtime does not.
        for value in _weights(model):
            if isinstance(value.const_value, ir.serde.TensorProtoTensor):
                value.const_value.numpy()  # Raises if the data does not fill the shape.
    except Exception as error:
        cause = first_line(error.__cause__ or error)
        raise ConvpackError(f"{label} is not a valid ONNX model: {cause}") from error
    for holder, tensor in _external_tensors(model):
        if folder is None:
            raise ConvpackError(f"{label} has external data that is not loaded: pass its path")
        loaded = _read_external(tensor, label, folder)
        if isinstance(holder, ir.Value):
            holder.const_value = loaded
        else:
            node, name = holder
            node.attributes[name] = ir.AttrTensor(name, loaded)
        model.meta.setdefault(_SOURCES, set()).add(folder / tensor.location)
    return model


def external_files(model: ir.Model) -> set[Path]:
    """The files from which `load` took the external data of `model`."""
    return set(model.meta.get(_SOURCES, ()))


def _weights(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.initializers.values()


def _external_tensors(
    model: ir.Model,
) -> Iterator[tuple[ir.Value | tuple[ir.Node, str], ir.ExternalTensor]]:
    for value in _weights(model):
        if isinstance(value.const_value, ir.ExternalTensor):
            yield value, value.const_value
    for node in _graph.nodes_with_functions(model):
        for name, found in list(node.attributes.items()):
            if isinstance(found.value, ir.ExternalTensor):
                yield (node, name), found.value


def _read_external(tensor: ir.ExternalTensor, label: str, folder: Path) -> ir.TensorProtocol:
    # The location is judged as written. Links are followed, as a Hugging Face cache needs, but
    # only into the folder that holds the model or the model's own target.
    location = Path(tensor.location)
    file = folder / location
    homes = (folder.resolve(), Path(label).resolve().parent)
    escapes = location.is_absolute() or ".." in location.parts
    if escapes or not any(file.resolve().is_relative_to(home) for home in homes):
        raise ConvpackError(f"{label} names external data outside its folder: {location}")
    if not file.is_file():
        raise ConvpackError(f"{label} needs the external data file {file}, which is missing")
    if file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise ConvpackError(f"{file}, the external data of {label}, is cut short")
    if tensor.dtype.bitwidth < 8:
        packed = np.fromfile(file, np.uint8, tensor.nbytes, offset=tensor.offset or 0)
        return ir.PackedTensor(packed, tensor.dtype, shape=tensor.shape, name=tensor.name)
    array = np.fromfile(file, tensor.dtype.numpy(), tensor.size, offset=tensor.offset or 0)
    return ir.Tensor(array.reshape(tensor.shape.numpy()), tensor.dtype, name=tensor.name)


def weight_bytes(model: ir.Model) -> int:
    tensors = (value.const_value for value in _weights(model))
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def needs_external_data(model: ir.Model) -> bool:
    return weight_bytes(model) > _LARGEST_INLINE_WEIGHTS


def data_file(path: Path) -> Path:
    return path.with_name(path.name + ".data")


def write(model: ir.Model, path: Path) -> None:
    external = data_file(path).name if needs_external_data(model) else None
    ir.save(model, path, format="protobuf", external_data=external)


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Give a place to write `path` and its companions, which take their places on success."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".convpack-") as scratch:
            yield Path(scratch, path.name)
            # The main file goes last, so that it never names data which is not there yet.
            written = sorted(Path(scratch).iterdir(), key=lambda file: file.name == path.name)
            for file in written:
                with file.open("rb") as stream:
                    os.fsync(stream.fileno())
            for file in written:
                file.replace(path.parent / file.name)
    except OSError as error:
        raise ConvpackError(f"cannot write {path}: {error.strerror or error}") from error


def check_target(target: Path, others: Iterable[Path]) -> None:
    """Refuse a bad place before the work, and above all one that would destroy the input."""
    for other in others:
        both_exist = target.exists() and other.exists()
        if target.resolve() == other.resolve() or (both_exist and target.samefile(other)):
            raise ConvpackError(f"writing {target} would overwrite {other}: choose another name")
    if target.exists() and not target.is_file():
        raise ConvpackError(f"cannot write {target}: it exists, and is not a regular file")
    if not target.parent.is_dir():
        raise ConvpackError(f"cannot write {target}: there is no folder {target.parent}")
