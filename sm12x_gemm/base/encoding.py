"""How values and scales are stored, in torch operations that a CUDA graph can capture."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .integers import align, ceil_div

FP8 = torch.float8_e4m3fn
FP4 = torch.int8  # two E2M1 values in a byte, the first in the low nibble
FP4_STORAGE = (torch.uint8, FP4, torch.float4_e2m1fn_x2)
FP8_MAX, FP4_MAX = 448.0, 6.0
# A block's largest magnitude counts as at least this. DeepGEMM's casts have the first, under which small values vanish.
# The layers have the second, which only keeps a scale a normal number.
DEEP_GEMM_FLOOR, LAYER_FLOOR = 1e-4, FP8_MAX * 2.0**-126
UE8M0_NAN = 0xFF
_INFINITY_BITS = 0x7F800000  # in float32
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def require(call: str, name: str, x: object, dtypes: tuple[torch.dtype, ...], dims: tuple[int, ...] = ()) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{call}: {name} is a {type(x).__name__}, but must be a tensor.")
    if x.dtype not in dtypes:
        raise TypeError(f"{call}: {name} is {x.dtype}, but must be {' or '.join(map(str, dtypes))}.")
    if dims and x.dim() not in dims:
        raise ValueError(
            f"{call}: {name} has shape {tuple(x.shape)}, but must have {' or '.join(map(str, dims))} dimensions."
        )


def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """The next power of two at or above |x|, from 2^-126 to 2^127, in float32. Infinity and NaN stay."""
    require("ceil_to_ue8m0", "x", x, FLOATS)
    bits = x.float().abs().view(torch.int32)
    exponent = (bits >> 23) + ((bits & 0x7FFFFF) != 0)
    return torch.where(bits < _INFINITY_BITS, exponent.clamp(1, 254) << 23, bits).view(torch.float32)


def ue8m0_bytes(scales: Tensor) -> Tensor:
    """The byte of each float32 power of two, and NaN's for any other value. UE8M0 has no zero: that becomes 2^-127."""
    bits = scales.resolve_neg().view(torch.int32)
    exact = ((bits >= 0) & ((bits & 0x7FFFFF) == 0)) | (bits == 0x400000)  # 2^-127 is subnormal in float32
    return torch.where(exact, bits >> 23, UE8M0_NAN).to(torch.uint8)


def pack_bytes(exponents: Tensor, filler: int = 0) -> Tensor:
    """Four bytes along the last dimension in each int32."""
    *outer, count = exponents.shape
    words = torch.full((*outer, ceil_div(count, 4), 4), filler, dtype=torch.uint8, device=exponents.device)
    words.flatten(-2)[..., :count] = exponents
    return words.view(torch.int32).squeeze(-1)


def mn_major_strides(scales: Tensor) -> tuple[int, ...]:
    *groups, mn, columns = scales.shape
    column = align(mn, 16 // scales.element_size())
    return (columns * column, 1, column) if groups else (1, column)


def mn_major(scales: Tensor) -> Tensor:
    """A copy of [MN, S] or [G, MN, S] in which each column is contiguous and starts on a 16-byte boundary."""
    return scales.new_empty_strided(scales.shape, mn_major_strides(scales)).copy_(scales)


def decode_values(values: Tensor) -> Tensor:
    """FP8, FP4 or plain values in float64."""
    if values.dtype != FP4:
        return values.to(torch.float64, copy=True)
    codes = torch.stack((values & 15, (values >> 4) & 15), dim=-1).flatten(-2)
    index = codes & 7
    halves = torch.where(index < 2, index, (2 + (index & 1)) << ((index >> 1) - 1).clamp(min=0))
    return torch.where(codes < 8, halves, -halves).double().div_(2)


def decode_scales(scales: Tensor) -> Tensor:
    """Scales of any type in float64. A packed word gives four."""
    if scales.dtype == torch.int32:
        exponents = torch.stack([(scales >> shift) & 0xFF for shift in (0, 8, 16, 24)], dim=-1).flatten(-2)
    elif scales.dtype in (torch.float8_e8m0fnu, torch.uint8):
        exponents = scales.view(torch.uint8)
    else:
        return scales.double()
    powers = ((exponents.long() + (1023 - 127)) << 52).view(torch.float64)
    return powers.masked_fill(exponents == UE8M0_NAN, torch.nan)


def encode_fp4(x: Tensor) -> Tensor:
    """The nearest E2M1 values, ties to even, two in a byte. E2M1 has no NaN: that becomes 0, and the scale shows it."""
    size = x.abs().nan_to_num(0)
    # The codes step by 0.5 up to 2, by 1 up to 4 and then by 2: the lowest of those three lines.
    codes = (size * 2).round().minimum(size.round() + 2).minimum((size / 2).round() + 4).clamp(max=7)
    codes = (codes + 8 * (x < -0.25)).to(torch.uint8)
    return (codes[..., 0::2] | (codes[..., 1::2] << 4)).view(FP4)


def _divided(x: Tensor, divisor: float) -> Tensor:
    # On CUDA, torch would multiply by the reciprocal of a Python number, which rounds differently.
    return x / torch.full_like(x, divisor)


def scale_down(
    x: Tensor, rows: int, depth: int, largest: float, use_ue8m0: bool, floor: float = DEEP_GEMM_FLOOR
) -> tuple[Tensor, Tensor]:
    """x / scale and the scales, in float32, such that each `rows` x `depth` block lies within +-`largest`."""
    *groups, m, k = x.shape
    blocks = pad(x.float(), (0, -k % depth, 0, -m % rows)) if x.numel() else x.float()
    blocks = blocks.reshape(*groups, ceil_div(m, rows), rows, ceil_div(k, depth), depth)
    amax = blocks.abs().amax(dim=(-3, -1)).clamp(min=floor)
    scales = _divided(amax, largest)
    if use_ue8m0:
        scales = ceil_to_ue8m0(scales)
    values = (blocks / scales[..., None, :, None]).reshape(*groups, align(m, rows), align(k, depth))
    return values[..., :m, :k].contiguous(), scales.contiguous()


def matrix_to_nvfp4(x: Tensor, by_row: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """`by_row` gives each row a global scale of its own, as the layers do with tokens."""
    blocks = x.float().unflatten(1, (-1, 16))
    amax = blocks.abs().amax(2)
    largest = amax.nan_to_num(0, 0).amax((1,) if by_row else (0, 1), keepdim=True).clamp(min=2.0**-100)
    global_scale = _divided(largest, FP4_MAX * FP8_MAX)
    scales = (_divided(amax, FP4_MAX) / global_scale).clamp(2.0**-9, FP8_MAX)
    scales = torch.where(amax.isfinite(), scales, torch.nan).to(FP8)
    values = encode_fp4((blocks / (scales.float() * global_scale)[..., None]).flatten(1))
    return values.view(torch.uint8), scales, global_scale[:, 0] if by_row else global_scale[0, 0]
