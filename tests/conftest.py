import pytest

from convpack import _runtime


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail, rather than skip, without a usable GPU"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (gap := _runtime.gpu_gap()):
        (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)(gap)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
