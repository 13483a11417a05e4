"""Plans of the expert layer's kernels."""

from dataclasses import dataclass
from math import gcd
from typing import ClassVar

from ...base.formats import FEW_TOKENS, FloatType
from ...base.integers import align
from ...core.parameters import BOOL, F32, I32, I64, POINTER, Struct
from ...core.plan import Plan
from ..matmul.operand import WEIGHT_FIELDS
from ..matmul.plan import TILE_FIELDS, StreamingPlan, TilingPlan
from .problem import MAX_EXPERTS, Activation

# Routing in routing.cuh.
ROUTING_FIELDS = Struct(
    **dict.fromkeys(("ids", "weights", "map"), POINTER),
    **dict.fromkeys(("ids_stride", "weights_stride"), I64),
    **dict.fromkeys(("id_count", "experts", "weights_type"), I32),
    wide_ids=BOOL,
)


@dataclass(frozen=True)
class GateUpPlan(StreamingPlan):
    template: ClassVar[str] = "moe/moe_gate_up.cu"
    parameters: ClassVar[Struct] = Struct(
        weight=WEIGHT_FIELDS, routing=ROUTING_FIELDS, x=POINTER, hidden=POINTER, x_stride=I64, slots=I32, limit=F32
    )

    top_k: int = 1
    activation: Activation = "silu"
    max_tokens: int = FEW_TOKENS

    @property
    def smem_bytes(self) -> int:
        return super().smem_bytes + 32 * self.warps


@dataclass(frozen=True)
class DownPlan(StreamingPlan):
    template: ClassVar[str] = "moe/moe_down.cu"
    parameters: ClassVar[Struct] = Struct(
        weight=WEIGHT_FIELDS,
        routing=ROUTING_FIELDS,
        hidden=POINTER,
        out=POINTER,
        out_stride=I64,
        tokens=I32,
        output_scale=F32,
    )
    reads_inputs_early: ClassVar[bool] = True

    top_k: int = 1
    prefetches: bool = False  # L2 is asked for all of a block's weights at its start

    def blocks(self, tokens: int) -> int:
        return tokens * self.matrix.n // (16 * self.tiles)


@dataclass(frozen=True)
class DownByExpertPlan(DownPlan):
    template: ClassVar[str] = "moe/moe_down_by_expert.cu"

    max_tokens: int = FEW_TOKENS

    @property
    def max_slots(self) -> int:
        return align(self.max_tokens * self.top_k, 4)

    @property
    def smem_bytes(self) -> int:
        return self.max_slots * (64 * self.tiles + 28) + 16

    @property
    def registers(self) -> int:
        return super().registers + 8

    def blocks(self, tokens: int) -> int:
        return super().blocks(1)


@dataclass(frozen=True)
class ExpertTilePlan(TilingPlan):
    template: ClassVar[str] = "moe/moe_tile.cu"
    parameters: ClassVar[Struct] = Struct(
        **TILE_FIELDS, batches=POINTER, batch_count=POINTER, token_of_row=POINTER, limit=F32
    )

    activation: Activation | None = None

    @property
    def scale_span(self) -> int:
        rows = self.matrix.scales.rows if self.matrix.scales else 128
        if self.activation == "swigluoai":  # each half of a tile has every other row
            return gcd(max(1, rows // 2), self.block_n // 2)
        # The up rows start at the width, which may lie inside a block of scales.
        return gcd(super().scale_span, self.matrix.n // 2 if self.activation else 0)


@dataclass(frozen=True)
class SortPlan(Plan):
    template: ClassVar[str] = "moe/moe_sort.cu"
    parameters: ClassVar[Struct] = Struct(
        routing=ROUTING_FIELDS,
        **dict.fromkeys(("row_of_slot", "token_of_row", "batches", "batch_count", "expert_ends"), POINTER),
        **dict.fromkeys(("slots", "slots_each", "batch_rows"), I32),
    )

    top_k: int

    @property
    def threads(self) -> int:
        return MAX_EXPERTS

    @property
    def smem_bytes(self) -> int:
        return 8 * (self.threads + self.threads // 32)


@dataclass(frozen=True)
class CombinePlan(Plan):
    template: ClassVar[str] = "moe/moe_combine.cu"
    parameters: ClassVar[Struct] = Struct(
        routing=ROUTING_FIELDS,
        **dict.fromkeys(("row_of_slot", "rows", "out"), POINTER),
        out_stride=I64,
        pieces=I32,
        token_blocks=I32,
        output_scale=F32,
    )

    top_k: int
    x_type: FloatType

    @property
    def threads(self) -> int:
        return 128
