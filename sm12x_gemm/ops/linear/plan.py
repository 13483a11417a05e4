"""Plans of the linear layer's kernels."""

from dataclasses import dataclass
from typing import ClassVar

from ...base.formats import FloatType
from ...core.parameters import I32, Struct
from ..matmul.operand import WEIGHT_FIELDS
from ..matmul.plan import TILE_FIELDS, TOKENS_AND_OUTPUT, StreamingPlan, TilingPlan


@dataclass(frozen=True)
class LinearStreamPlan(StreamingPlan):
    template: ClassVar[str] = "linear/linear_stream.cu"
    parameters: ClassVar[Struct] = Struct(weight=WEIGHT_FIELDS, **TOKENS_AND_OUTPUT, m=I32, prefetch_bytes=I32)

    out_type: FloatType = "bf16"
    spare_registers: int = 0

    @property
    def registers(self) -> int:
        return super().registers + self.spare_registers

    @property
    def block_n(self) -> int:
        return 16 * self.tiles * self.warps // self.warps_k


@dataclass(frozen=True)
class LinearTilePlan(TilingPlan):
    template: ClassVar[str] = "linear/linear_tile.cu"
    parameters: ClassVar[Struct] = Struct(**TILE_FIELDS, m=I32, batch_rows=I32)

    out_type: FloatType = "bf16"
    aligned: bool = True
