"""From float weights to a scheme's tensors, and from a format's tensors to floats."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..base import encoding
from .formats import FORMATS, is_swizzled
from .schemes import Scheme
from .weight import Weight

SLICE_VALUES = 1 << 21  # dequantised at a time, which takes about 50 MB


def _to_integers(scheme: Scheme, weight: Tensor) -> tuple[Tensor, ...]:
    """Rounds to the nearest step. With zero points the steps span a group's values, and otherwise its magnitudes."""
    (n, k), format = weight.shape, scheme.format
    dtype, top = scheme.tensors(n, k)["weight_scale"].dtype, (1 << format.bits) - 1
    groups = weight.float().reshape(n, -1, scheme.scales.depth if scheme.scales else k)
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    scales = ((high - low) / top if scheme.zeros else torch.maximum(high, -low) / (top // 2)).to(dtype)
    steps = torch.where(scales == 0, 1, scales.float())
    zeros = (-low / steps).round().clamp(0, top) if scheme.zeros else torch.full_like(low, top // 2 + 1)
    codes = ((groups / steps).round() + zeros).clamp(0, top).to(torch.uint8).view(n, k)
    values = codes[:, 0::2] | codes[:, 1::2] << 4 if format.bits == 4 else codes
    return values, scales[..., 0], *[zeros[..., 0].to(torch.uint8)] * scheme.zeros


def quantised(scheme: Scheme, weight: Tensor) -> dict[str, Tensor]:
    """A checkpoint's tensors for a float weight [N, K]."""
    (n, k), weight, scales = weight.shape, weight.detach(), scheme.scales
    tensors: tuple[Tensor, ...] = (weight,)
    if scheme.format.has_global_scale:
        tensors = encoding.matrix_to_nvfp4(weight)
    elif scheme.format.is_integer:
        tensors = _to_integers(scheme, weight)
    elif scheme.format.scale_dtypes:
        rows, depth = (scales.rows, scales.depth) if scales else (n if scheme.by_tensor else 1, k)
        is_fp4, is_ue8m0 = scheme.type == "e2m1", bool(scales and scales.is_ue8m0)
        largest = encoding.FP4_MAX if is_fp4 else encoding.FP8_MAX
        values, found = encoding.scale_down(weight, rows, depth, largest, is_ue8m0, encoding.LAYER_FLOOR)
        tensors = encoding.encode_fp4(values) if is_fp4 else values.to(encoding.FP8), found
    return dict(zip(scheme.tensors(n, k), tensors, strict=True))


def float_slices(weight: Weight) -> Iterator[tuple[slice, Tensor]]:
    """Runs of a checked and quantised [N, K] weight's rows, and their real values in float64."""
    format, values, scales = FORMATS[weight.format], weight.values, weight.scales
    assert scales is not None
    n, k = format.size(values)
    if is_swizzled(format, scales, values):
        scales = scales.permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)[:n, : k // 16]
    found = format.block_scales(scales, values)
    assert found
    scales, (rows, depth) = found
    step = max(1, SLICE_VALUES // max(1, k) // rows) * rows
    for first in range(0, n, step):
        run = slice(first, first + step)
        if format.zero is None:
            real = encoding.decode_values(values[run].view(encoding.FP4) if format.bits == 4 else values[run])
        else:
            codes = torch.stack((values[run] & 15, values[run] >> 4), 2).flatten(1) if format.bits == 4 else values[run]
            zeros = values.new_full((), format.zero) if weight.zeros is None else weight.zeros
            zeros = (zeros.reshape(-1, 1) if zeros.dim() < 2 else zeros).expand(scales.shape)[run]
            real = codes.double() - zeros.repeat_interleave(depth, 1)[:, :k]
        factors = encoding.decode_scales(scales[first // rows : (first + step) // rows])
        real *= factors.repeat_interleave(rows, 0)[: len(real)].repeat_interleave(depth, 1)[:, :k]
        whole = weight.global_scale
        yield run, real if whole is None else real.mul_(whole.reshape(-1, 1).expand(n, 1)[run])
