"""From float weights to a scheme's tensors, and from a format's tensors to floats."""

from collections.abc import Iterator

from torch import Tensor

from ..base import encoding
from .formats import Format
from .schemes import Scheme

SLICE_VALUES = 1 << 21  # dequantised at a time, which takes about 50 MB


def quantised(scheme: Scheme, weight: Tensor) -> dict[str, Tensor]:
    """A checkpoint's tensors for a float weight [N, K]."""
    (n, k), weight, scales = weight.shape, weight.detach(), scheme.scales
    tensors: tuple[Tensor, ...] = (weight,)
    if scheme.format.has_global_scale:
        tensors = encoding.matrix_to_nvfp4(weight)
    elif scheme.format.scale_dtypes:
        rows, depth = (scales.rows, scales.depth) if scales else (n if scheme.by_tensor else 1, k)
        is_fp4, is_ue8m0 = scheme.type == "e2m1", bool(scales and scales.is_ue8m0)
        largest = encoding.FP4_MAX if is_fp4 else encoding.FP8_MAX
        values, found = encoding.scale_down(weight, rows, depth, largest, is_ue8m0, encoding.LAYER_FLOOR)
        tensors = encoding.encode_fp4(values) if is_fp4 else values.to(encoding.FP8), found
    return dict(zip(scheme.tensors(n, k), tensors, strict=True))


def float_slices(
    format: Format, values: Tensor, scales: Tensor, global_scale: Tensor | None
) -> Iterator[tuple[slice, Tensor]]:
    """Runs of a checked [N, K] weight's rows, and their real values in float64."""
    (n, k), found = format.size(values), format.block_scales(scales, values)
    assert found
    scales, (rows, depth) = found
    step = max(1, SLICE_VALUES // max(1, k) // rows) * rows
    for first in range(0, n, step):
        run = slice(first, first + step)
        real = encoding.decode_values(values[run].view(encoding.FP4) if format.bits == 4 else values[run])
        factors = encoding.decode_scales(scales[first // rows : (first + step) // rows])
        real *= factors.repeat_interleave(rows, 0)[: len(real)].repeat_interleave(depth, 1)[:, :k]
        yield run, real if global_scale is None else real.mul_(global_scale.reshape(-1, 1).expand(n, 1)[run])
