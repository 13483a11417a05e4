"""linear: a layer for people who write their own model code, with its gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...base.encoding import require
from ...base.formats import Quantising
from ...weights.weight import Weight
from ..matmul.activation import rows_of_a_column
from ..matmul.norm import Norm
from . import launch, stages
from .gradient import input_gradient
from .layer import as_rows, checked_layer


def _forward(x: Tensor, parts: list[Any], options: tuple[str, Quantising], out: Tensor) -> Tensor:
    launch.linear("linear", [as_rows(x), *parts], [as_rows(out)], options)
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


def _refuse(kind: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise TypeError(f"linear: {name} is given, but must be None with {kind}.")


def linear(
    x: Tensor,
    weight: Weight | Tensor | Sequence[Weight | Tensor],
    weight_scales: Tensor | None = None,
    bias: Tensor | Sequence[Tensor | None] | None = None,
    *,
    global_scale: Tensor | None = None,
    quantize_input: Quantising | Sequence[Quantising] = None,
    out_dtype: torch.dtype | Sequence[torch.dtype | None] | None = None,
    out: Tensor | Sequence[Tensor | None] | None = None,
    norm: Norm | None = None,
    input_activation: str | None = None,
    activation: str | None = None,
    swiglu_limit: float | None = None,
) -> Any:
    """x @ weight.T + bias, for a weight as its checkpoint holds it. Up to 16 rows take one launch.

    Args:
        x: bfloat16 or float16 [..., K], with any strides.
        weight: A `Weight` of N x K values. Or its bare values, whose type and scales then tell the format. Or a list of
            up to four `Weight`s of any formats: `bias` and `out` are then lists too, and `quantize_input` and
            `out_dtype` may be. Or bfloat16 [H, N, K], with a matrix for each head of x [T, H, K].
        weight_scales, global_scale: The other tensors of bare values, as in `Weight`.
        bias: bfloat16, float16 or float32 [N]. It is rounded to the type of the result.
        quantize_input: Whether x is quantised: to FP8 for FP8 and MXFP4 weights, or to NVFP4 for NVFP4 weights, which
            costs much accuracy. "prefill" does so only where it is faster: beyond the card's crossing.
            None means "prefill" for FP8 and MXFP4 weights, and False for the others.
        out_dtype: bfloat16, float16 or float32. The default is the type of `out`, or else of x.
        out: Where to write the result.
        norm: A `Norm`, which x gets first.
        input_activation: One of `moe`'s activations, which x gets first. With a gate, x has 2 K columns.
        activation: The same, after the product. With a gate, the result has N / 2 columns.
        swiglu_limit: As in `moe`, for either of those.

    Returns:
        [..., N], or a list of such for a list of weights. For one matrix with no norm and no activation, it has a
        gradient for x, for bias and for a 16-bit weight.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape, alignment or device, or `out` overlaps an input.
    """
    require("linear", "x", x, (torch.bfloat16, torch.float16))
    limit = stages.checked_activations(norm, input_activation, activation, swiglu_limit)
    is_staged = not (norm is None and input_activation is None and activation is None)
    gates = rows_of_a_column(input_activation), rows_of_a_column(activation)
    if isinstance(weight, (list, tuple)):
        _refuse("a list of weights", weight_scales=weight_scales, global_scale=global_scale)
        layers = stages.listed_layers(x, weight, bias, quantize_input, out_dtype, out, *gates)
        return stages.staged(x, layers, norm, input_activation, activation, limit)
    if isinstance(values := weight.values if isinstance(weight, Weight) else weight, Tensor) and values.dim() == 3:
        unused = {"weight_scales": weight_scales, "global_scale": global_scale, "bias": bias, "norm": norm}
        _refuse("a batch of weights", **unused, input_activation=input_activation, activation=activation)
        return stages.batched(x, values, out_dtype, out)
    layer = checked_layer(x, weight, weight_scales, global_scale, bias, quantize_input, out_dtype, out, "", *gates)
    if is_staged:
        return stages.staged(x, [layer], norm, input_activation, activation, limit)[0]

    values, scales, global_scale, _, bias = layer.parts
    if (
        torch.is_grad_enabled()
        and (x.requires_grad or values.requires_grad or _needs_gradient(bias))
        # Quantised tensors have no gradient. If they ask for one, the plain call's backward pass says so.
        and not any(map(_needs_gradient, (scales, global_scale, None if scales is None else values)))
    ):
        result = _WithGradient.apply(x, *layer.parts, layer.format, layer.quantize_input, layer.dtype)
        return result if layer.out is None else layer.out.copy_(result)
    return _forward(x, layer.parts, (layer.format, layer.quantize_input), layer.result(x))
