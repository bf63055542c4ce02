import pytest

from support.direct import LAYOUTS, TYPES, Bench


@pytest.fixture(params=TYPES)
def arithmetic(request):
    return request.param


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture
def bench(device, arithmetic, layout):
    return Bench(device, arithmetic, layout)
