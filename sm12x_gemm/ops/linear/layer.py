"""The arguments of `linear` that go with one weight, checked as far as that needs no GPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...base.encoding import FLOATS, require
from ...base.formats import Quantising
from ...base.scalars import at_most
from ...weights.formats import FORMATS, VALUE_DTYPES, format_of_tensors
from ...weights.weight import Weight
from ..gemm.checks import MAX_OUTPUTS
from ..gemm.problem import MAX_M, MAX_N


class Layer(NamedTuple):
    format: str
    parts: list[Any]  # the values, scales, global scale, zeros and bias
    n: int
    k: int
    quantize_input: Quantising
    shape: tuple[int, ...]  # of the result
    dtype: torch.dtype
    out: Tensor | None

    def result(self, x: Tensor) -> Tensor:
        return x.new_empty(self.shape, dtype=self.dtype) if self.out is None else self.out


def as_rows(tensor: Tensor) -> Tensor:
    """It has two dimensions, and is a view if the tensor is contiguous."""
    return tensor if tensor.dim() == 2 else tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def result_type(x: Tensor, out_dtype: Any, out: Any, place: str = "") -> torch.dtype:
    if out_dtype is not None and out_dtype not in FLOATS:
        raise TypeError(f"linear: out_dtype is {out_dtype!r}, but must be None or {' or '.join(map(str, FLOATS))}.")
    if out is not None:
        require("linear", f"out{place}", out, (out_dtype,) if out_dtype else FLOATS)
    return out.dtype if out is not None else out_dtype or x.dtype


def checked_layer(
    x: Tensor,
    weight: Any,
    scales: Any,
    global_scale: Any,
    bias: Any,
    quantize_input: Any,
    out_dtype: Any,
    out: Any,
    place: str = "",
    inputs_each: int = 1,
    rows_each: int = 1,
) -> Layer:
    """`place` is the weight's index in a list, for messages. With a gate before the product x has two columns for each
    of the weight's, `inputs_each`. With one after it the weight has two rows for each result, `rows_each`.
    """
    name, zeros = "weight" + place, None
    if isinstance(weight, Weight):
        for other, given in (("weight_scales", scales), ("global_scale", global_scale)):
            if given is not None:
                raise TypeError(
                    f"linear: {other} is given, but must be None as weight is a Weight. Pass a bias by name."
                )
        format, scales, global_scale, zeros = FORMATS[weight.format], weight.scales, weight.global_scale, weight.zeros
        require("linear", name, weight := weight.values, format.value_dtypes, (2,))
    else:
        require("linear", name, weight, VALUE_DTYPES, (2,))
        format = format_of_tensors(weight, scales)
    n, k = format.size(weight)
    if x.dim() == 0 or x.shape[-1] != k * inputs_each:
        raise ValueError(
            f"linear: x has shape {tuple(x.shape)}, but must end in {k * inputs_each} as {name} holds {n} x {k} values."
        )
    is_prefill = isinstance(quantize_input, str) and quantize_input == "prefill"
    if not (is_prefill or quantize_input is None or isinstance(quantize_input, bool)):
        raise TypeError(f"linear: quantize_input is {quantize_input!r}, but must be True, False, None or 'prefill'.")
    rows, shape = x.shape[:-1].numel(), (*x.shape[:-1], n // rows_each)
    at_most("linear", "the number of rows in x", rows, MAX_M)
    at_most("linear", "N (the rows of weight)", n, MAX_N)
    at_most("linear", "the number of elements in the result", rows * n, MAX_OUTPUTS)
    dtype = result_type(x, out_dtype, out, place)
    if out is not None and (out.shape != shape or not (out.dim() == 2 or out.is_contiguous())):
        raise ValueError(
            f"linear: out{place} has shape {tuple(out.shape)} and strides {out.stride()}, but must have shape {shape}, "
            "and be contiguous unless that has two dimensions."
        )
    if isinstance(bias, Tensor):
        bias = bias.contiguous()
    return Layer(format.name, [weight, scales, global_scale, zeros, bias], n, k, quantize_input, shape, dtype, out)
