"""A released node, with its attributes checked and its inputs named."""

from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from convpack._errors import ConvpackError

Array = npt.NDArray[Any]

DOMAIN = "convpack"
_PLUGIN_ATTRIBUTES = {"plugin_namespace": DOMAIN, "plugin_version": "1"}
_LARGEST_ATTRIBUTE = 2**20

_INT, _INTS = ir.AttributeType.INT, ir.AttributeType.INTS
_FLOAT = ir.AttributeType.FLOAT

# An attribute has a type, or a list of choices.
_Schema = dict[str, ir.AttributeType | tuple[object, ...]]

_FLAG = (0, 1)
_LAYOUT = ("NC", "NCW", "NWC", "NCHW", "NHWC", "NCDHW", "NDHWC")
_ACTIVATIONS = (
    *("identity", "relu", "clip", "leaky_relu", "hard_sigmoid", "hard_swish"),
    *("sigmoid", "silu", "gelu", "gelu_tanh"),
)


def _activation(prefix: str = "") -> _Schema:
    return {f"{prefix}activation": _ACTIVATIONS, f"{prefix}alpha": _FLOAT, f"{prefix}beta": _FLOAT}


def _grid(prefix: str) -> _Schema:
    return {f"{prefix}_scale": _FLOAT, f"{prefix}_zero_point": _INT}


def _each(kind: ir.AttributeType, *names: str) -> _Schema:
    return dict.fromkeys(names, kind)


_WINDOW: _Schema = {
    **_each(_INTS, "kernel_shape", "strides", "dilations", "pads"),
    "auto_pad": ("NOTSET", "SAME_UPPER", "SAME_LOWER"),
}
_EPILOGUE: _Schema = {
    **_activation(),
    "residual": ("none", "before", "after"),
    "residual_layout": _LAYOUT,
    "post_affine": _FLAG,
}
_INTEGER_EPILOGUE: _Schema = {
    **_each(_INT, "x_zero_point", "inner_min", "inner_max"),
    "inner_scale": _FLOAT,
    "residual": ("none", "before"),
    "residual_layout": _LAYOUT,
    **(_grid("residual") | _activation() | _grid("y")),
}
_SHIFT: _Schema = {
    **_each(_INTS, "shifts", "ring", "strides"),
    "frames": _INT,
    "border": ("zero", "keep", "wrap", "ring"),
    "ceil_mode": _FLAG,
}
_REDUCTION: _Schema = {"reduction": ("max", "average")}
_POOL: _Schema = {**_WINDOW, **_REDUCTION, "ceil_mode": _FLAG, "count_include_pad": _FLAG}
_FILTERS, _HIDDEN = _each(_INT, "filters"), _each(_INT, "hidden")
_CHANNELS = _each(_INT, "channels")
_DENSE = _CHANNELS | _FILTERS | _EPILOGUE
_CONV = _CHANNELS | _FILTERS | _WINDOW | _each(_INT, "group")
_TRANSPOSED = _CONV | _each(_INTS, "output_padding")
_BITS: _Schema = {"weight_bits": (4, 8, 16)}
_GRIDS = _grid("x") | _grid("y")
_EXPANSION, _DEPTHWISE = _activation("expansion_"), _activation("depthwise_")

_LAYER = "weights table"
_INTEGER_LAYER = "weights table bias"
_FIRST, _SECOND = "expansion_weights expansion_table", "depthwise_weights depthwise_table"

# The inputs between x and any further parts or residual, and the attributes besides the layouts.
OPERATORS: dict[str, tuple[str, _Schema]] = {
    "ConvBiasAct": (_LAYER, _CONV | _EPILOGUE),
    "VolumeConv": (_LAYER, _CONV | _EPILOGUE),
    "ConvTransposeBiasAct": (_LAYER, _TRANSPOSED | _EPILOGUE),
    "ShiftConv": (_LAYER, _SHIFT | _FILTERS | _EPILOGUE),
    "Shift": ("", _SHIFT),
    "BatchNormAct": ("table", _CHANNELS | _EPILOGUE),
    "TrainingBatchNorm": ("table", _CHANNELS | _EPILOGUE | _each(_FLOAT, "epsilon")),
    "WindowPool": ("", _POOL),
    "GlobalPool": ("", _REDUCTION),
    "Magnify": (
        "",
        {"factors": _INTS, "sampling": ("nearest", "half_pixel", "align_corners", "asymmetric")},
    ),
    "FullyConnected": (_LAYER, _DENSE),
    "ConcatConv": (_LAYER, _FILTERS | _EPILOGUE | _each(_INTS, "parts", "last_strides")),
    "NormConv": (f"{_LAYER} norm_table", _FILTERS | _EPILOGUE | _each(_INTS, "parts")),
    "GatedConv": (f"{_LAYER} gate", _DENSE),
    "SqueezeExcite": (
        f"squeeze_weights squeeze_table {_LAYER}",
        _CHANNELS | _HIDDEN | _activation("squeeze_") | _activation(),
    ),
    "ExpandedDepthwise": (f"{_FIRST} {_LAYER}", _DENSE | _WINDOW | _EXPANSION),
    "SeparableConv": (f"{_SECOND} {_LAYER}", _DENSE | _WINDOW | _DEPTHWISE),
    "InvertedResidual": (
        f"{_FIRST} {_SECOND} {_LAYER}",
        _DENSE | _WINDOW | _HIDDEN | _EXPANSION | _DEPTHWISE,
    ),
    "ConvMaxPool": (
        _LAYER,
        _DENSE | _WINDOW | _each(_INTS, "pool_shape", "pool_strides", "pool_pads"),
    ),
    "QuantizedConv": (_INTEGER_LAYER, _CONV | _INTEGER_EPILOGUE),
    "IntegerConv": (_INTEGER_LAYER, _CONV | _INTEGER_EPILOGUE | _BITS),
    "IntegerConvToFloat": (_INTEGER_LAYER, _CONV | _INTEGER_EPILOGUE | _BITS),
    "IntegerConvTranspose": (
        _INTEGER_LAYER,
        _TRANSPOSED | _INTEGER_EPILOGUE | {"weight_bits": (8, 16)},
    ),
    "IntegerShiftConv": (_INTEGER_LAYER, _SHIFT | _FILTERS | _INTEGER_EPILOGUE),
    "QuantizedMaxPool": ("", _WINDOW | {"ceil_mode": _FLAG}),
    "IntegerPool": ("", _POOL | _GRIDS),
    "IntegerGlobalPool": ("", _REDUCTION | _GRIDS),
    "IntegerElementwise": (
        "",
        {
            "operation": ("none", "add", "multiply"),
            "residual_layout": _LAYOUT,
            **(_GRIDS | _grid("residual") | _activation()),
        },
    ),
    "Quantize": ("sample", _grid("y") | _each(_INT, "extra_channels")),
    "Dequantize": ("", _grid("x")),
}


