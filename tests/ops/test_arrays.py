"""Other libraries' arrays and streams, and arguments that are wrong."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional

from convpack import ConvpackError, ops

GENERATOR = np.random.default_rng(0)
X, W = (GENERATOR.standard_normal(shape, np.float32) for shape in ((2, 8, 9, 7), (16, 8, 3, 3)))
Y = functional.conv2d(torch.from_numpy(X), torch.from_numpy(W)).numpy()


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldDlpack(OnlyDlpack):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream: array.__dlpack__(stream=stream)


class CopyingDlpack(OnlyDlpack):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda **keywords: array.__dlpack__(**(keywords | {"copy": True}))


def assert_is_y(got):
    np.testing.assert_allclose(got, Y, atol=1e-4)


def read_only(array):
    return np.broadcast_to(array, array.shape)


def test_importing_convpack_does_not_import_torch():
    script = "import sys, convpack, convpack.ops; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_new_result_is_of_the_inputs_library_and_order():
    y = ops.conv(np.ascontiguousarray(X.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2), read_only(W))
    assert_is_y(y)
    assert y.transpose(0, 2, 3, 1).flags.c_contiguous and ops.conv(X, W).flags.c_contiguous


@pytest.mark.parametrize("wrap", [OnlyDlpack, OldDlpack])
def test_dlpack(device, wrap):
    x, weights = (torch.from_numpy(array).to(device) for array in (X, W))
    wider = torch.zeros((2, 20, 7, 5), device=device)
    ops.conv(wrap(x), wrap(weights), out=wrap(wider[:, 3:19]))
    assert_is_y(wider[:, 3:19].cpu())
    assert not wider[:, :3].any() and not wider[:, 19:].any()


def test_an_input_may_be_a_copy():
    assert_is_y(ops.conv(X, CopyingDlpack(W)))


def test_a_repeated_call_takes_its_own_arrays_and_is_still_checked(device):
    """The same tensor in two places, and then others of its shape."""
    tensors = [torch.randn(8, 8, device=device) for _ in range(4)]
    for a, b in [tensors[:1] * 2, tensors[:2], tensors[2:], tensors[1:2] * 2]:
        torch.testing.assert_close(ops.matmul(a, b), a @ b)
        torch.testing.assert_close(ops.matmul(a, b, alpha=2, out=torch.empty_like(a)), 2 * a @ b)
        torch.testing.assert_close(ops.matmul(a.T, b), a.T @ b)
    with pytest.raises(ConvpackError, match="'out' overlaps 'b'"):
        ops.matmul(tensors[0], tensors[1], alpha=2, out=tensors[1].detach())


def test_out_raises_the_version_at_each_call():
    x, out = torch.ones(4, 4), torch.zeros(4, 4)
    for _ in range(3):
        loss = (torch.ones(4, 4, requires_grad=True) * out).sum()
        ops.matmul(x, x.T, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert x._version == 0
    with torch.inference_mode():
        assert (ops.matmul(x, x.T, out=torch.zeros(4, 4)) == 4).all()


def test_lazy_tensors_are_read_as_their_values(device):
    a, b = torch.ones(4, 4, device=device), torch.ones(4, 4, device=device)
    zeros = torch._efficientzerotensor((4, 4), device=device)
    for x, want in [(a, 4), (zeros, 0), (torch._neg_view(a), -4)]:
        assert (ops.matmul(x, b) == want).all()


def test_a_tensor_without_memory_is_refused():
    a, b, freed = (torch.ones(4, 4) for _ in range(3))
    ops.matmul(a, b)
    freed.untyped_storage().resize_(0)
    for call in (
        lambda: ops.matmul(freed, b),
        lambda: ops.matmul(torch._subclasses.FakeTensorMode().from_tensor(a), b),
        lambda: ops.matmul(a, b, out=torch._efficientzerotensor((4, 4))),
        lambda: torch.vmap(lambda x: ops.matmul(x, b))(a[None]),
    ):
        with pytest.raises(ConvpackError, match="without memory"):
            call()


def test_an_input_may_broadcast():
    x = np.broadcast_to(X[:1, :, :1], X.shape)
    np.testing.assert_array_equal(ops.conv(x, W), ops.conv(x.copy(), W))


@pytest.mark.gpu
def test_cupy():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x, weights = cupy.asarray(X), cupy.asarray(W)
        y = ops.conv(x, weights)
        assert isinstance(y, cupy.ndarray)
        assert_is_y(y.get())
        assert_is_y(ops.conv(x, torch.from_numpy(W).cuda()).get())
        _, mean, _ = ops.batch_norm(y, cupy.ones(16), cupy.ones(16))
        np.testing.assert_allclose(mean.get(), Y.mean((0, 2, 3)), atol=1e-5)


PYCUDA_SCRIPT = """
import numpy as np, pycuda.{module}
from pycuda import driver, gpuarray
from convpack import ops

