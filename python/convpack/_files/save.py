"""Writes a model, without holding a second copy of its weights."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

# Protocol buffers stop at 2 GiB. The rest is room for the graph.
_LARGEST_INLINE_WEIGHTS = 1800 * 2**20


def weight_bytes(model: ir.Model) -> int:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return sum(value.const_value.nbytes for value in values if value.const_value is not None)


def needs_external_data(model: ir.Model) -> bool:
    return weight_bytes(model) > _LARGEST_INLINE_WEIGHTS


def data_file(path: Path) -> Path:
    return path.with_name(path.name + ".data")


def write(model: ir.Model, path: Path) -> None:
    if needs_external_data(model):
        ir.save(model, path, format="protobuf", external_data=data_file(path).name)
        return
    # The library would copy the weights into a message, and that message into bytes.
    proto, tensors = _without_weights(model)
    entries = []
    for stub in proto.graph.initializer:
        tensor = tensors.get(stub.name)
        size, start = (tensor.nbytes if tensor is not None else 0), stub.SerializeToString()
        if tensor is not None:
            start += _opening(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, size)
        start = _opening(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(start) + size) + start
        entries.append((start, tensor, size))
    proto.graph.ClearField("initializer")
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    length = len(graph) + sum(len(start) + size for start, _, size in entries)
    with path.open("wb") as file:
        file.write(proto.SerializeToString())
        file.write(_opening(onnx.ModelProto.GRAPH_FIELD_NUMBER, length) + graph)
        for start, tensor, _ in entries:
            file.write(start)
            if tensor is not None:
                file.write(_bytes_of(tensor))


def _without_weights(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
    """The main graph's numeric initializers lack their data, which is given by name."""
    values = model.graph.initializers
    tensors = {
        name: tensor
        for name, value in values.items()
        if (tensor := value.const_value) is not None and tensor.dtype != ir.DataType.STRING
    }
    try:
        for name, tensor in tensors.items():
            values[name].const_value = ir.Tensor(
                np.empty(0, tensor.dtype.numpy()),
                doc_string=tensor.doc_string,
                metadata_props=dict(tensor.metadata_props),
            )
        proto = ir.serde.serialize_model(model)
    finally:
        for name, tensor in tensors.items():
            values[name].const_value = tensor
    for stub in proto.graph.initializer:
        if stub.name in tensors:
            stub.dims[:] = tensors[stub.name].shape.numpy()
            stub.ClearField("raw_data")
    return proto, tensors


def _bytes_of(tensor: ir.TensorProtocol) -> bytes | memoryview:
    if tensor.dtype.bitwidth < 8:
        return tensor.tobytes()
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data


def _opening(field: int, length: int) -> bytes:
    """Of a field of that many bytes: its tag, and the length in groups of seven bits."""
    groups = [length >> shift & 127 for shift in range(0, length.bit_length() or 1, 7)]
    return bytes([field << 3 | 2, *(group | 128 for group in groups[:-1]), groups[-1]])
