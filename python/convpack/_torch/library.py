"""Defines `torch.library` operators, and a faster way to call them when nothing is tracing."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("convpack", "FRAGMENT")
Function = Callable[..., Any]


def _is_eager(x: torch.Tensor) -> bool:
    """Then the dispatcher would only take longer than the kernels do."""
    if torch.compiler.is_compiling() or type(x) is not torch.Tensor or x.is_meta:
        return False
    return not (torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())


def _define(schema: str, compute: Function, allocate: Function) -> Any:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(f"convpack::{name}", allocate, lib=_LIBRARY)
    return getattr(torch.ops.convpack, name).default


def define(schema: str, compute: Function, allocate: Function) -> Function:
    """`allocate` gives the outputs without their values. The first argument is a tensor."""
    operator = _define(schema, compute, allocate)
    return lambda x, *rest: (compute if _is_eager(x) else operator)(x, *rest)


def define_with_gradient(
    schema: str, compute: Function, allocate: Function, save: Function, differentiate: Function
) -> Function:
    operator = _define(schema, compute, allocate)
    once = torch.autograd.function.once_differentiable(differentiate)
    torch.library.register_autograd(operator, once, setup_context=save, lib=_LIBRARY)

    class Convpack(torch.autograd.Function):
        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> Any:
            return (once if torch.is_grad_enabled() else differentiate)(ctx, *gradients)

        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            save(ctx, inputs, output := compute(*inputs))
            return output

    return lambda x, *rest: (Convpack.apply if _is_eager(x) else operator)(x, *rest)