x, w = np.random.default_rng(0).integers(-3, 4, (2, 64, 64)).astype(np.float16)

def check():
    stream, a, b = driver.Stream(), gpuarray.to_gpu(x), gpuarray.to_gpu(w)
    y, out = ops.matmul(a, b, stream=stream), gpuarray.empty_like(a)
    ops.matmul(a, b, transpose_a=True, out=out)
    stream.synchronize()
    assert isinstance(y, gpuarray.GPUArray)
    assert (y.get() == x @ w).all() and (out.get() == x.T @ w).all()

check()
second = driver.Device(0).make_context()
check()
second.pop()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("module", ["autoinit", "autoprimaryctx"])
def test_pycuda(module):
    """In a process of its own, since it makes contexts."""
    pytest.importorskip("pycuda.driver")
    subprocess.run([sys.executable, "-c", PYCUDA_SCRIPT.format(module=module)], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("named", [False, True])
def test_work_follows_the_streams_of_its_arrays(named):
    source, weights = (torch.from_numpy(array).cuda() for array in (X, W))
    x, own, other = torch.zeros_like(source), torch.cuda.Stream(), torch.cuda.Stream()
    ops.conv(x, weights)
    torch.cuda.synchronize()
    with torch.cuda.stream(own):
        torch.cuda._sleep(10**8)
        x.copy_(source)
        y = ops.conv(x, weights, stream=other if named else None)
    with torch.cuda.stream(other if named else own):
        assert_is_y(y.cpu())


@pytest.mark.gpu
@pytest.mark.parametrize("as_handle", [False, True])
def test_a_temporary_outlives_work_on_another_stream(as_handle):
    x, weights, y = (torch.from_numpy(array).cuda() for array in (X, W, Y * 0))
    other = torch.cuda.Stream()
    ops.conv(x, weights, out=y, stream=other)
    torch.cuda.synchronize()
    y.zero_()
    with torch.cuda.stream(other):
        torch.cuda._sleep(10**8)
    ops.conv(x.clone(), weights, out=y, stream=other.cuda_stream if as_handle else other)
    reusers = [torch.zeros_like(x) for _ in range(4)]
    torch.cuda.synchronize()
    assert_is_y(y.cpu())
    assert not any(tensor.any() for tensor in reusers)


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [lambda tensor: tensor, OnlyDlpack], ids=["cache", "pool"])
def test_a_cuda_graph_captures_a_call_with_its_scratch(wrap):
    x, weights, y = (torch.from_numpy(array).cuda() for array in (X * 0, W, Y * 0))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=stream):
        ops.conv(wrap(x), weights, out=y, stream=stream)
    x.copy_(torch.from_numpy(X))
    graph.replay()
    assert_is_y(y.cpu())


@pytest.mark.gpu
def test_a_wrong_device_is_named():
    with pytest.raises(ConvpackError, match="'weights' is on the CPU, but 'x' is on GPU 0"):
        ops.conv(torch.from_numpy(X).cuda(), W)


