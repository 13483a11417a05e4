"""The quantisers. These are float32 arithmetic, which the kernel matches bit for bit, and a graph can capture them."""

import torch
from torch import Tensor

from ..base import encoding
from ..base.encoding import FP8

Operand = tuple[Tensor, Tensor]


def check_cast(call: str, x: Tensor, use_ue8m0: bool, gran_k: int, use_packed_ue8m0: bool = False) -> None:
    encoding.require(call, "x", x, encoding.FLOATS, (2, 3))
    if gran_k not in (32, 128):
        raise ValueError(f"{call}: gran_k is {gran_k!r}, but must be 32 or 128.")
    if use_packed_ue8m0 and not use_ue8m0:
        raise ValueError(f"{call}: use_packed_ue8m0 needs use_ue8m0=True, as only powers of two can be packed.")


def _packed(scales: Tensor) -> Tensor:
    return encoding.mn_major(encoding.pack_bytes(encoding.ue8m0_bytes(scales)))


def per_token_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False) -> Operand:
    """FP8 values and a scale, max(amax, 1e-4) / 448, for each `gran_k` of a row. Packed scales are MN-major."""
    check_cast("per_token_cast_to_fp8", x, use_ue8m0, gran_k, use_packed_ue8m0)
    values, scales = encoding.scale_down(x, 1, gran_k, encoding.FP8_MAX, use_ue8m0)
    return values.to(FP8), _packed(scales) if use_packed_ue8m0 else scales


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> Operand:
    """Quantises a weight to FP8, with the scale max(amax, 1e-4) / 448 for each block of `gran_k` x `gran_k`.

    Args:
        x: bfloat16, float16 or float32 [N, K], or [G, N, K] for stacked weights, on any device.
        use_ue8m0: Rounds the scales up to powers of two.
        gran_k: 32 or 128.

    Returns:
        The values, float8_e4m3fn in the shape of x, and the scales, float32 with one for each block.

    Raises:
        TypeError, ValueError: x has the wrong type or shape, or gran_k another value.
    """
    check_cast("per_block_cast_to_fp8", x, use_ue8m0, gran_k)
    values, scales = encoding.scale_down(x, gran_k, gran_k, encoding.FP8_MAX, use_ue8m0)
    return values.to(FP8), scales


def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> Operand:
    """As per_token_cast_to_fp8, with a float32 scale for each `gran_k` elements of a column, on any device.

    For x [K, MN] the scales are [ceil(K / gran_k), MN], as the GEMMs with tn in their names take them.
    """
    check_cast("per_channel_cast_to_fp8", x, use_ue8m0, gran_k)
    values, scales = encoding.scale_down(x, gran_k, 1, encoding.FP8_MAX, use_ue8m0)
    return values.to(FP8), scales


def per_token_cast_to_fp4(x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False) -> Operand:
    """Quantises each row of x to FP4, with the scale max(amax, 1e-4) / 6 for each `gran_k` elements.

    The arguments, scales and errors are as in per_token_cast_to_fp8, and K must be even. The values are int8
    [..., K / 2], the even element in the low nibble. MXFP4 is `use_ue8m0=True, gran_k=32`.
    """
    check_cast("per_token_cast_to_fp4", x, use_ue8m0, gran_k, use_packed_ue8m0)
    if x.shape[-1] % 2:
        raise ValueError(f"per_token_cast_to_fp4: x has shape {tuple(x.shape)}, but its rows must be of even length.")
    values, scales = encoding.scale_down(x, 1, gran_k, encoding.FP4_MAX, use_ue8m0)
    return encoding.encode_fp4(values), _packed(scales) if use_packed_ue8m0 else scales


def cast_to_nvfp4(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """FP4 values, an FP8 scale for each 16 of a row, and a global scale, amax / (6 * 448), for each matrix."""
    encoding.require("cast_to_nvfp4", "x", x, encoding.FLOATS, (2, 3))
    *groups, n, k = x.shape
    if k % 16:
        raise ValueError(
            f"cast_to_nvfp4: x has shape {tuple(x.shape)}, but its last dimension must be a multiple of 16."
        )
    values, scales = x.new_empty((*groups, n, k // 2), dtype=torch.uint8), x.new_empty((*groups, n, k // 16), dtype=FP8)
    global_scales = x.new_ones(groups, dtype=torch.float32)
    if x.numel():
        # One matrix at a time, as a layer's experts in float32 may not fit in memory.
        for at in range(len(x)) if groups else (...,):
            values[at], scales[at], global_scales[at] = encoding.matrix_to_nvfp4(x[at])
    return values, scales, global_scales
