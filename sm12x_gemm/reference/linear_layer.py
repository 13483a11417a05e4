"""The linear layer. It decodes weights by rules of its own, so that it can disagree with the product."""

from typing import Any

import torch
from torch import Tensor

from ..base import encoding
from ..base.encoding import FP4_STORAGE, FP8
from ..base.environment import environment
from ..base.formats import Quantising
from ..base.integers import ceil_div
from ..core import runtime
from ..weights.crossing import most_exact_rows, why_linear_cannot_quantise
from ..weights.formats import format_of_tensors
from ..weights.weight import Weight
from .operands import dequantise
from .stages import activated, normed

AnyWeight = Weight | Tensor | tuple[Tensor, ...]


def tensors_of(weight: AnyWeight) -> tuple[Tensor, ...]:
    """The values, and then any scales and global scale."""
    parts = (weight.values, weight.scales, weight.global_scale) if isinstance(weight, Weight) else weight
    return (parts,) if isinstance(parts, Tensor) else tuple(part for part in parts if part is not None)


def can_quantise(weight: AnyWeight) -> bool:
    """Whether the weight's format has quantised tokens to go with it."""
    parts = tensors_of(weight)
    is_plain = len(parts) > 1 and parts[1].dim() < parts[0].dim() + 3 and parts[0].shape[-1] % 16 == 0
    return is_plain and not is_integer(weight)


def is_integer(weight: AnyWeight) -> bool:
    return isinstance(weight, Weight) and weight.format in ("int4", "int8")


