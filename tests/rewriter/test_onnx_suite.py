"""ONNX's own node and model tests, from the installed package, through the rewriter.

By default only the operators that regions take. CONVPACK_TEST_ALL_ONNX=1 runs them all.
"""

import copy
import importlib
import os
import pkgutil
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx.backend.test.case.node as node_tests
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import DATA_DIR

import convpack
from support.graphs import default_session, random_feeds
from support.sessions import library_session, stock_session

RUNS_ALL = bool(os.environ.get("CONVPACK_TEST_ALL_ONNX"))

QUICK = ["averagepool", "batch_normalization", "conv", "convtranspose", "gemm", "pad", "resize"]
OPERATORS = [module.name for module in pkgutil.iter_modules(node_tests.__path__)]
# The "real" ones are left out, since they would be downloaded.
FOLDERS = sorted(
    path.parent for path in Path(DATA_DIR).glob("*/*/model.onnx") if "real" not in path.parts[-3]
)
NETWORKS = sorted(Path(DATA_DIR).glob("light/*.onnx"))


def cases_of(operator):
    """Importing a module computes its cases, and adds them to one list."""
    start = len(node_tests._NodeTestCases)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        module = importlib.import_module(f"{node_tests.__name__}.{operator}")
    return vars(module).setdefault("found_cases", node_tests._NodeTestCases[start:])


def with_constants(model, feeds, names):
    """The tests feed even weights and axes, and most such nodes are rightly left."""
    model = copy.deepcopy(model)
    names = [name for name in names if isinstance(feeds[name], np.ndarray)]
    model.graph.initializer.extend(numpy_helper.from_array(feeds[name], name) for name in names)
    inputs = [value for value in model.graph.input if value.name not in names]
    model.graph.ClearField("input")
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)
    return model, {name: array for name, array in feeds.items() if name not in names}


def differ(actual, expected, tolerance):
    if isinstance(expected, list):
        pairs = zip(actual, expected, strict=False)
        return len(actual) != len(expected) or any(differ(*pair, tolerance) for pair in pairs)
    if not isinstance(expected, np.ndarray):
        return actual != expected
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return True
    if expected.dtype.kind != "f":
        return not np.array_equal(actual, expected)
    tolerance = max(tolerance, 4 * float(np.finfo(expected.dtype).eps))
    largest = float(abs(expected[np.isfinite(expected)]).max(initial=0))
    return not np.allclose(actual, expected, 0, tolerance * largest, equal_nan=True)


def faults_of(model, feeds, device, **options):
    """Where ONNX Runtime gives one result for the original, the rewrite must give it too."""
    try:
        expected = stock_session(model).run(None, feeds)
        is_steady = not differ(default_session(model).run(None, feeds), expected, 1e-5)
    except Exception:  # The runtime lacks many of the newest operators and types.
        is_steady = False
    try:
        result, report = convpack.rewrite(model, rewrite_all=True, **options)
    except convpack.ConvpackError as error:
        return [f"refused: {error}"]
    if not is_steady or result == model:
        return []
    sessions = {"functions": default_session(result)}
    if report.regions:
        sessions["kernels"] = library_session(result, device, use_tf32=0)
    tolerance = 1e-2 if options else 1e-5
    return [
        f"another result on the {name}"
        for name, session in sessions.items()
        if differ(session.run(None, feeds), expected, tolerance)
    ]


def faults_in_each_form(name, model, inputs, device):
    stored = {tensor.name for tensor in model.graph.initializer}
    names = [value.name for value in model.graph.input if value.name not in stored]
    arrays = [
        numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto)
        else np.asarray(x) if isinstance(x, np.generic)
        else x
        for x in inputs
    ]  # fmt: skip
    feeds = dict(zip(names, arrays, strict=False))
    forms = {"with weights": (with_constants(model, feeds, list(feeds)[1:]), {})}
    if RUNS_ALL:
        forms["as it is"] = (model, feeds), {}
        forms["folded"] = with_constants(model, feeds, list(feeds)), {}
        forms["in fp16"] = forms["with weights"][0], {"precision": "fp16"}
    return [
        f"{name}, {form}: {fault}"
        for form, (arguments, options) in forms.items()
        for fault in faults_of(*arguments, device, **options)
    ]


@pytest.mark.parametrize("operator", OPERATORS if RUNS_ALL else QUICK)
def test_an_operators_node_tests(device, operator):
    cases = cases_of(operator)
    assert cases or operator not in QUICK
    faults = [
        fault
        for case in cases
        for fault in faults_in_each_form(case.name, case.model, case.data_sets[0][0], device)
    ]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("folder", FOLDERS[:: 1 if RUNS_ALL else 6], ids=lambda path: path.name)
def test_a_model_test(device, folder):
    files = sorted(folder.glob("test_data_set_0/input_*.pb"))
    model, inputs = onnx.load(folder / "model.onnx"), list(map(onnx.load_tensor, files))
    assert faults_in_each_form(folder.name, model, inputs, device) == []


@pytest.mark.skipif(not RUNS_ALL, reason="set CONVPACK_TEST_ALL_ONNX=1")
@pytest.mark.parametrize("path", NETWORKS, ids=lambda path: path.stem)
def test_a_whole_network(path):
    """On the functions alone: the plain CPU kernels would take minutes."""
    model = onnx.load(path)
    feeds = random_feeds(model)
    actual = default_session(convpack.rewrite(model)[0]).run(None, feeds)
    assert not differ(actual, stock_session(model).run(None, feeds), 1e-4)
