"""The linear layer."""

import torch
from torch import Tensor

from ..base.blocks import EXPERT_BLOCKS, block_scales
from ..base.encoding import FP8
from ..base.environment import environment
from ..base.formats import FEW_TOKENS, Quantising
from .operands import dequantise
from .quantise import matrix_to_nvfp4, per_token_cast_to_fp8


def dequantise_weight(values: Tensor, scales: Tensor | None = None, global_scale: Tensor | None = None) -> Tensor:
    """The real values, in float64, of one matrix as `linear` takes it."""
    if scales is None:
        return values.double()
    if (found := block_scales(scales, values, EXPERT_BLOCKS)) is None:
        raise ValueError(f"scales of shape {tuple(scales.shape)} do not fit values of shape {tuple(values.shape)}")
    real = dequantise((values, found[0]), found[1])
    return real if global_scale is None else real.mul_(global_scale.reshape(-1, 1))


def quantises_at(rows: int, quantize_input: Quantising) -> bool | None:
    """What `quantize_input` means for a call with so many rows."""
    return rows > FEW_TOKENS or environment().batch_invariant if quantize_input == "prefill" else quantize_input


def linear_input(x: Tensor, weight_scales: Tensor | None, quantize_input: bool | None) -> Tensor:
    """What a linear layer multiplies, as rows in float64: x, or x as FP8 or NVFP4 holds it."""
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    if quantize_input and weight_scales is not None and weight_scales.dtype == FP8 and rows.numel():
        return dequantise(matrix_to_nvfp4(rows, by_row=True))
    if quantize_input is False or weight_scales is None or weight_scales.dtype == FP8:
        return rows.double()
    return dequantise(per_token_cast_to_fp8(rows, use_ue8m0=False), (1, 128))


def linear(
    x: Tensor,
    weight: Tensor,
    weight_scales: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    global_scale: Tensor | None = None,
    quantize_input: Quantising = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """x @ weight.T + bias."""
    out = x.new_empty((*x.shape[:-1], len(weight)), dtype=out_dtype) if out is None else out
    tokens = linear_input(x, weight_scales, quantises_at(x.shape[:-1].numel(), quantize_input))
    product = tokens @ dequantise_weight(weight, weight_scales, global_scale).T
    return out.copy_((product if bias is None else product + bias.to(out.dtype)).view(out.shape))
