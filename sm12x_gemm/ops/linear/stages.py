"""The forms of `linear` that have no gradient: with stages, with a list of weights, and with a batch of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...base.encoding import require
from ..gemm.arguments import bf16_gemm
from ..gemm.axes import EXPRESSIONS
from ..gemm.variant import Variant
from ..matmul.activation import checked_limit, rows_of_a_column
from ..matmul.norm import norm_parts
from . import launch
from .joined import MAX_WEIGHTS
from .layer import Layer, as_rows, checked_layer, result_type

_BY_HEAD = Variant("batched", EXPRESSIONS["bhr,hdr->bhd"])


def _for_each(name: str, value: Any, count: int, is_shared: bool) -> Sequence[Any]:
    """An argument that goes with a list of weights. One that `is_shared` may also be given once for all."""
    is_list = isinstance(value, (list, tuple))
    if not is_list and (is_shared or value is None):
        return [value] * count
    if not is_list or len(value) != count:
        came = f"has {len(value)} entries" if is_list else f"is a {type(value).__name__}"
        raise ValueError(f"linear: {name} {came}, but must be a list with an entry for each of the {count} weights.")
    return value


def listed_layers(
    x: Tensor, weights: Sequence[Any], bias: Any, quantize_input: Any, out_dtype: Any, out: Any, *gates: int
) -> list[Layer]:
    if not 1 <= (count := len(weights)) <= MAX_WEIGHTS:
        raise ValueError(f"linear: weight is a list of {count}, but must have 1 to {MAX_WEIGHTS} weights.")
    biases, outs = _for_each("bias", bias, count, False), _for_each("out", out, count, False)
    wishes, types = (
        _for_each("quantize_input", quantize_input, count, True),
        _for_each("out_dtype", out_dtype, count, True),
    )
    return [
        checked_layer(x, weights[at], None, None, biases[at], wishes[at], types[at], outs[at], f"[{at}]", *gates)
        for at in range(count)
    ]


def checked_activations(norm: Any, input_activation: Any, activation: Any, swiglu_limit: Any) -> float | None:
    """Returns the limit that applies."""
    if input_activation is not None and (norm is not None or activation is not None):
        raise ValueError("linear: input_activation is given, but must be None where there is a norm or an activation.")
    if input_activation is None and activation is None:
        if swiglu_limit is not None:
            raise ValueError(f"linear: swiglu_limit is {swiglu_limit}, but must be None, as there is no activation.")
        return None
    return checked_limit("linear", input_activation if activation is None else activation, swiglu_limit)


def _rows_like(x: Tensor, name: str, given: Any) -> Any:
    """One of a norm's tensors that has the shape of x, as a view with two dimensions."""
    if not isinstance(given, Tensor) or x.dim() == 2:
        return given
    if given.shape != x.shape or not given.is_contiguous():
        raise ValueError(
            f"linear: norm.{name} has shape {tuple(given.shape)} and strides {given.stride()}, but must have the shape "
            f"of x, {tuple(x.shape)}, and be contiguous unless that has two dimensions."
        )
    return as_rows(given)


def staged(
    x: Tensor, layers: list[Layer], norm: Any, input_activation: Any, activation: Any, limit: float | None
) -> list[Tensor]:
    (norm_weight, residual), (residual_out, normed), numbers = norm_parts("linear", norm)
    for layer in layers:
        multiple = 8 * rows_of_a_column(activation) if activation else 1
        if layer.n % multiple or not (layer.n and x.shape[-1]):
            raise ValueError(
                f"linear: a weight holds {layer.n} x {layer.k} values, but with these stages it must not be empty, and "
                f"N must be a multiple of {multiple}."
            )
        if activation and layer.dtype == torch.float32:
            raise TypeError("linear: the result is to be torch.float32, but after an activation it must have 16 bits.")
    outs, absent = [layer.result(x) for layer in layers], MAX_WEIGHTS - len(layers)
    inputs = [as_rows(x), norm_weight, _rows_like(x, "residual", residual)]
    inputs += [part for layer in layers for part in layer.parts] + [None] * (absent * len(launch.NAMES))
    outputs = [_rows_like(x, "residual_out", residual_out), _rows_like(x, "out", normed)] + [None] * absent
    formats, wishes = tuple([each.format for each in layers]), tuple([each.quantize_input for each in layers])
    options = formats, wishes, numbers, input_activation, activation, limit
    launch.staged_linear("linear", inputs, outputs + [as_rows(each) for each in outs[::-1]], options)
    return outs


def batched(x: Tensor, weight: Tensor, out_dtype: Any, out: Any) -> Tensor:
    """Each head of x [T, H, K] meets its own matrix of the weight [H, N, K]."""
    require("linear", "weight", weight, (torch.bfloat16,))
    require("linear", "x", x, (torch.bfloat16,), (3,))
    if x.shape[1:] != weight.shape[::2]:
        raise ValueError(
            f"linear: x has shape {tuple(x.shape)}, but must end in {tuple(weight.shape[::2])} as weight has shape "
            f"{tuple(weight.shape)}."
        )
    shape, dtype = (len(x), *weight.shape[:2]), result_type(x, out_dtype, out)
    if out is None:
        out = x.new_empty(shape, dtype=dtype)
    elif out.shape != shape:
        raise ValueError(f"linear: out has shape {tuple(out.shape)}, but must have shape {shape}.")
    bf16_gemm("linear", _BY_HEAD, x, weight, None, out)
    return out
