from collections.abc import Sequence

import torch


def new_image(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Always channels-last, so that the layers after it need no copies."""
    return torch.empty(
        shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last
    )


def allows_tf32() -> bool:
    """As PyTorch's own convolutions do."""
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")


def autocast(x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if not torch.is_autocast_enabled(x.device.type) or x.dtype == torch.float64:
        return x, weight
    dtype = torch.get_autocast_dtype(x.device.type)
    return x.to(dtype), weight.to(dtype)


def carries_tangents() -> bool:
    """Whether forward-mode differentiation is under way, as in `torch.func.jvp`."""
    return bool(torch.autograd.forward_ad._current_level >= 0)


def needs_standard_operators() -> bool:
    """Every runtime has PyTorch's own operators, and every transform has rules for them."""
    if torch.jit.is_tracing() or torch.compiler.is_exporting() or carries_tangents():
        return True
    return bool(torch._C._are_functorch_transforms_active())
