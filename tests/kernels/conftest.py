import pytest

from support.cases import ARITHMETIC, check


@pytest.fixture(params=ARITHMETIC)
def arithmetic(request):
    return request.param


@pytest.fixture
def check_kernel(monkeypatch, capfd):
    """Check cases on the GPU with one named kernel, and that it is the one which ran."""

    def run(name, cases, arithmetic, check=check):
        monkeypatch.setenv("CONVPACK_PREFER_KERNEL", name)
        monkeypatch.setenv("CONVPACK_LOG_KERNELS", "1")
        check(cases, "cuda", arithmetic)
        lines = [line for line in capfd.readouterr().err.splitlines() if "convpack: " in line]
        assert {line.split()[-1] for line in lines} == {name}

    return run
