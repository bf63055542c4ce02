"""Reads a model. Each tensor becomes one NumPy array, so that nothing later copies it to look."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from convpack._errors import ConvpackError, describe, first_line
from convpack._files.repair import repair

_SOURCES = "convpack.external_files"

_EXPORT = "export the model to ONNX first"
_TO_BINARY = "save it in binary, with onnx.save(onnx.load(path, format={!r}), 'model.onnx')"
_TEXT_START = rb"(\xef\xbb\xbf)?\s*"

# By how they start.
_OTHER_FORMATS = {
    rb"\Z": "empty",
    rb"version https://git-lfs": "a Git LFS pointer, not the model itself: run `git lfs pull`",
    rb"PK\x03\x04": f"a zip archive, such as a PyTorch checkpoint: unpack it, or {_EXPORT}",
    rb"\x80[\x02-\x05]": f"a pickle, such as a PyTorch checkpoint: {_EXPORT}",
    rb"....ORTM": "in ONNX Runtime's own .ort format: use the .onnx file that it was made from",
    rb"....TFL3": f"a TensorFlow Lite model: {_EXPORT}",
    rb"\x89HDF": f"an HDF5 file, such as a Keras model: {_EXPORT}",
    rb"\x1f\x8b": "compressed with gzip: unpack it first",
    rb"BZh": "compressed with bzip2: unpack it first",
    rb"\xfd7zXZ": "compressed with xz: unpack it first",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it first",
    rb"[^\x08].{256}ustar": "a tar archive: unpack it first",
    _TEXT_START + rb"<(?i:!doctype|html)": "a web page, not the model itself: download it again",
    _TEXT_START + rb"<\s*ir_version": f"a model as text: {_TO_BINARY.format('onnxtxt')}",
    _TEXT_START + rb"ir_version": f"a model as text: {_TO_BINARY.format('textproto')}",
    _TEXT_START + rb'\{\s*"ir_?[vV]ersion': f"a model as JSON text: {_TO_BINARY.format('json')}",
}


def load(path: Path) -> ir.Model:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ConvpackError(f"cannot read {path}: {error.strerror}") from error
    for start, description in _OTHER_FORMATS.items():
        if re.match(start, content, re.DOTALL):
            raise ConvpackError(f"{path} is {description}")
    try:
        proto = onnx.ModelProto.FromString(content)
    except DecodeError as error:
        raise ConvpackError(f"{path} is not an ONNX model, or is cut short") from error
    del content
    return from_proto(proto, str(path), path)


def from_path_or_bytes(source: Path | bytes) -> ir.Model:
    """As ONNX Runtime's sessions take a model."""
    if isinstance(source, Path):
        return load(source)
    try:
        return from_proto(onnx.ModelProto.FromString(source), "the model")
    except DecodeError as error:
        raise ConvpackError("the bytes are not an ONNX model, or are cut short") from error


def from_proto(proto: onnx.ModelProto, label: str, path: Path | None = None) -> ir.Model:
    """It may change `proto`. External data is looked for beside `path`."""
    if not proto.HasField("graph") or not proto.opset_import:
        raise ConvpackError(f"{label} is not an ONNX model, or is cut short")
    sources: set[Path] = set()

    def in_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, ir.StringTensor):
            strings = list(tensor.string_data())
            loaded: ir.TensorProtocol = ir.StringTensor(strings, shape=tensor.shape)
        elif not isinstance(tensor, ir.ExternalTensor):
            loaded = ir.Tensor(tensor.numpy(), tensor.dtype)
        elif path is None:
            raise ConvpackError(f"{label} has external data that is not loaded: pass its path")
        else:
            sources.add(file := _external_file(tensor, path))
            loaded = _read_external(tensor, file)
        loaded.name, loaded.doc_string = tensor.name, tensor.doc_string
        loaded.metadata_props.update(tensor.metadata_props)
        return loaded

    try:
        repair(proto)
        model = ir.serde.deserialize_model(proto)
        model.graph.sort()  # ONNX asks for sorted nodes, but ONNX Runtime does not.
        _replace_tensors(model, in_memory)
    except (ConvpackError, MemoryError):
        raise
    except OSError as error:
        raise ConvpackError(f"cannot read the data of {label}: {describe(error)}") from error
    except Exception as error:
        cause = first_line(error.__cause__ or error)
        raise ConvpackError(f"{label} is not a valid ONNX model: {cause}") from error
    model.meta[_SOURCES] = sources
    return model


def external_files(model: ir.Model) -> set[Path]:
    """The files from which `load` took the external data of `model`."""
    return set(model.meta.get(_SOURCES, ()))


def _replace_tensors(
    model: ir.Model, replace: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> None:
    """All of them, since any one that is left would keep the whole message in memory."""
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in (body, *body.subgraphs()):
            for value in graph.initializers.values():
                if value.const_value is not None:
                    value.const_value = replace(value.const_value)
        for node in body.all_nodes():
            for name, found in list(node.attributes.items()):
                if found.type == ir.AttributeType.TENSOR and not found.is_ref():
                    node.attributes[name] = ir.AttrTensor(
                        name, replace(found.value), found.doc_string
                    )


def _external_file(tensor: ir.ExternalTensor, model: Path) -> Path:
    # The location is judged as written. Links are followed, as a Hugging Face cache needs, but
    # only into the folder that holds the model or the model's own target.
    location, folders = Path(tensor.location), (model.parent, model.resolve().parent)
    outside = ConvpackError(f"{model} names external data outside its folder: {location}")
    if location.is_absolute() or ".." in location.parts:
        raise outside
    file = next((folder / location for folder in folders if (folder / location).is_file()), None)
    if file is None:
        raise ConvpackError(
            f"{model} needs the external data file {model.parent / location}, which is missing"
        )
    if not any(file.resolve().is_relative_to(folder.resolve()) for folder in folders):
        raise outside
    if file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise ConvpackError(f"{file}, the external data of {model}, is cut short")
    return file


def _read_external(tensor: ir.ExternalTensor, file: Path) -> ir.TensorProtocol:
    if tensor.dtype.bitwidth < 8:
        packed = np.fromfile(file, np.uint8, tensor.nbytes, offset=tensor.offset or 0)
        return ir.PackedTensor(packed, tensor.dtype, shape=tensor.shape)
    array = np.fromfile(file, tensor.dtype.numpy(), tensor.size, offset=tensor.offset or 0)
    return ir.Tensor(array.reshape(tensor.shape.numpy()), tensor.dtype)
