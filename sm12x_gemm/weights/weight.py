"""`Weight`: a format's name and its tensors."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from ..base.pytrees import register_tensor_holder
from .formats import FORMATS


@dataclass(frozen=True, eq=False)
class Weight:
    """A weight as its checkpoint holds it, for `linear` and `moe`. It copies nothing, and the calls check its tensors.

    The shapes are for N x K values. Experts have a leading dimension on each tensor.

    Args:
        format: "fp8", "mxfp4", "nvfp4", "int4", "int8", "bf16" or "fp16".
        values: float8_e4m3fn [N, K]; FP4 [N, K / 2] as uint8, int8 or float4_e2m1fn_x2; uint8 [N, K / 2] or [N, K] for
            the integers; or 16-bit floats [N, K]. Of two values in a byte, the even one has the low bits.
        scales: None for 16-bit values. For "nvfp4", float8_e4m3fn [N, K / 16], or [N / 128, K / 64, 32, 4, 4] as
            CUTLASS swizzles them. For the integers, bfloat16, float16 or float32 [N, K / group], for groups of 32, 64,
            128 or K. Otherwise float32, bfloat16, UE8M0 as float8_e8m0fnu or uint8, or packed int32, whose shape tells
            the block: 128 x 128, 1 x 128, 64 x 64, 32 x 32, 1 x 32, a whole row or the whole weight.
        zeros: For the integers, uint8 in the shape of the scales. A weight is (code - zero) * scale. None means 8 for
            "int4" and 128 for "int8".
        global_scale: For "nvfp4", float32: one for the weight or one for each row. It multiplies the weight.

    Raises:
        ValueError: The format is unknown, or has no zero points but `zeros` is given.
    """

    format: str
    values: Tensor
    scales: Tensor | None = None
    _: KW_ONLY
    zeros: Tensor | None = None
    global_scale: Tensor | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.format, str) or self.format not in FORMATS:
            came = repr(self.format) if isinstance(self.format, str) else f"a {type(self.format).__name__}"
            raise ValueError(f"Weight: format is {came}, but must be one of {', '.join(map(repr, FORMATS))}.")
        if self.zeros is not None and not FORMATS[self.format].is_integer:
            raise ValueError(f"Weight: zeros is given, but must be None, as {self.format!r} has no zero points.")


register_tensor_holder(Weight, ("values", "scales", "zeros", "global_scale"), ("format",))


def unpacked(call: str, name: str, weight: Any) -> tuple[str | None, Any, Any, Any, Any]:
    """The format, values, scales, global scale and zeros of a weight. A tensor or a tuple names no format."""
    if isinstance(weight, Weight):
        return weight.format, weight.values, weight.scales, weight.global_scale, weight.zeros
    if isinstance(weight, Tensor):
        return None, weight, None, None, None
    if isinstance(weight, (tuple, list)) and len(weight) in (2, 3):
        return None, weight[0], weight[1], weight[2] if len(weight) == 3 else None, None
    came = f"has {len(weight)} parts" if isinstance(weight, (tuple, list)) else f"is a {type(weight).__name__}"
    raise TypeError(
        f"{call}: {name} {came}, but must be a Weight, a tensor, (values, scales) or (values, scales, global_scales)."
    )
