"""Defines `torch.library` operators, and a faster way to call them when nothing is tracing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from convpack._torch.common import carries_tangents

_LIBRARY = torch.library.Library("convpack", "FRAGMENT")
Function = Callable[..., Any]


def _is_eager(x: torch.Tensor) -> bool:
    """Then the dispatcher would only take longer than the kernels do."""
    if torch.compiler.is_compiling() or type(x) is not torch.Tensor or x.is_meta:
        return False
    return not (torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())


def _define(schema: str, compute: Function, allocate: Function) -> Any:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))

    def without_tangents(*arguments: Any) -> Any:
        # The dispatcher would drop them, and so give a derivative of zero.
        if carries_tangents():
            raise NotImplementedError(
                f"convpack::{name} has no forward-mode derivative: use convpack.torch's modules"
            )
        return compute(*arguments)

    _LIBRARY.impl(name, without_tangents, "CompositeExplicitAutograd")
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
    torch.library.register_autograd(operator, differentiate, setup_context=save, lib=_LIBRARY)

    class Convpack(torch.autograd.Function):
        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> Any:
            return differentiate(ctx, *gradients)

        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            save(ctx, inputs, output := compute(*inputs))
            return output

    return lambda x, *rest: (Convpack.apply if _is_eager(x) else operator)(x, *rest)


def differentiable_gradients(
    standard: Function, inputs: Sequence[torch.Tensor], needed: Sequence[bool], dy: torch.Tensor
) -> list[torch.Tensor | None]:
    """For `create_graph=True`: those of the same computation in PyTorch's own operators."""
    # Each gets an alias, or an input that depends on another would count twice.
    aliases = [x.view_as(x) for x in inputs]
    wanted = [x for x, is_needed in zip(aliases, needed, strict=True) if is_needed]
    with torch.autocast(dy.device.type, enabled=False):
        gradients = iter(torch.autograd.grad(standard(*aliases), wanted, dy, create_graph=True))
    return [next(gradients) if is_needed else None for is_needed in needed]
