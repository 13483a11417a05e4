"""The backward pass of `linear`, in plain PyTorch."""

import torch
from torch import Tensor

from ...weights.conversion import float_slices
from ...weights.formats import FORMATS
from ...weights.weight import Weight


# An operator hides this from Inductor, whose Triton code cannot turn FP8 into float64.
@torch.library.custom_op("sm12x_gemm::linear_input_gradient", mutates_args=())
def input_gradient(
    rows: Tensor,
    format: str,
    values: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    zeros: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """`rows` [M, N] times a quantised weight, which is dequantised a slice at a time."""
    # Small weights and gradients would vanish in float16.
    wide = dtype if dtype == torch.bfloat16 else torch.float32
    total = rows.new_zeros((len(rows), FORMATS[format].size(values)[1]), dtype=torch.float32)
    for run, real in float_slices(Weight(format, values, scales, zeros=zeros, global_scale=global_scale)):
        total += rows[:, run].to(wide) @ real.to(wide)
    return total.to(dtype)


@input_gradient.register_fake
def _input_gradient_shape(
    rows: Tensor,
    format: str,
    values: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    zeros: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    return rows.new_empty((len(rows), FORMATS[format].size(values)[1]), dtype=dtype)
