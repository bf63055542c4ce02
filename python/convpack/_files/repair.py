"""Restates what ONNX Runtime accepts, and the libraries that we rewrite with do not."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from onnx import helper, numpy_helper

# A few bytes of sparse tensor can stand for any number of zeros.
_MOST_SPARSE_ELEMENTS = 2**28


def repair(model: onnx.ModelProto) -> None:
    """Raises ValueError for what cannot be restated."""
    for value in (*model.graph.input, *model.graph.output):
        name: str | bytes = value.name
        if isinstance(name, bytes):
            raise ValueError(f"the name {name!r} of an input or output is not UTF-8")
    room = _MOST_SPARSE_ELEMENTS

    def dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        nonlocal room
        if (room := room - abs(math.prod(sparse.dims))) < 0:
            raise ValueError(f"its sparse tensors exceed {_MOST_SPARSE_ELEMENTS:,} elements")
        return _dense(sparse)

    for message in [m for m in _with_text_decoded(model) if _may_need_repair(m)]:
        if isinstance(message, onnx.GraphProto):
            message.initializer.extend(map(dense, message.sparse_initializer))
            message.ClearField("sparse_initializer")
            continue
        for attribute in message.attribute:
            if attribute.ref_attr_name:
                continue
            if attribute.name == "sparse_value":
                tensor = dense(attribute.sparse_tensor)
            elif attribute.name == "value_string":
                tensor = _strings([attribute.s], [])
            elif attribute.name == "value_strings":
                tensor = _strings(list(attribute.strings), [len(attribute.strings)])
            else:
                continue
            attribute.CopyFrom(helper.make_attribute("value", tensor))


def _may_need_repair(message: Message) -> bool:
    if isinstance(message, onnx.NodeProto):
        return message.op_type == "Constant" and message.domain in ("", "ai.onnx")
    return isinstance(message, onnx.GraphProto)


def _with_text_decoded(root: Message) -> Iterator[Any]:
    """Every message. Protocol buffers give text that is not UTF-8 as bytes, and will not take it
    back. Read as Latin-1, it loses nothing."""
    pending: list[Any] = [root]
    while pending:
        yield (message := pending.pop())
        if isinstance(message, onnx.TensorProto):  # Listing its fields would copy its data.
            names = ("name", "doc_string", "metadata_props")
            fields = [(message.DESCRIPTOR.fields_by_name[n], getattr(message, n)) for n in names]
        else:
            fields = message.ListFields()
        for field, value in fields:
            if field.type == FieldDescriptor.TYPE_MESSAGE:
                pending += [value] if isinstance(value, Message) else value
            elif field.type != FieldDescriptor.TYPE_STRING or isinstance(value, str):
                continue
            elif isinstance(value, bytes):
                setattr(message, field.name, value.decode("latin-1"))
            else:
                for index, text in enumerate(value):
                    if isinstance(text, bytes):
                        value[index] = text.decode("latin-1")


def _strings(values: list[bytes], shape: list[int]) -> onnx.TensorProto:
    return onnx.TensorProto(data_type=onnx.TensorProto.STRING, dims=shape, string_data=values)


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name, shape = sparse.values.name, tuple(sparse.dims)
    if sparse.values.external_data or sparse.indices.external_data:
        raise ValueError(f"the sparse tensor {name!r} has external data")
    values = numpy_helper.to_array(sparse.values)
    array = np.full(math.prod(shape), "" if values.dtype == object else 0, values.dtype)
    if values.size:
        indices = numpy_helper.to_array(sparse.indices).astype(np.int64)
        if indices.ndim == 2:
            indices = np.ravel_multi_index(tuple(indices.T), shape)
        if indices.shape != values.shape or not 0 <= indices.min() <= indices.max() < array.size:
            raise ValueError(f"the indices of the sparse tensor {name!r} do not fit it")
        array[indices] = values
    return numpy_helper.from_array(array.reshape(shape), name)