SHIFT, ONES = ops.Shift([(8, 0, 1, 0)]), np.ones(8, np.float32)
SHORTS = ops.Fixed(X.astype(np.int16), 1.0), ops.Fixed(W.astype(np.int16), 1.0)
ODD = np.lib.stride_tricks.as_strided
WRONG = [
    ("'x' is a list", lambda: ops.conv([1.0], W)),
    ("'x' is on the device meta", lambda: ops.conv(torch.empty(X.shape, device="meta"), W)),
    ("'x' is not a plain", lambda: ops.conv(torch.from_numpy(X).to_sparse(), W)),
    ("'x' is int32", lambda: ops.conv(X.astype(np.int32), W)),
    ("'x' is >f4", lambda: ops.conv(X.astype(">f4"), W)),
    ("'weights' is float64, but must be float32", lambda: ops.conv(X, W.astype(float))),
    ("'x' has the shape", lambda: ops.conv(X[0, 0], W)),
    ("'x' has the shape .* only its batch", lambda: ops.conv(X[:, :, :0], W)),
    ("'weights' has the shape", lambda: ops.conv(X, W[:, :4])),
    ("'weights' has the shape", lambda: ops.conv(X, W[0])),
    ("'bias' has the shape", lambda: ops.conv(X, W, ONES)),
    ("'x' has the strides .* negative", lambda: ops.conv(X[..., ::-1], W)),
    ("'x' has strides .* not whole", lambda: ops.conv(ODD(X, strides=(6, 6, 6, 6)), W)),
    (
        "'x' is not aligned",
        lambda: ops.conv(np.zeros(X.nbytes + 1, np.uint8)[1:].view("f4").reshape(X.shape), W),
    ),
    ("'x' spans more", lambda: ops.conv(np.broadcast_to(X[:1], (2**23, 8, 9, 7)), W)),
    ("'x' has the size .* smaller than the window", lambda: ops.conv(X, W, dilation=9)),
    ("'stride' holds 0", lambda: ops.conv(X, W, stride=0)),
    ("'padding' has 3 values", lambda: ops.conv(X, W, padding=(1, 1, 1))),
    ("'dilation' holds 1.5", lambda: ops.conv(X, W, dilation=1.5)),
    ("'groups' is 3", lambda: ops.conv(X, W, groups=3)),
    ("'layout' is 'HWCN'", lambda: ops.conv(X, W, layout="HWCN")),
    ("'alpha' is nan", lambda: ops.conv(X, W, alpha=float("nan"))),
    ("'beta' needs an addend", lambda: ops.conv(X, W, beta=1)),
    ("'addend' would be ignored", lambda: ops.conv(X, W, addend=Y)),
    ("'stream' is neither", lambda: ops.conv(X, W, stream="main")),
    ("'out' has the shape", lambda: ops.conv(X, W, out=X.copy())),
    ("'out' is read-only", lambda: ops.conv(X, W, out=read_only(Y))),
    ("'out' is read-only", lambda: ops.conv(X, W, out=OnlyDlpack(read_only(Y)))),
    (
        "'out' has the strides .* overlap",
        lambda: ops.conv(X, W, out=ODD(Y.copy(), strides=(4, 4, 4, 4))),
    ),
    ("'out' cannot be shared .* copy", lambda: ops.conv(X, W, out=CopyingDlpack(Y))),
    ("'out' overlaps 'x'", lambda: ops.conv(X, W[:8], padding=1, out=X)),
    ("'out' is needed", lambda: ops.conv(OnlyDlpack(X), W)),
    ("'sums' has the strides", lambda: ops.conv(X, W, sums=np.zeros((16, 2)).T)),
    ("'dy' has the images", lambda: ops.conv_input_gradient(Y, W, (9, 9))),
    ("'dy' has the images", lambda: ops.conv_weight_gradient(X, Y, 2)),
    ("'x' must be a Fixed", lambda: ops.conv(SHORTS[0].values, SHORTS[1])),
    ("'out' must be a Fixed", lambda: ops.conv(*SHORTS)),
    ("'out' has the scale 0", lambda: ops.conv(*SHORTS, out=ops.Fixed(Y.astype(np.int16), 0))),
    (
        "'out.peak' is float64",
        lambda: ops.conv(*SHORTS, out=ops.Fixed(Y.astype(np.int16), 1, np.ones(1))),
    ),
    ("'runs' has more than", lambda: ops.Shift([(8, 0, 128, 0)])),
    ("'runs' must hold", lambda: ops.Shift([8, 0, 1, 0])),
    ("'x' has 16 channels", lambda: ops.shift_conv(Y, W[:, :, 0, 0], SHIFT)),
    (
        "'shift' has clips of 3",
        lambda: ops.shift_conv(X, W[:, :, 0, 0], ops.Shift([(8, 1, 0, 0)], frames=3)),
    ),
    ("'weights' has the shape", lambda: ops.shift_conv(X, W, SHIFT)),
    ("'size' is", lambda: ops.shift_conv_input_gradient(Y, W[:, :, 0, 0], SHIFT, 9)),
    ("'dy' has the images", lambda: ops.shift_conv_weight_gradient(X, Y, SHIFT)),
    ("'gamma' has the shape", lambda: ops.batch_norm(Y, ONES, ONES)),
    ("'x' is empty", lambda: ops.batch_norm(X[:0], ONES, ONES)),
    ("'activation' is 'gelu'", lambda: ops.batch_norm(X, ONES, ONES, activation="gelu")),
    ("'mean' is float64", lambda: ops.batch_norm_gradient(X, X, ONES, ONES, np.ones(8), ONES)),
    ("'padding' must be narrower", lambda: ops.pool(X, 2, padding=2)),
    ("'dy' has the shape", lambda: ops.pool_gradient(X, Y, 2)),
    ("'b' has a depth", lambda: ops.matmul(X[0, 0], X[0, 0])),
    ("'addend' has the shape", lambda: ops.add(X, Y)),
    ("'indices' is float32", lambda: ops.embedding(X[0, 0], ONES)),
    ("'indices' has the strides", lambda: ops.embedding(X[0, 0], np.arange(6)[::2])),
    ("'dy' has the strides", lambda: ops.embedding_gradient(X[:, :3, 0], np.zeros((2, 3), int), 4)),
]


@pytest.mark.parametrize(("message", "call"), WRONG, ids=[message for message, _ in WRONG])
def test_a_wrong_argument_is_named(message, call):
    with pytest.raises(ConvpackError, match=f"^argument {message}") as caught:
        call()
    assert isinstance(caught.value, ValueError)
