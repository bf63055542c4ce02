import collections
import zlib

import pytest

from convpack import _runtime

# What a release promised, and what is quick, always runs whole.
NEVER_SAMPLED = (
    "tests/test_released_models.py",
    "tests/test_manual.py",
    "tests/test_old_runtimes.py",
    "tests/regions/test_plans.py",
    "tests/regions/test_released.py",
)


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail, rather than skip, without a usable GPU"
    )
    parser.addoption(
        "--sample", action="store_true", help="run a fixed quarter of each test's cases, or two"
    )


def pytest_collection_modifyitems(config, items):
    # The longest test starts first, so that it does not end alone.
    items.sort(key=lambda item: item.path.name != "test_sanitized.py")
    if not config.getoption("--sample"):
        return
    cases = collections.defaultdict(list)
    for item in items:
        if not item.nodeid.startswith(NEVER_SAMPLED):
            cases[item.path, item.originalname, bool(item.get_closest_marker("gpu"))].append(item)
    dropped = set()
    for group in cases.values():
        group.sort(key=lambda item: zlib.crc32(item.name.encode()))
        dropped.update(group[max(2, len(group) // 4) :])
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (gap := _runtime.gpu_gap()):
        (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)(gap)


@pytest.fixture(autouse=True)
def tuning_file(monkeypatch, tmp_path_factory):
    """No test reads or writes the user's own."""
    path = tmp_path_factory.getbasetemp() / "tuning" / "tuning.txt"
    monkeypatch.setenv("CONVPACK_TUNING", str(path))
    yield path
    path.unlink(missing_ok=True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
