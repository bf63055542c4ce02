"""The plugins, driven through TensorRT's calls by a host of our own."""

import numpy as np
import onnx_ir as ir
import pytest

import convpack
from support import plugin_jobs as jobs
from support import quantized_cases
from support.opset1 import OPERATORS
from support.plugin_cases import BAD_FIELDS, FIRST, all_jobs, cases, pool_job, region_jobs
from support.quantized_cases import quantized_conv


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return jobs.build_host(tmp_path_factory.mktemp("host"))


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


def test_a_region_matches_its_function_in_every_format(host, tmp_path, device):
    texts, outputs = region_jobs(tmp_path)
    run = jobs.run_host(host, convpack.library_path(), device, texts)
    assert (run.returncode, run.stderr) == (0, "")
    tactics = [len(line.split()) - 1 for line in run.stdout.splitlines()]
    assert all(tactics[:4]) and tactics[4:] == [0] * 4, "only a lone layer has tactics"
    results = [(region, result) for buffer, region in outputs for result in buffer.results()]
    assert len(results) == (len(outputs) + sum(tactics) if device == "cuda" else 0)
    for region, result in results:
        region.assert_close([result.astype(np.float16)])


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
