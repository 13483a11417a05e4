"""The linear layer. It decodes weights by rules of its own, so that it can disagree with the product."""

import torch
from torch import Tensor

from ..base import encoding
from ..base.encoding import FP4_STORAGE, FP8
from ..base.environment import environment
from ..base.formats import FEW_TOKENS, Quantising
from ..base.integers import ceil_div
from ..weights.weight import Weight
from .operands import dequantise


def tensors_of(weight: Weight | Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The values, and then any scales and global scale."""
    parts = (weight.values, weight.scales, weight.global_scale) if isinstance(weight, Weight) else weight
    return (parts,) if isinstance(parts, Tensor) else tuple(part for part in parts if part is not None)


def _covered(size: int, count: int, sides: tuple[int, ...], device: torch.device) -> Tensor:
    """For each of `size` positions, which of `count` scales covers it."""
    side = next((side for side in (*sides, max(1, size)) if ceil_div(size, side) == count), None)
    if side is None:
        raise ValueError(f"{count} scales do not fit {size} values")
    return torch.arange(size, device=device) // side


def dequantise_weight(
    values: Weight | Tensor, scales: Tensor | None = None, global_scale: Tensor | None = None
) -> Tensor:
    """The real values, in float64, of one matrix as `linear` takes it."""
    if isinstance(values, Weight):
        return dequantise_weight(*tensors_of(values))
    real = encoding.decode_values(values.view(encoding.FP4) if values.dtype in FP4_STORAGE else values)
    if scales is None or not real.numel():
        return real
    (n, k), table = real.shape, scales.reshape(-1, 1) if scales.dim() < 2 else scales
    rows = _covered(n, len(table), (1, 128, 64, 32), real.device)
    if table.dtype == torch.int32:
        columns = torch.arange(k, device=real.device) // (128 if ceil_div(k, 512) == table.shape[1] else 32)
    else:
        columns = _covered(k, table.shape[1], (16,) if table.dtype == FP8 else (128, 32, 64), real.device)
    real *= encoding.decode_scales(table)[:, columns][rows]
    return real if global_scale is None else real.mul_(global_scale.reshape(-1, 1))


def quantises_at(rows: int, weight: tuple[Tensor, ...], quantize_input: Quantising) -> bool:
    """What `quantize_input` means for a call with so many rows."""
    if len(weight) == 1 or (quantize_input is None and weight[1].dtype == FP8):
        return False
    return quantize_input if isinstance(quantize_input, bool) else rows > FEW_TOKENS or environment().batch_invariant


def linear_input(x: Tensor, weight_scales: Tensor | None, quantize_input: bool) -> Tensor:
    """What a linear layer multiplies, as rows in float64: x, or x as FP8 or NVFP4 holds it."""
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    if not quantize_input or weight_scales is None or not rows.numel():
        return rows.double()
    if weight_scales.dtype == FP8:
        return dequantise(encoding.matrix_to_nvfp4(rows, by_row=True))
    values, scales = encoding.scale_down(rows, 1, 128, encoding.FP8_MAX, False, encoding.LAYER_FLOOR)
    return dequantise((values.to(FP8), scales), (1, 128))


def linear(
    x: Tensor,
    weight: Weight | Tensor,
    weight_scales: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    global_scale: Tensor | None = None,
    quantize_input: Quantising = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """x @ weight.T + bias."""
    parts = (*tensors_of(weight), *(each for each in (weight_scales, global_scale) if each is not None))
    out = x.new_empty((*x.shape[:-1], len(parts[0])), dtype=out_dtype) if out is None else out
    quantises = quantises_at(x.shape[:-1].numel(), parts, quantize_input)
    product = linear_input(x, parts[1] if quantises else None, quantises) @ dequantise_weight(*parts).T
    return out.copy_((product if bias is None else product + bias.to(out.dtype)).view(out.shape))
