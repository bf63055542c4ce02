import pytest

from convpack import _runtime


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail, rather than skip, without a usable GPU"
    )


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
