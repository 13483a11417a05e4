"""Names for the types of values and scales, as problems and templates spell them."""

from dataclasses import dataclass
from typing import Literal

import torch

ValueType = Literal["e4m3", "e2m1", "bf16"]
WeightType = Literal[ValueType, "f16", "int4", "int8"]  # only the layers take the last three
FloatType = Literal["bf16", "f16", "f32"]
# packed: four UE8M0 bytes along K in an int32. e4m3: NVFP4's.
ScaleType = Literal["f32", "bf16", "f16", "packed", "e8m0", "e4m3"]

FEW_TOKENS = 16  # up to here, weights stream from memory straight to registers
# Whether a layer quantises its tokens. "prefill" spares those that are few, and None leaves it to the weight's format.
Quantising = bool | Literal["prefill"] | None

FLOAT_TYPES: dict[torch.dtype, FloatType] = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
SCALE_TYPES: dict[torch.dtype, ScaleType] = {
    torch.float32: "f32",
    torch.int32: "packed",
    torch.float8_e8m0fnu: "e8m0",
    torch.bfloat16: "bf16",
}


def float_code(dtype: torch.dtype) -> int:
    """The type as a launch argument: a Float of common.cuh."""
    return list(FLOAT_TYPES).index(dtype)


@dataclass(frozen=True, slots=True)
class ScaleFormat:
    """One scale for each `rows` x `depth` block. Strides are launch arguments, so row- and MN-major share kernels."""

    type: ScaleType
    rows: int
    depth: int  # elements along K

    @property
    def is_ue8m0(self) -> bool:
        return self.type in ("packed", "e8m0")

    @property
    def bytes(self) -> int:
        """Of one scale."""
        return {"f32": 4, "bf16": 2, "f16": 2}.get(self.type, 1)

    def __str__(self) -> str:
        return f"{self.type}.{self.rows}x{self.depth}"


# What block-FP8 models use for activations and for weights.
FLOAT32_ROWS, FLOAT32_BLOCKS = ScaleFormat("f32", 1, 128), ScaleFormat("f32", 128, 128)
MXFP4_SCALES, NVFP4_SCALES = ScaleFormat("e8m0", 1, 32), ScaleFormat("e4m3", 1, 16)
