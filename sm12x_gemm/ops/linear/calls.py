"""linear: a layer for people who write their own model code, with its gradient."""

from typing import Any

import torch
from torch import Tensor

from ...base.encoding import FLOATS, require
from ...base.formats import Quantising
from ...base.scalars import at_most
from ...weights.formats import FORMATS, VALUE_DTYPES, format_of_tensors
from ...weights.weight import Weight
from ..gemm.checks import MAX_OUTPUTS
from ..gemm.problem import MAX_M, MAX_N
from . import launch
from .gradient import input_gradient


def _forward(x: Tensor, parts: list[Any], options: tuple[str, Quantising], out: Tensor) -> Tensor:
    if x.dim() == 2:
        launch.linear("linear", [x, *parts], [out], options)
    else:
        rows = x.shape[:-1].numel()
        launch.linear("linear", [x.reshape(rows, x.shape[-1]), *parts], [out.view(rows, out.shape[-1])], options)
    return out


class _WithGradient(torch.autograd.Function):
    """The quantising of x counts as the identity, as is usual when adapters are trained over a quantised model."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, values: Tensor, scales: Any, global_scale: Any, zeros: Any, bias: Any, *rest: Any
    ) -> Tensor:
        ctx.format, quantize_input, dtype = rest
        ctx.save_for_backward(x if values.requires_grad else None, values, scales, global_scale, zeros)
        ctx.x_dtype = x.dtype
        out = x.new_empty((*x.shape[:-1], len(values)), dtype=dtype)
        return _forward(x, [values, scales, global_scale, zeros, bias], (ctx.format, quantize_input), out)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, values, scales, global_scale, zeros = ctx.saved_tensors
        for_x, for_weight, _, _, _, for_bias = ctx.needs_input_grad[:6]
        rows, of_x = gradient.reshape(gradient.shape[:-1].numel(), len(values)), None
        if for_x and scales is None:
            of_x = gradient.to(ctx.x_dtype) @ values
        elif for_x:
            of_x = input_gradient(rows, ctx.format, values, scales, global_scale, zeros, ctx.x_dtype)
            of_x = of_x.view(*gradient.shape[:-1], of_x.shape[1])
        of_weight = rows.to(x.dtype).T @ x.reshape(len(rows), x.shape[-1]) if for_weight else None
        return (
            of_x,
            of_weight,
            None,
            None,
            None,
            rows.sum(0, dtype=torch.float32) if for_bias else None,
            None,
            None,
            None,
        )


def _needs_gradient(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.requires_grad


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
    """x @ weight.T + bias, for a weight as its checkpoint holds it. Up to 16 rows take one launch.

    Args:
        x: bfloat16 or float16 [..., K], with any strides.
        weight: A `Weight` of N x K values. Or its bare values, whose type and scales then tell the format.
        weight_scales, global_scale: The other tensors of bare values, as in `Weight`.
        bias: bfloat16, float16 or float32 [N]. It is rounded to the type of the result.
        quantize_input: Whether x is quantised: to FP8 for FP8 and MXFP4 weights, or to NVFP4 for NVFP4 weights, which
            costs much accuracy. "prefill" does so only where it is faster: beyond the card's crossing.
            None means "prefill" for FP8 and MXFP4 weights, and False for the others.
        out_dtype: bfloat16, float16 or float32. The default is the type of `out`, or else of x.
        out: Where to write the result.

    Returns:
        [..., N]. It has a gradient for x, for bias and for a 16-bit weight.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape, alignment or device, or `out` overlaps an input.
    """
    require("linear", "x", x, (torch.bfloat16, torch.float16))
    zeros = None
    if isinstance(weight, Weight):
        zeros = weight.zeros
        for name, given in (("weight_scales", weight_scales), ("global_scale", global_scale)):
            if given is not None:
                raise TypeError(
                    f"linear: {name} is given, but must be None as weight is a Weight. Pass a bias by name."
                )
        format, weight_scales, global_scale = FORMATS[weight.format], weight.scales, weight.global_scale
        require("linear", "weight", weight := weight.values, format.value_dtypes, (2,))
    else:
        require("linear", "weight", weight, VALUE_DTYPES, (2,))
        format = format_of_tensors(weight, weight_scales)
    n, k = format.size(weight)
    if x.dim() == 0 or x.shape[-1] != k:
        raise ValueError(f"linear: x has shape {tuple(x.shape)}, but must end in {k} as weight holds {n} x {k} values.")
    if out_dtype is not None and out_dtype not in FLOATS:
        raise TypeError(f"linear: out_dtype is {out_dtype!r}, but must be None or {' or '.join(map(str, FLOATS))}.")
    is_prefill = isinstance(quantize_input, str) and quantize_input == "prefill"
    if not (is_prefill or quantize_input is None or isinstance(quantize_input, bool)):
        raise TypeError(f"linear: quantize_input is {quantize_input!r}, but must be True, False, None or 'prefill'.")
    rows, shape = x.shape[:-1].numel(), (*x.shape[:-1], n)
    at_most("linear", "the number of rows in x", rows, MAX_M)
    at_most("linear", "N (the rows of weight)", n, MAX_N)
    at_most("linear", "the number of elements in the result", rows * n, MAX_OUTPUTS)
    if out is not None:
        require("linear", "out", out, (out_dtype,) if out_dtype else FLOATS)
        if out.shape != shape or not (out.dim() == 2 or out.is_contiguous()):
            raise ValueError(
                f"linear: out has shape {tuple(out.shape)} and strides {out.stride()}, but must have shape {shape}, "
                "and be contiguous unless that has two dimensions."
            )
    if isinstance(bias, Tensor):
        bias = bias.contiguous()

    parts, dtype = (
        [weight, weight_scales, global_scale, zeros, bias],
        out.dtype if out is not None else out_dtype or x.dtype,
    )
    if (
        torch.is_grad_enabled()
        and (x.requires_grad or weight.requires_grad or _needs_gradient(bias))
        # Quantised tensors have no gradient. If they ask for one, the plain call's backward pass says so.
        and not any(map(_needs_gradient, (weight_scales, global_scale, None if weight_scales is None else weight)))
    ):
        result: Tensor = _WithGradient.apply(x, *parts, format.name, quantize_input, dtype)
        return result if out is None else out.copy_(result)
    return _forward(x, parts, (format.name, quantize_input), x.new_empty(shape, dtype=dtype) if out is None else out)
