"""linear: a layer for people who write their own model code, with its gradient."""

from typing import Any

import torch
from torch import Tensor

from ... import reference
from ...base.blocks import FP4_STORAGE, weight_size
from ...base.encoding import FLOATS, FP8, require
from ...base.formats import Quantising
from . import launch


def with_aligned_rows(x: Tensor) -> Tensor:
    """16-bit [rows, K] as the kernels read it: x itself, or else a copy. A traced graph does not know its offsets."""
    has_good_strides = x.is_contiguous() or (x.stride(1) == 1 and x.stride(0) > 0 and x.stride(0) % 8 == 0)
    if has_good_strides and (torch.compiler.is_compiling() or x.storage_offset() % 8 == 0):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _forward(x: Tensor, parts: list[Any], quantize_input: Quantising, out: Tensor) -> Tensor:
    rows, n = x.shape[:-1].numel(), out.shape[-1]
    tokens = with_aligned_rows(x if x.dim() == 2 else x.reshape(rows, x.shape[-1]))
    launch.linear("linear", [tokens, *parts], [out if out.dim() == 2 else out.view(rows, n)], (quantize_input,))
    return out


# An operator hides this from Inductor, whose Triton code cannot turn FP8 into float64.
@torch.library.custom_op("sm12x_gemm::dequantise_weight", mutates_args=())
def _dequantise(weight: Tensor, scales: Tensor, global_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    return reference.dequantise_weight(weight, scales, global_scale).to(dtype).contiguous()


@_dequantise.register_fake
def _dequantised_shape(weight: Tensor, scales: Tensor, global_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    return weight.new_empty(weight_size(weight), dtype=dtype)


class _WithGradient(torch.autograd.Function):
    """The quantising of x counts as the identity, as is usual when adapters are trained over a quantised model."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, scales: Any, global_scale: Any, bias: Any, *options: Any
    ) -> Tensor:
        quantize_input, dtype = options
        ctx.save_for_backward(x if weight.requires_grad else None, weight, scales, global_scale)
        ctx.x_dtype = x.dtype
        out = x.new_empty((*x.shape[:-1], len(weight)), dtype=dtype)
        return _forward(x, [weight, scales, global_scale, bias], quantize_input, out)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scales, global_scale = ctx.saved_tensors
        for_x, for_weight, _, _, for_bias = ctx.needs_input_grad[:5]
        rows, narrow = gradient.reshape(gradient.shape[:-1].numel(), len(weight)), gradient.to(ctx.x_dtype)
        if for_x and scales is not None:
            weight = _dequantise(weight, scales, global_scale, ctx.x_dtype)
        return (
            narrow @ weight if for_x else None,
            rows.to(x.dtype).T @ x.reshape(len(rows), x.shape[-1]) if for_weight else None,
            None,
            None,
            rows.sum(0, dtype=torch.float32) if for_bias else None,
            None,
            None,
        )


def _needs_gradient(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.requires_grad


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
    """x @ weight.T + bias, for a weight as its checkpoint holds it. Up to 16 rows take one launch.

    Args:
        x: bfloat16 or float16 [..., K], with any strides.
        weight: FP8 [N, K]; FP4 [N, K / 2] as uint8, int8 or float4_e2m1fn_x2; or bfloat16 [N, K].
        weight_scales: None for bfloat16. For NVFP4, float8_e4m3fn [N, K / 16]. Otherwise float32, bfloat16, UE8M0 as
            float8_e8m0fnu or uint8, or packed int32. The shape tells the block: 128 x 128, 1 x 128, 32 x 32, 1 x 32, a
            whole row or the whole weight.
        bias: bfloat16, float16 or float32 [N]. It is rounded to the type of the result.
        global_scale: For NVFP4, float32: one for the weight or one for each row. It multiplies the weight.
        quantize_input: Whether x is quantised. For FP8 and MXFP4 weights it is by default, to FP8 in blocks of 1 x 128.
            With those, "prefill" quantises only more than 16 rows, and fewer are then faster and more exact.
            For NVFP4 weights True quantises it to NVFP4, which costs much accuracy and is meant for long prefills.
        out_dtype: bfloat16, float16 or float32. The default is the type of `out`, or else of x.
        out: Where to write the result.

    Returns:
        [..., N]. It has a gradient for x, for bias and for a bfloat16 weight.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape, alignment or device, or `out` overlaps an input.
    """
    require("linear", "x", x, (torch.bfloat16, torch.float16))
    require("linear", "weight", weight, (FP8, *FP4_STORAGE, torch.bfloat16), (2,))
    n, k = weight_size(weight)
    if x.dim() == 0 or x.shape[-1] != k:
        raise ValueError(f"linear: x has shape {tuple(x.shape)}, but must end in {k} as weight holds {n} x {k} values.")
    if out_dtype is not None and out_dtype not in FLOATS:
        raise TypeError(f"linear: out_dtype is {out_dtype!r}, but must be None or {' or '.join(map(str, FLOATS))}.")
    is_prefill = isinstance(quantize_input, str) and quantize_input == "prefill"
    if not (is_prefill or quantize_input is None or isinstance(quantize_input, bool)):
        raise TypeError(f"linear: quantize_input is {quantize_input!r}, but must be True, False, None or 'prefill'.")
    shape = (*x.shape[:-1], n)
    if out is not None:
        require("linear", "out", out, (out_dtype,) if out_dtype else FLOATS)
        if out.shape != shape or not (out.dim() == 2 or out.is_contiguous()):
            raise ValueError(
                f"linear: out has shape {tuple(out.shape)} and strides {out.stride()}, but must have shape {shape}, "
                "and be contiguous unless that has two dimensions."
            )
    if isinstance(bias, Tensor):
        bias = bias.contiguous()

    parts, dtype = [weight, weight_scales, global_scale, bias], out.dtype if out is not None else out_dtype or x.dtype
    if (
        torch.is_grad_enabled()
        and (x.requires_grad or weight.requires_grad or _needs_gradient(bias))
        # Quantised tensors have no gradient. If they ask for one, the plain call's backward pass says so.
        and not any(map(_needs_gradient, (weight_scales, global_scale, None if weight_scales is None else weight)))
    ):
        result: Tensor = _WithGradient.apply(x, *parts, quantize_input, dtype)
        return result if out is None else out.copy_(result)
    return _forward(x, parts, quantize_input, x.new_empty(shape, dtype=dtype) if out is None else out)
