"""The plugins, driven through TensorRT's calls by a host of our own."""

import dataclasses
import itertools

import numpy as np
import onnx_ir as ir
import pytest

import convpack
from support import plugin_jobs as jobs
from support import quantized_cases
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
from support.opset1 import OPERATORS
from support.opset1.base import is_table
from support.quantized_cases import quantized_conv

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


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return jobs.build_host(tmp_path_factory.mktemp("host"))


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


BYTE_CASES = [
    quantized_conv((2, 32, 5, 7), 48, 3, **quantized_cases.EPILOGUE),
    quantized_conv((2, 3, 9, 12), 16, 3, x_zero_point=-7, **FIRST),
    quantized_conv((2, 24, 5, 7), 24, 3, group=24, x_zero_point=5),
    *quantized_cases.one_of_each((2, 32, 5, 7)),
]


def test_the_cases_cover_every_operator():
    assert {
        type(case.operator).__name__ for case in cases(2, 5, 7) + BYTE_CASES
    } == OPERATORS.keys()


def test_int8_matches_the_oracle_with_every_tactic(host, tmp_path, device):
    """Without a GPU, the host makes every call but `enqueue`."""
    texts, outputs = [], []
    for index, case in enumerate(BYTE_CASES):
        operands, y = quantized_cases.expectation(case, ir.DataType.INT8, np.random.default_rng(0))
        call = []
        for name, array in (operands | {"y": y}).items():
            call.append(
                jobs.Buffer(
                    array.shape,
                    ir.DataType.from_numpy(array.dtype),
                    jobs.LINEAR,
                    tmp_path / f"{index}{name}",
                )
            )
            call[-1].write(array)
        texts.append(jobs.job(type(case.operator).__name__, jobs.fields_of(case.operator), [call]))
        outputs.append((call[-1], y))
    run = jobs.run_host(host, convpack.library_path(), device, texts)
    assert (run.returncode, run.stderr) == (0, "")
    matches = [np.array_equal(result, y) for buffer, y in outputs for result in buffer.results()]
    assert all(matches) and (device == "cpu" or len(matches) > len(outputs))


@pytest.mark.gpu
@pytest.mark.parametrize("arithmetic", ["fp16", "bf16", "tf32"])
def test_every_tactic_and_format_matches_the_function(host, tmp_path, arithmetic):
    texts, outputs = all_jobs(tmp_path, arithmetic)
    run = jobs.run_host(host, convpack.library_path(), "cuda", texts)
    assert (run.returncode, run.stderr) == (0, "")
    tactics = sum(len(line.split()) - 1 for line in run.stdout.splitlines())
    errors = [
        expectation.mismatch(index, result)
        for buffer, expectation, index in outputs
        for result in buffer.results()
    ]
    assert len(errors) == len(outputs) + tactics
    assert not any(errors), set(errors)


@pytest.mark.gpu
def test_each_tactic_is_another_kernel(host, tmp_path, monkeypatch):
    monkeypatch.setenv("CONVPACK_LOG_KERNELS", "1")
    run = jobs.run_host(host, convpack.library_path(), "cuda", all_jobs(tmp_path, "fp16")[0][3:4])
    tactics = run.stdout.split()[1:]
    kernels = [line.split()[-1] for line in run.stderr.splitlines()][: len(tactics)]
    assert len(set(kernels)) == len(tactics) > 1


def test_tactics_and_cache_ids(host, tmp_path):
    run = jobs.run_host(host, convpack.library_path(), "cpu", all_jobs(tmp_path, "fp16")[0])
    assert (run.returncode, run.stderr) == (0, "")
    lines = [line.split() for line in run.stdout.splitlines()]
    assert all(len(set(line)) == len(line) and "0" not in line for line in lines)
    assert len(lines[0]) > 2
    assert len({line[0] for line in lines}) == len({case.operator for case in cases(2, 5, 7)})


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


@pytest.mark.parametrize(
    "changes", [{}, {"strides": (jobs.INT64, [2, 2]), "reduction": (jobs.CHAR, b"max")}]
)
def test_stored_fields_open(host, changes):
    run = jobs.run_host(host, convpack.library_path(), "cpu", [pool_job(changes)])
    assert (run.returncode, run.stderr) == (0, "") and "refused" not in run.stdout


@pytest.mark.parametrize(("changes", "message"), BAD_FIELDS)
def test_a_bad_field_is_named(host, changes, message):
    run = jobs.run_host(host, convpack.library_path(), "cpu", [pool_job(changes)])
    assert (run.returncode, run.stdout) == (0, "refused\n")
    assert "WindowPool layer 'layer': " in run.stderr and message in run.stderr


def test_a_bad_shape_is_a_status_and_no_exception(host):
    run = jobs.run_host(host, convpack.library_path(), "cpu", [pool_job({}, (1, 8, 4))])
    assert run.returncode == 1 and "has too few axes" in run.stderr and "failed: " in run.stderr


def test_clean_under_address_sanitizer(tmp_path):
    host, library = (
        jobs.build_host(tmp_path, *jobs.SANITIZERS),
        jobs.build_sanitized_library(tmp_path),
    )
    texts = all_jobs(tmp_path, "fp16")[0]
    run = jobs.run_host(host, library, "cpu", texts + [pool_job(bad) for bad, _ in BAD_FIELDS])
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("\n") == len(texts) + len(BAD_FIELDS)
    assert run.stdout.count("refused") == len(BAD_FIELDS)
