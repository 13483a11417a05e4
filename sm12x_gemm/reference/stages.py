"""What may come before or after a product: a norm with its residual, and an activation."""

from typing import Any

import torch
from torch import Tensor


def normed(x: Tensor, norm: Any) -> Tensor:
    """x after a `Norm`, in its own type. The norm's outputs are written."""
    summed = x if norm.residual is None else (x.double() + norm.residual).to(x.dtype)
    shrink = (summed.double().square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    tokens = (summed * shrink * (norm.weight.double() + norm.offset)).to(x.dtype)
    for out, value in ((norm.residual_out, summed), (norm.out, tokens)):
        if out is not None:
            out.copy_(value)
    return tokens


def activated(both: Tensor, activation: str, limit: float | None) -> Tensor:
    if activation == "relu2":
        return both.relu().square()
    gate, up = (both[..., 0::2], both[..., 1::2]) if activation == "swigluoai" else both.chunk(2, dim=-1)
    if (limit := 7.0 if limit is None and activation.startswith("swigluoai") else limit) is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation in ("swigluoai", "swigluoai_uninterleave"):
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    if activation in ("gelu", "gelu_tanh"):
        return torch.nn.functional.gelu(gate, approximate="none" if activation == "gelu" else "tanh") * up
    if activation == "silu":
        return torch.nn.functional.silu(gate) * up
    raise ValueError(f"activation is {activation!r}, but must be one that sm12x_gemm.moe lists.")
