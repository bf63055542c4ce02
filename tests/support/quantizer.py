"""Models as onnxruntime.quantization writes them."""

import logging
import tempfile
from pathlib import Path

import onnx
import onnx_ir as ir
from onnxruntime import quantization

from convpack._rewriter.verify.widen import widened
from support.graphs import Graph, ints
from support.sessions import stock_session


class _Feeds(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


def quantized(
    model,
    feeds,
    form="QDQ",
    activations="QInt8",
    weights="QInt8",
    per_channel=True,
    op_types=None,
    **extra,
):
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "source.onnx"), Path(folder, "result.onnx")
        onnx.save(model, source)
        logging.disable(logging.WARNING)
        try:
            quantization.quantize_static(
                source,
                result,
                _Feeds(feeds),
                quantization.QuantFormat[form],
                op_types_to_quantize=op_types,
                per_channel=per_channel,
                activation_type=quantization.QuantType[activations],
                weight_type=quantization.QuantType[weights],
                extra_options=extra,
            )
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(result)


def exact_result(model, feeds):
    """Some CPUs saturate in the middle of a QLinearConv, unless its weights are unsigned."""
    return stock_session(ir.to_proto(widened(ir.from_proto(model)))).run(None, feeds)


def residual_network(shape, opset=17, classifies=True):
    g = Graph(x=shape, opset=opset)
    y = g.MaxPool(g.Relu(g.conv("x", 3, 16, strides=[2, 2])), kernel_shape=[3, 3], pads=[1] * 4)
    inner = g.HardSwish(g.conv(g.Relu(g.conv(y, 16, 48, 1)), 48, 48, group=48))
    y = g.Relu(g.Add(g.conv(inner, 48, 32), g.conv(y, 16, 32, 1)))
    if not classifies:
        return g.model(g.conv(y, 32, 16))
    y = g.Concat(g.Mul(y, g.Sigmoid(g.conv(y, 32, 32, 1))), g.LeakyRelu(y), axis=1)
    y = g.conv(g.AveragePool(y, kernel_shape=[2, 2]), 64, 16)
    return g.model(
        g.Gemm(g.Flatten(g.GlobalAveragePool(y)), g.normal(10, 16), g.normal(10), transB=1)
    )


def decoder_network(shape):
    """With a shift, a transposed convolution, and a last layer named "last"."""
    g = Graph(x=shape)
    y = g.conv(g.Relu(g.conv("x", 3, 16, strides=[2, 2])), 16, 16, 1)
    y = g.conv(g.Pad(y, ints(0, 0, 1, 0, 0, 0, -1, 0)), 16, 16, 1)
    y = g.ConvTranspose(y, g.normal(16, 16, 2, 2) / 4, strides=[2, 2])
    y = g.Mul(g.AveragePool(y, kernel_shape=[3, 3]), g.Sigmoid(g.GlobalAveragePool(y)))
    return g.model(g.conv(y, 16, 5, name="last"))