class Released:
    """`node["name"]` is an attribute."""

    def __init__(self, node: ir.Node) -> None:
        self.node = node
        self.require(node.op_type in OPERATORS, "this release does not know that operator")
        fixed, schema = OPERATORS[node.op_type]
        self._attributes = self._read({"x_layout": _LAYOUT, "y_layout": _LAYOUT, **schema})
        self.axes = len(self["x_layout"]) - 2
        """How many are spatial."""

        names = ["x", *fixed.split()]
        names += [f"x{index}" for index in range(1, len(self.get("parts", ())))]
        if self.get("residual", self.get("operation", "none")) != "none":
            names.append("residual")
        given = [value for value in node.inputs if value is not None]
        self.require(
            len(given) == len(node.inputs) == len(names) and len(node.outputs) == 1,
            f"it needs one output, and the inputs {', '.join(names)}",
        )
        self.inputs = dict(zip(names, given, strict=True))
        self.output = node.outputs[0]

    def _read(self, schema: _Schema) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, attribute in self.node.attributes.items():
            if name in _PLUGIN_ATTRIBUTES and attribute.value == _PLUGIN_ATTRIBUTES[name]:
                continue
            self.require(name in schema, f"this release does not know its attribute {name!r}")
            rule = schema[name]
            fits = attribute.value in rule if isinstance(rule, tuple) else attribute.type == rule
            self.require(fits, f"attribute {name!r} cannot be {attribute.value!r}")
            values[name] = list(attribute.value) if rule == _INTS else attribute.value
        for name in schema:
            self.require(name in values, f"attribute {name!r} is missing")
        return values

    def __getitem__(self, name: str) -> Any:
        return self._attributes[name]

    def get(self, name: str, default: Any) -> Any:
        return self._attributes.get(name, default)

    def error(self, problem: str) -> ConvpackError:
        node = self.node
        return ConvpackError(f"cannot read node {node.name!r}, a {node.op_type}: {problem}")

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise self.error(problem)

    def numbers(self, name: str, count: int, least: int = 1) -> list[int]:
        values: list[int] = np.atleast_1d(self[name]).tolist()
        self.require(
            len(values) == count and all(least <= n <= _LARGEST_ATTRIBUTE for n in values),
            f"attribute {name!r} needs {count} value(s) from {least} to {_LARGEST_ATTRIBUTE}",
        )
        return values

    def number(self, name: str, least: int = 1) -> int:
        return self.numbers(name, 1, least)[0]

    def scale(self, name: str) -> float:
        self.require(0 < self[name] < np.inf, f"attribute {name!r} must be a positive number")
        return float(self[name])

    def window(self) -> dict[str, Any]:
        """The attributes of a standard Conv or pool."""
        self.require(self.axes, "a window needs a layout with a spatial axis")
        window: dict[str, Any] = {
            name: self.numbers(name, self.axes) for name in ("kernel_shape", "strides", "dilations")
        }
        if set(window["dilations"]) == {1}:
            del window["dilations"]  # Pools have no such attribute in older opsets.
        if self["auto_pad"] != "NOTSET":
            return window | {"auto_pad": self["auto_pad"]}
        return window | {"pads": self.numbers("pads", 2 * self.axes, least=0)}

    def constant(self, name: str, dtype: ir.DataType, *shape: int) -> Array:
        value = self.inputs[name]
        tensor = None if value.is_graph_input() else ir.convenience.get_const_tensor(value)
        if tensor is None:
            raise self.error(f"its input {name!r} is not a constant")
        self.require(
            (tensor.dtype, tensor.shape.numpy()) == (dtype, shape),
            f"its input {name!r} must be {dtype.name.lower()} of shape {list(shape)}",
        )
        return tensor.numpy()
