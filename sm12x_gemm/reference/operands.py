"""The real values that a quantised operand stands for, and the way of a product into d."""

import torch
from torch import Tensor

from ..base.encoding import FP4, FP4_STORAGE, decode_scales, decode_values
from ..base.integers import ceil_div

Operand = tuple[Tensor, ...]  # values and scales, and NVFP4's global scale
Block = tuple[int, int]  # the rows and the depth that one scale covers


def _decoded(values: Tensor) -> Tensor:
    if values.dtype not in FP4_STORAGE:
        return decode_values(values)
    # FP4 values share bytes along the dimension that is contiguous.
    is_mn_major = values.numel() > 0 and values.shape[-1] > 1 and values.stride(-1) != 1 and values.stride(-2) == 1
    return decode_values(values.mT.view(FP4)).mT if is_mn_major else decode_values(values.view(FP4))


def dequantise(operand: Operand | Tensor, block: Block = (128, 128)) -> Tensor:
    """An operand's real values in float64. Scales whose shape fits another block than `block` are taken as such."""
    if isinstance(operand, Tensor):
        return operand.double()
    if len(operand) == 3:
        real, global_scale = dequantise(operand[:2], (1, 16)), operand[2]
        is_by_row = global_scale.dim() == real.dim() - 1
        return real.mul_(global_scale[..., None] if is_by_row else global_scale[..., None, None])
    values, scales = _decoded(operand[0]), decode_scales(operand[1])
    mn, k = values.shape[-2:]
    rows = next((rows for rows in (block[0], 1, 128, 32, mn) if ceil_div(mn, rows) == scales.shape[-2]), None)
    each_word = 4 if operand[1].dtype == torch.int32 else 1
    fitting = (depth for depth in (block[1], 128, 32) if ceil_div(k, depth * each_word) == operand[1].shape[-1])
    depth = next(fitting, block[1])
    if rows is None or scales.shape[-1] < ceil_div(k, depth):
        raise ValueError(f"scales of shape {tuple(operand[1].shape)} do not fit {mn} x {k} values in blocks of {block}")
    scales = scales[..., torch.arange(k, device=values.device) // depth]
    return values.mul_(scales if rows == 1 else scales[..., torch.arange(mn, device=values.device) // rows, :])


def store(d: Tensor, product: Tensor, c: Tensor | None) -> None:
    d.copy_(product if c is None else product + c.double())
