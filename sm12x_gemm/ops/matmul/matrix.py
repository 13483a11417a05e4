"""A weight as problems and plans describe it."""

from dataclasses import dataclass
from functools import cache
from math import gcd
from typing import get_args

from ...base.formats import MXFP4_SCALES, FloatType, ScaleFormat, WeightType
from ...weights.formats import FORMATS, Format, format_of_types
from ..gemm.problem import MAX_K, MAX_N

WIDE_BYTES = 16  # the one size of cp.async that needs no room in L1
_BITS = {each.value_type: each.bits for each in FORMATS.values()}
# Estimates ask very often. The function itself has no cache, as torch.compile warns where it traces one.
_format_of_types = cache(format_of_types)


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight as its kernels see it, and the type of the tokens, to which they widen it."""

    n: int
    k: int
    type: WeightType
    scales: ScaleFormat | None  # None also for float32 scales of whole rows, which multiply the finished sums
    x_type: FloatType = "bf16"
    zeros: bool = False  # each scale of an integer format has a zero point
    swizzled: bool = False  # NVFP4's scales are in the order of CUTLASS's kernels
    dense_scales: bool = False  # a row has UE8M0 scales of its own, one byte after another

    @property
    def format(self) -> Format:
        return _format_of_types(self.type, self.scales)

    @property
    def bits(self) -> int:
        return _BITS[self.type]

    @property
    def row_bytes(self) -> int:
        return self.k * self.bits // 8

    @property
    def is_ragged(self) -> bool:
        """Whether its rows end halfway through 16 bytes, so that neither TMA nor the widest load can take them."""
        return self.row_bytes % 16 != 0

    @property
    def takes_quantised_tokens(self) -> bool:
        return bool(self.format.token_type) and not (self.is_ragged or self.swizzled)

    @property
    def unit_k(self) -> int:
        """The elements whose scales leave memory together: at least 32, if the rows have whole such units."""
        return 16 if self.is_ragged else max(32, self.scale_depth)

    @property
    def scale_depth(self) -> int:
        return self.scales.depth if self.scales else 128

    @property
    def block_scale_bytes(self) -> int:
        """The size of a row's scales for 128 elements."""
        return 128 // self.scales.depth * self.scales.bytes if self.scales else 0

    @property
    def scales_sums(self) -> bool:
        """Whether its scales multiply partial sums in float32, as their product with a value would need more bits.

        An integer times a scale of the tokens' type may be rounded once, as the checkpoint's own model has it.
        """
        if not self.scales or self.format.has_global_scale:
            return False
        if self.format.is_integer:
            return self.scales.type != self.x_type
        return not ((self.bits == 4 or self.dense_scales) and self.scales.is_ue8m0 and self.x_type == "bf16")

    @property
    def has_scale_bytes(self) -> bool:
        """Whether a row's scales are several bytes for 128 elements, with no gaps."""
        return self.dense_scales or (self.format.has_global_scale and not self.swizzled)

    @property
    def wide_scale_k(self) -> int:
        """The elements of a row whose scales fill the widest copy."""
        return WIDE_BYTES * 128 // self.block_scale_bytes

    @property
    def could_have_wide_scales(self) -> bool:
        """Whether a row's own scales would be whole wide copies, if they are contiguous."""
        has_own_scales = self.has_scale_bytes or (self.format.is_integer and bool(self.scales))
        return has_own_scales and self.k % self.wide_scale_k == 0

    @property
    def whole_zero_bytes(self) -> int:
        """The longest copy of which a row's zero points are a whole number. Beside wide scales it is a word or more."""
        return gcd(WIDE_BYTES, self.k // self.scale_depth)

    @property
    def could_have_whole_scales(self) -> bool:
        """Whether one aligned copy would get several of a row's scales, if they are contiguous."""
        fill_words = self.scale_depth < 128 and self.block_scale_bytes >= 4 and self.k % 128 == 0
        return fill_words or self.could_have_wide_scales

    def gains_by_strided_pairs(self, tiles: int, token_tiles: int) -> bool:
        """Whether widening in another order saves a warp more instructions than reordering its tokens takes."""
        if self.type == "int4":
            return token_tiles <= min(tiles, 2)
        return self.type == "e2m1" and self.x_type == "bf16" and token_tiles < 2 * tiles

    def scales_sums_with(self, strided: bool) -> bool:
        """Pairs are strided beside few tokens, whose sums take fewer instructions to scale than INT4's values do."""
        return self.scales_sums or (strided and self.type == "int4" and bool(self.scales) and self.scale_depth == 128)

    def __str__(self) -> str:
        return f"{self.n}x{self.k} {self.type}" + (f" {self.scales}" if self.scales else "") + " zeros" * self.zeros

    def requirements(self) -> dict[str, bool]:
        multiple, scales = self.format.k_multiple, self.scales
        is_nvfp4 = scales is not None and scales.type == "e4m3"
        return {
            f"N must be 1 to {MAX_N}": 1 <= self.n <= MAX_N,
            f"K must be a multiple of {multiple}, up to {MAX_K}": self.k in range(multiple, MAX_K + 1, multiple),
            "tokens must be bf16 or f16": self.x_type != "f32",
            "bf16 weights have no scales, and need bf16 tokens": self.type != "bf16"
            or (not scales and self.x_type == "bf16"),
            "fp16 weights have no scales": self.type != "f16" or not scales,
            "only integers with scales have zero points": not self.zeros or (self.format.is_integer and bool(scales)),
            "integers have floats for scales, and only they have fp16 ones": not scales
            or (scales.type in get_args(FloatType) if self.format.is_integer else scales.type != "f16"),
            "only MX scales can be dense": not self.dense_scales or scales == MXFP4_SCALES,
            "only NVFP4's scales can be swizzled": is_nvfp4 or not self.swizzled,
            "only FP4 can have FP8 scales": not is_nvfp4 or self.type == "e2m1",
            "the scales must cover a known block": not scales or (scales.rows, scales.depth) in self.format.blocks,
        }