def integers_of(weight: Weight, *expert: int) -> Tensor:
    """The real values of an INT4 or INT8 matrix, or of one expert's."""
    assert weight.scales is not None
    values, scales = weight.values[expert], weight.scales[expert]
    codes = torch.stack((values % 16, values // 16), 2).flatten(1) if weight.format == "int4" else values

    def for_each_value(table: Tensor) -> Tensor:
        table = table.reshape(-1, 1) if table.dim() < 2 else table
        return table.double().repeat_interleave(codes.shape[1] // max(1, table.shape[1]), 1)

    zeros = {"int4": 8, "int8": 128}[weight.format] if weight.zeros is None else for_each_value(weight.zeros[expert])
    return (codes.double() - zeros) * for_each_value(scales)


def _unswizzled(scales: Tensor, n: int, k: int) -> Tensor:
    rows, columns = torch.arange(n, device=scales.device)[:, None], torch.arange(k // 16, device=scales.device)
    return scales.view(torch.uint8)[rows // 128, columns // 4, rows % 32, rows // 32 % 4, columns % 4].view(FP8)


def _covered(size: int, count: int, sides: tuple[int, ...], device: torch.device) -> Tensor:
    """For each of `size` positions, which of `count` scales covers it."""
    side = next((side for side in (*sides, max(1, size)) if ceil_div(size, side) == count), None)
    if side is None:
        raise ValueError(f"{count} scales do not fit {size} values")
    return torch.arange(size, device=device) // side


def dequantise_weight(values: AnyWeight, scales: Tensor | None = None, global_scale: Tensor | None = None) -> Tensor:
    """The real values, in float64, of one matrix as `linear` takes it."""
    if isinstance(values, Weight) and is_integer(values):
        return integers_of(values)
    if not isinstance(values, Tensor):
        return dequantise_weight(*tensors_of(values))
    real = encoding.decode_values(values.view(encoding.FP4) if values.dtype in FP4_STORAGE else values)
    if scales is None or not real.numel():
        return real
    (n, k), table = real.shape, scales.reshape(-1, 1) if scales.dim() < 2 else scales
    table = _unswizzled(table, n, k) if table.dim() == 5 else table
    rows = _covered(n, len(table), (1, 128, 64, 32), real.device)
    if table.dtype == torch.int32:
        columns = torch.arange(k, device=real.device) // (128 if ceil_div(k, 512) == table.shape[1] else 32)
    else:
        columns = _covered(k, table.shape[1], (16,) if table.dtype == FP8 else (128, 32, 64), real.device)
    real *= encoding.decode_scales(table)[:, columns][rows]
    return real if global_scale is None else real.mul_(global_scale.reshape(-1, 1))


def scale_depth(weight: tuple[Tensor, ...]) -> int:
    """The elements along K that share a scale, or 128 if whole rows do."""
    (values, scales, *_), k = weight, format_of_tensors(*weight[:2]).size(weight[0])[1]
    columns = scales.shape[-1] if scales.dim() >= values.dim() and not is_by_row(weight) else ceil_div(k, 128)
    each = 4 if scales.dtype == torch.int32 else 1
    return next((depth for depth in (128, 32, 64, 16) if ceil_div(k, depth * each) == columns), 128)


def is_by_row(weight: tuple[Tensor, ...]) -> bool:
    """Whether a float32 scale covers each row of the weight, or more than that."""
    values, scales, *_ = weight
    shape, n = scales.shape[values.dim() - 2 :], values.shape[-2]
    return scales.dtype == torch.float32 and (len(shape) < 2 or shape in ((1, 1), (n, 1)))


def most_exact_rows_on(device: torch.device, weight: AnyWeight) -> int | None:
    """The crossing of "prefill" on the card that holds the tensors. Any other device keeps tokens in 16 bits."""
    if not can_quantise(weight) or (device.type != "cuda" and device not in runtime.runtimes):
        return None
    parts = tensors_of(weight)
    most = most_exact_rows(format_of_tensors(*parts[:2]), scale_depth(parts), runtime.runtime_for(device).gpu)
    return 0 if most and environment().batch_invariant else most


def quantises_at(x: Tensor, weight: AnyWeight, quantize_input: Quantising) -> bool:
    """What `quantize_input` means for a call of `linear`."""
    parts = tensors_of(weight)
    if (
        not can_quantise(weight)
        or isinstance(quantize_input, bool)
        or (quantize_input is None and parts[1].dtype == FP8)
    ):
        return can_quantise(weight) and bool(quantize_input)
    if why_linear_cannot_quantise(format_of_tensors(*parts[:2]), scale_depth(parts), x.shape[-1]):
        return False
    most = most_exact_rows_on(x.device, weight)
    return most is not None and x.shape[:-1].numel() > most


def as_quantised(rows: Tensor, to_nvfp4: bool, by_row: bool) -> Tensor:
    """The float64 values that rows keep in FP8 or NVFP4, with a float32 scale for each row or each 128 elements."""
    k = rows.shape[1]
    blocks = rows if by_row else torch.nn.functional.pad(rows, (0, -k % 128)).view(-1, 128)
    if to_nvfp4:
        kept = dequantise(encoding.matrix_to_nvfp4(blocks, by_row=True))
    else:
        values, scales = encoding.scale_down(blocks, 1, blocks.shape[1], encoding.FP8_MAX, False, encoding.LAYER_FLOOR)
        kept = values.to(FP8).double() * scales
    return kept.reshape(len(rows), -1)[:, :k]


def linear_input(x: Tensor, weight_scales: Tensor | None, quantize_input: bool, by_row: bool = False) -> Tensor:
    """What a linear layer multiplies, as rows in float64: x, or x as FP8 or NVFP4 holds it.

    `by_row` says that the weight has a scale for each row, or one in all. FP8 tokens then have one for each row too.
    """
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    if not quantize_input or weight_scales is None or not rows.numel():
        return rows.double()
    to_nvfp4 = weight_scales.dtype == FP8
    return as_quantised(rows, to_nvfp4, to_nvfp4 or by_row)


def multiplied_tokens(x: Tensor, weight: AnyWeight, quantises: bool) -> Tensor:
    parts = tensors_of(weight)
    return linear_input(x, parts[1], True, is_by_row(parts)) if quantises else linear_input(x, None, False)


def staged_tokens(x: Tensor, norm: Any, input_activation: str | None, limit: float | None) -> Tensor:
    """What the stage before the product makes of x, in its type."""
    if norm is not None:
        return normed(x, norm)
    return activated(x.double(), input_activation, limit).to(x.dtype) if input_activation else x


def linear(
    x: Tensor,
    weight: Any,
    weight_scales: Tensor | None = None,
    bias: Any = None,
    *,
    global_scale: Tensor | None = None,
    quantize_input: Any = None,
    out_dtype: Any = None,
    out: Any = None,
    norm: Any = None,
    input_activation: str | None = None,
    activation: str | None = None,
    swiglu_limit: float | None = None,
) -> Any:
    """x @ weight.T + bias, with any stage before and after it."""
    x = staged_tokens(x, norm, input_activation, swiglu_limit)
    if isinstance(weight, (list, tuple)):
        options = {"bias": bias, "quantize_input": quantize_input, "out_dtype": out_dtype, "out": out}
        own = [
            {name: value[at] if isinstance(value, (list, tuple)) else value for name, value in options.items()}
            for at in range(len(weight))
        ]
        after: dict[str, Any] = {"activation": activation, "swiglu_limit": swiglu_limit}
        return [linear(x, each, **after, **more) for each, more in zip(weight, own, strict=True)]
    others = [each for each in (weight_scales, global_scale) if each is not None]
    whole: AnyWeight = weight if isinstance(weight, Weight) else (weight, *others)
    real, dtype = dequantise_weight(whole), out.dtype if out is not None else out_dtype or x.dtype
    if real.dim() == 3:
        result = torch.einsum("thk,hnk->thn", x.double(), real)
    else:
        result = multiplied_tokens(x, whole, quantises_at(x, whole, quantize_input)) @ real.T
        result = (result if bias is None else result + bias.to(dtype)).view(*x.shape[:-1], len(real))
    result = activated(result, activation, swiglu_limit) if activation else result
    return result.to(dtype) if out is None else out.copy_(result)
