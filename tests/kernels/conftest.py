import pytest

from convpack import _library
from support.cases import ARITHMETIC, check
from support.instances import skip_without_tf32

H100_SHARED_BYTES = 227 * 1024


@pytest.fixture(params=ARITHMETIC)
def arithmetic(request):
    return request.param


@pytest.fixture
def check_kernel(monkeypatch, capfd):
    """Check cases on the GPU with one named kernel, and that it is the one which ran."""

    def run(name, cases, arithmetic, check=check):
        if arithmetic == "tf32":
            skip_without_tf32()
        monkeypatch.setenv("CONVPACK_PREFER_KERNEL", name)
        monkeypatch.setenv("CONVPACK_LOG_KERNELS", "1")
        check(cases, "cuda", arithmetic)
        lines = [line for line in capfd.readouterr().err.splitlines() if "convpack: " in line]
        ran = {line.split()[-1] for line in lines}
        if ran != {name} and _library.device()["shared_bytes"] < H100_SHARED_BYTES:
            pytest.skip("the results are right, but some cases need more shared memory for it")
        assert ran == {name}

    return run
