"""Every operator and some regions, as jobs for the plugins' host."""

import dataclasses
import itertools

import numpy as np
import onnx_ir as ir

from support import plugin_jobs as jobs
from support.cases import (
    ARITHMETIC,
    Expectation,
    conv,
    conv_transpose,
    depthwise,
    fully_connected,
    global_pool,
    magnify,
    norm,
    pool,
    shift,
    shift_conv,
    training_norm,
)
from support.merged_cases import HALF_TYPES, one_of_each
from support.opset1.base import is_table
from support.regions import Region

FIRST = {"x_layout": "NCHW", "y_layout": "NCHW"}
EPILOGUE = FIRST | {
    "activation": "leaky_relu",
    "alpha": 0.25,
    "residual": "before",
    "post_affine": 1,
}


def cases(n, h, w, arithmetic="fp16"):
    x = (n, 24, h, w)
    merged = one_of_each(n, h, w, residual="before") if arithmetic in HALF_TYPES else []
    return [
        conv(x, 40, 3, stride=2, **EPILOGUE),
        conv((n, 3, h, w), 16, 5, auto_pad="SAME_UPPER", stride=2, **FIRST),
        conv((n, 19, h, w), 111, **EPILOGUE),
        conv(x, 8, 1, x_layout="NHWC", y_layout="NCHW"),
        conv((n, 24, w), 8, 3, x_layout="NCW", y_layout="NCW"),
        depthwise(x, 3, **EPILOGUE),
        conv_transpose(x, 16, 3, stride=2, pads=1, **EPILOGUE),
        shift_conv(x, 16, lambda c: (c // 8 - 1, 1, 0), frames=2, **EPILOGUE),
        shift(x, lambda c: (0, c % 3 - 1, 1), border="wrap", strides=(2, 1), **FIRST),
        norm(x, **EPILOGUE),
        norm((n, 24, 1, 1), residual_shape=x, **EPILOGUE),
        pool(x, "max", 3, stride=2, ceil_mode=1, **FIRST),
        pool(x, "average", 6, stride=3, pads=0, **FIRST),
        global_pool(x, "average", x_layout="NCHW", y_layout="NC"),
        magnify(x, (2, 3), "half_pixel", **FIRST),
        fully_connected((n, 24), 10),
        conv((n, 8, 3, h, w), 16, 3, x_layout="NCDHW", y_layout="NDHWC"),
        training_norm(x, **EPILOGUE),
        *merged,
    ]


def all_jobs(folder, arithmetic):
    """Every operator in every mix of formats, at two shapes; and each output beside its oracle."""
    dtype = ARITHMETIC[arithmetic][0]
    channels_last = jobs.HWC if dtype == ir.DataType.FLOAT else jobs.HWC8
    expectations = [
        Expectation(cases(*sizes, arithmetic), arithmetic) for sizes in ((2, 5, 7), (4, 9, 12))
    ]
    paths = (folder / str(number) for number in itertools.count())
    texts, outputs = [], []
    for index, case in enumerate(expectations[0].cases):
        for mix in itertools.product((jobs.LINEAR, channels_last), repeat=2):
            formats = {"x": mix[0], "residual": mix[0], "y": mix[1]}
            calls = []
            for expectation in expectations:
                call = []
                for name, array in (
                    expectation.operands[index] | {"y": expectation.results[index]}
                ).items():
                    is_nchw = getattr(case.operator, f"{name}_layout", None) == "NCHW"
                    is_padded = name == "y" and mix[1] == jobs.HWC8 and array.shape[1] % 8
                    form = formats[name] if is_nchw and not is_padded else jobs.LINEAR
                    element = ir.DataType.FLOAT if is_table(name) else dtype
                    call.append(jobs.Buffer(array.shape, element, form, next(paths)))
                    call[-1].write(array)
                calls.append(call)
                outputs.append((call[-1], expectation, index))
            texts.append(
                jobs.job(type(case.operator).__name__, jobs.fields_of(case.operator), calls)
            )
    return texts, outputs


def region_jobs(folder):
    """Regions in every mix of formats, at two shapes; and each output beside its region."""

    def one_layer(region, x):
        return region.conv(x, 16, 3, "relu %0")

    def block(region, x):
        left, right = region.slice(x, 1, 0, 8), region.slice(x, 1, -16, 2**63 - 1)
        low = region.conv_transpose(region.pool(right, "max", 2, 2), 19, 2, 2)
        return region.conv(region.concat(left, low), 8, 3, f"add %0 {left}")

    paths = (folder / f"region{number}" for number in itertools.count())
    texts, outputs = [], []
    for grow, *mix in itertools.product((one_layer, block), *[(jobs.LINEAR, jobs.HWC8)] * 2):
        calls = []
        for n, h, w in (2, 6, 8), (4, 10, 12):
            region = Region()
            x = region.step("input f16", (n, 24, h, w), rank=4)
            region.output(grow(region, x))
            region.feeds["x0"] = region.random.standard_normal(x.shape).astype(np.float16)
            arrays = region.feeds["x0"], *region.expected()
            calls.append(
                [
                    jobs.Buffer(array.shape, ir.DataType.FLOAT16, form, next(paths))
                    for array, form in zip(arrays, mix, strict=True)
                ]
            )
            calls[-1][0].write(arrays[0])
            outputs.append((calls[-1][1], region))
        fields = {"steps": (jobs.CHAR, [*region.text.encode(), 0])}
        for attribute in region.model(for_tensorrt=True).graph.node[0].attribute:
            if attribute.name.startswith("weights"):
                fields[attribute.name] = jobs.INT32, np.frombuffer(attribute.t.raw_data, np.int32)
        texts.append(jobs.job("Region1", fields, calls))
    return texts, outputs


# As release 0.1 stores a WindowPool in an engine. Never edit this.
STORED_POOL = {
    "format_version": (jobs.INT32, [1]),
    "x_layout": (jobs.CHAR, b"NCHW\0"),
    "y_layout": (jobs.CHAR, b"NCHW\0"),
    "reduction": (jobs.CHAR, b"max\0"),
    "ceil_mode": (jobs.INT32, [0]),
    "count_include_pad": (jobs.INT32, [0]),
    "kernel_shape": (jobs.INT32, [2, 2]),
    "strides": (jobs.INT32, [2, 2]),
    "dilations": (jobs.INT32, [1, 1]),
    "pads": (jobs.INT32, [0, 0, 0, 0]),
    "auto_pad": (jobs.CHAR, b"NOTSET\0"),
}

BAD_FIELDS = [
    ({"strides": None}, "field 'strides' is missing"),
    ({"strides": (jobs.FLOAT32, [2, 2])}, "field 'strides' must hold integers"),
    ({"strides": (jobs.INT32, [2])}, "'strides' has 1 values, but needs 2"),
    ({"strides": (jobs.INT32, [])}, "field 'strides' is empty"),
    ({"strides": (jobs.INT64, [2, 2**40])}, "'strides' holds 1099511627776"),
    ({"ceil_mode": (jobs.INT32, [0, 0])}, "field 'ceil_mode' has 2 values"),
    ({"reduction": (jobs.INT32, [1])}, "field 'reduction' must hold a string"),
    ({"reduction": (jobs.CHAR, b"ma")}, "'reduction' is 'ma'"),
    ({"format_version": None}, "field 'format_version' is missing"),
    ({"format_version": (jobs.INT32, [2])}, "is 2, but this release reads up to 1"),
]


def pool_job(changes, x_shape=(1, 8, 4, 4), dtype=ir.DataType.FLOAT):
    fields = {name: field for name, field in (STORED_POOL | changes).items() if field}
    x = jobs.Buffer(x_shape, ir.DataType.FLOAT, jobs.LINEAR, "x")
    y = dataclasses.replace(x, shape=(*x_shape[:2], *np.floor_divide(x_shape[2:], 2)), dtype=dtype)
    return jobs.job("WindowPool", fields, [[x, y]], jobs.RUNTIME)
