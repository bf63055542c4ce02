"""convpack.torch: training, autocast, compilation and export."""

import copy
import io

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

import convpack
from convpack._arrays import repeats
from convpack.torch import ConvNormAct2d, ShiftConv2d, TemporalShiftConv2d
from support.direct import reference_shift
from support.graphs import op_counts

BORDERS = ["zero", "keep", "wrap", "ring"]


@pytest.fixture(autouse=True)
def seeded_and_strict(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def network(border="zero"):
    return nn.Sequential(
        ConvNormAct2d(3, 16, 3, padding=1, activation="hard_swish"),
        TemporalShiftConv2d(16, 24, frames=2, border=border),
        nn.ReLU(),
        ShiftConv2d(24, 8, stride=2, border=border),
    )


def step(model, x):
    """The result, and every gradient."""
    x = x.clone().requires_grad_()
    y = model(x)
    weights = torch.linspace(-1, 1, y.numel(), device=x.device).view(y.shape)
    return y.detach(), *torch.autograd.grad((y * weights).sum(), (x, *model.parameters()))


def gradcheck(module, x):
    names, parameters = zip(*module.named_parameters(), strict=True)

    def call(x, *values):
        return torch.func.functional_call(module, dict(zip(names, values, strict=True)), x)

    return torch.autograd.gradcheck(call, (x.requires_grad_(), *parameters))


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("border", BORDERS)
def test_shift_conv_passes_gradcheck(device, border, stride):
    factory = {"device": device, "dtype": torch.float64}
    assert gradcheck(
        ShiftConv2d(9, 2, stride=stride, border=border, **factory),
        torch.randn(1, 9, 4, 5, **factory),
    )
    assert gradcheck(
        TemporalShiftConv2d(4, 2, 3, stride, fold_div=4, border=border, **factory),
        torch.randn(3, 4, 2, 3, **factory),
    )


def test_which_channel_moves_where(device):
    x = torch.randn(4, 80, 5, 6)
    grid = [(8 + 8 * (i == 0), 0, i // 3 - 1, i % 3 - 1) for i in range(9)]
    for module, runs in [
        (ShiftConv2d(80, 3), grid),
        (ShiftConv2d(80, 3, offsets=[(2, 0), (0, -1)] * 40), [(1, 0, 2, 0), (1, 0, 0, -1)] * 40),
        (TemporalShiftConv2d(80, 3, 2, bias=False), [(10, 1, 0, 0), (10, -1, 0, 0), (60, 0, 0, 0)]),
    ]:
        want = functional.conv2d(reference_shift(x, runs, frames=2), module.weight, module.bias)
        torch.testing.assert_close(module.to(device)(x.to(device)).cpu(), want)


@pytest.mark.parametrize(
    ("activation", "momentum", "groups"),
    [("relu", 0.1, 1), ("hard_swish", None, 8), ("identity", 0.5, 2)],
)
def test_the_fused_layer_trains_as_its_parts_do(device, activation, momentum, groups):
    fused = ConvNormAct2d(
        8,
        8,
        3,
        2,
        1,
        groups=groups,
        activation=activation,
        momentum=momentum,
        device=device,
        dtype=torch.float64,
    )
    nn.init.normal_(fused.norm.weight, std=2)
    parts = copy.deepcopy(parts_of(fused))
    for training in (True, True, False):
        x = torch.randn(3, 8, 7, 6, device=device, dtype=torch.float64)
        torch.testing.assert_close(step(fused.train(training), x), step(parts.train(training), x))
    torch.testing.assert_close(fused.norm.state_dict(), parts[1].state_dict())


def parts_of(fused):
    return nn.Sequential(fused.conv, fused.norm, fused.activation)


CHANGES = {
    "spectral norm": lambda m: nn.utils.spectral_norm(m.conv),
    "parametrization": lambda m: parametrizations.weight_norm(m.conv),
    "pruned weights": lambda m: prune.l1_unstructured(m.conv, "weight", 0.5),
    "pruned norm": lambda m: prune.l1_unstructured(m.norm, "weight", 0.5),
    "forward hook": lambda m: m.activation.register_forward_hook(lambda _, x, y: y * 2),
    "backward hook": lambda m: m.conv.register_full_backward_pre_hook(lambda _, dy: (dy[0] * 2,)),
    "activation": lambda m: setattr(m, "activation", nn.Tanh()),
    "padding": lambda m: setattr(m.conv, "padding_mode", "reflect"),
    "bias": lambda m: setattr(m, "conv", nn.Conv2d(4, 6, 3).double()),
    "no affine": lambda m: setattr(m, "norm", nn.BatchNorm2d(6, affine=False).double()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_or_hooked_part_does_its_own_work(change):
    def trained(wrap):
        torch.manual_seed(0)
        fused = ConvNormAct2d(4, 6, 3, padding=1, dtype=torch.float64)
        CHANGES[change](fused)
        model, optimizer = wrap(fused), torch.optim.SGD(fused.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            x = torch.randn(2, 4, 5, 5, dtype=torch.float64, requires_grad=True)
            model(x).sin().sum().backward()
            optimizer.step()
        return fused.state_dict()

    torch.testing.assert_close(trained(lambda fused: fused), trained(parts_of))


def test_a_global_hook_sees_the_parts():
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(type(m))):
        ConvNormAct2d(4, 6, 1)(torch.randn(2, 4, 3, 3))
    assert seen == [nn.Conv2d, nn.BatchNorm2d, nn.ReLU, ConvNormAct2d]


def test_an_empty_batch(device):
    model = network().to(device)
    y, dx, *gradients = step(model, torch.zeros(0, 3, 6, 6, device=device))
    assert (y.shape, dx.shape) == ((0, 8, 3, 3), (0, 3, 6, 6))
    assert not any(gradient.any() for gradient in gradients)
    assert (model[0].norm.running_var == 1).all()


@pytest.mark.parametrize("make", [lambda: ShiftConv2d(9, 8), lambda: ConvNormAct2d(9, 8, 1)])
def test_a_gradient_of_lazy_zeros(device, make):
    module, x = make().to(device), torch.randn(2, 9, 4, 4, device=device, requires_grad=True)
    torch.autograd.grad(module(x), x, torch.ones(2, 8, 4, 4, device=device))
    torch.sgn(module(x)).sum().backward()
    assert not any(value.grad.any() for value in (x, *module.parameters()))


def smooth_network():
    model = nn.Sequential(ConvNormAct2d(2, 9, 1, activation="identity"), ShiftConv2d(9, 2))
    model[0].norm.track_running_stats = False
    model[0].norm.running_mean = model[0].norm.running_var = None
    return model.double(), torch.randn(2, 2, 3, 3, dtype=torch.float64)


def test_a_gradient_penalty_reaches_the_weights():
    model, x = smooth_network()
    names, parameters = zip(*model.named_parameters(), strict=True)

    def penalized(x, *values):
        y = torch.func.functional_call(model, dict(zip(names, values, strict=True)), x)
        (dx,) = torch.autograd.grad(y[0].sum(), x, create_graph=True)
        return y.square().sum() + dx.square().sum()

    assert torch.autograd.gradcheck(penalized, (x.requires_grad_(), *parameters))


@pytest.mark.parametrize("border", BORDERS)
def test_gradients_are_the_same_with_a_graph(device, border):
    model = network(border).to(device, torch.float64)
    x = torch.randn(2, 3, 7, 6, device=device, dtype=torch.float64, requires_grad=True)
    loss, inputs = model(x).square().sum(), (x, *model.parameters())
    with_graph = torch.autograd.grad(loss, inputs, create_graph=True)
    torch.testing.assert_close(with_graph, torch.autograd.grad(loss, inputs))


def test_tangents_and_transforms():
    model, x = smooth_network()
    tangent = torch.randn_like(x)
    want = (model(x + 1e-6 * tangent) - model(x - 1e-6 * tangent)) / 2e-6
    torch.testing.assert_close(torch.func.jvp(model, (x,), (tangent,))[1], want)
    with torch.autograd.forward_ad.dual_level():
        y = model(torch.autograd.forward_ad.make_dual(x, tangent))
        torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(y).tangent, want)
    torch.testing.assert_close(torch.vmap(model)(x[None])[0], model(x))
    dx = torch.func.grad(lambda x: model(x).square().sum())(x)
    torch.testing.assert_close(
        dx, torch.autograd.grad(model(x.requires_grad_()).square().sum(), x)[0]
    )


def test_a_bare_operator_refuses_a_tangent():
    def call(x):
        return torch.ops.convpack.shift_conv(
            x, torch.ones(2, 8), None, [8, 0, 1, 0], [1, 1], "zero", 1
        )

    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(call, (torch.ones(1, 8, 3, 3),), (torch.ones(1, 8, 3, 3),))


def test_a_repeated_step_equals_a_checked_one(device, monkeypatch):
    model = network().to(device)
    inputs = [torch.randn(2, 3, 6, 5, device=device) for _ in range(3)]
    inputs.append(inputs[0].contiguous(memory_format=torch.channels_last))
    repeated = [step(model, x) for x in inputs * 2]
    monkeypatch.setattr(repeats._Record, "repeat", lambda *_: None)
    torch.testing.assert_close(repeated, [step(model, x) for x in inputs * 2], rtol=0, atol=0)


def test_frozen_inputs_get_no_gradient(device):
    model = network().to(device)
    frozen = [model[0].conv.weight, model[1].weight, model[3].bias]
    x = torch.randn(2, 3, 6, 6, device=device)
    wanted = dict(zip(model.parameters(), step(model, x)[2:], strict=True))
    for parameter in frozen:
        parameter.requires_grad_(False)
    y = model(x)
    (y * torch.linspace(-1, 1, y.numel(), device=device).view(y.shape)).sum().backward()
    for parameter, gradient in wanted.items():
        torch.testing.assert_close(parameter.grad, gradient if parameter.requires_grad else None)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(device, dtype):
    model, x = network().to(device), torch.randn(4, 3, 9, 8, device=device)
    model[2] = nn.Identity()  # A rounding can close a ReLU, and so change a gradient by any amount.
    with torch.autocast(device, dtype):
        got = step(model, x)
    assert got[0].dtype == dtype and all(gradient.dtype == torch.float32 for gradient in got[1:])
    for low, exact in zip(got, step(model, x), strict=True):
        assert (low - exact).norm() < 8 * torch.finfo(dtype).eps * exact.norm()


def test_the_operators_are_registered_correctly(device):
    x, weight, bias = (
        torch.randn(shape, device=device, requires_grad=True)
        for shape in ((2, 8, 5, 5), (4, 8, 3, 3), (4,))
    )
    shift = (x, weight.detach()[:, :, 0, 0].requires_grad_(), bias, [8, 0, 1, 0], [2, 1], "ring", 1)
    assert set(torch.library.opcheck(torch.ops.convpack.shift_conv.default, shift).values()) == {
        "SUCCESS"
    }
    fused = (x, weight, bias, bias, [1, 2], [1, 1], [1, 1], 1, 1e-5, "relu")
    assert set(torch.library.opcheck(torch.ops.convpack.conv_norm_act.default, fused).values()) == {
        "SUCCESS"
    }


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compilation(device):
    model = network().to(device)
    twin = copy.deepcopy(model)
    compiled = torch.compile(
        twin, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for shape in [(4, 3, 9, 8), (2, 3, 12, 7)]:
        x = torch.randn(shape, device=device)
        torch.testing.assert_close(step(compiled, x), step(model, x))
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


def test_a_module_can_be_saved_whole():
    model, file, x = network().eval(), io.BytesIO(), torch.randn(2, 3, 5, 5)
    torch.save(model, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), model(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("border", BORDERS)
def test_an_export_becomes_convpack_operators(tmp_path, border, dynamo):
    model, x = network(border).eval(), torch.randn(4, 3, 9, 8)
    torch.onnx.export(
        model, (x,), tmp_path / "model.onnx", input_names=["x"], dynamo=dynamo, verbose=False
    )
    rewritten, report = convpack.rewrite(tmp_path / "model.onnx")
    assert op_counts(rewritten) == {"Region1_0": 1}
    assert [step.operator for step in report.fused] == ["ConvBiasAct", "ShiftConv", "ShiftConv"]
    onnx.save(rewritten, tmp_path / "rewritten.onnx")
    session = convpack.session(tmp_path / "rewritten.onnx", providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(session.run(None, {"x": x.numpy()})[0], model(x).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("kernel_size", lambda: ShiftConv2d(8, 8, 2)),
        ("offsets", lambda: ShiftConv2d(8, 8, offsets=[(0, 1)])),
        ("border", lambda: ShiftConv2d(8, 8, border="mirror")),
        ("frames", lambda: TemporalShiftConv2d(8, 8, 0)),
        ("activation", lambda: ConvNormAct2d(8, 8, 1, activation="gelu")),
        ("x", lambda: ShiftConv2d(8, 8)(torch.zeros(8, 4, 4))),
        ("x", lambda: ShiftConv2d(8, 8)(torch.zeros(1, 9, 4, 4))),
        ("x", lambda: ConvNormAct2d(8, 8, 1)(torch.zeros(1, 8, 1, 1))),
    ],
)
def test_a_wrong_argument_is_named(name, make):
    with pytest.raises(ValueError, match=f"argument '{name}'"):
        make()
