"""Plans of the expert layer's kernels."""

from dataclasses import dataclass
from typing import ClassVar

from ...base.formats import FEW_TOKENS, FloatType
from ...base.integers import align
from ...core.parameters import BOOL, F32, I32, I64, POINTER, TENSOR_MAP, Struct
from ...core.plan import Plan
from ..matmul.activation import Activation, rows_of_a_column
from ..matmul.operand import WEIGHT_FIELDS
from ..matmul.stream import MatmulStreamPlan
from ..matmul.tile import AHEAD_FIELDS, STORED_FIELDS, MatmulTilePlan
from ..matmul.tokens import GATHERED_FIELDS, PLAIN_FIELDS
from ..quantise.rows import QUANTISER_FIELDS, ROWS_FIELDS, TokenForm
from .problem import MAX_EXPERTS, MoeProblem

# Routing in routing.cuh.
ROUTING_FIELDS = Struct(
    **dict.fromkeys(("ids", "weights", "map"), POINTER),
    **dict.fromkeys(("ids_stride", "weights_stride"), I64),
    **dict.fromkeys(("id_count", "experts", "weights_type"), I32),
    wide_ids=BOOL,
)
# Slots in slots.cuh.
SLOTS_FIELDS = Struct(
    weight=WEIGHT_FIELDS, routing=ROUTING_FIELDS, x=POINTER, hidden=POINTER, x_stride=I64, count=I32, limit=F32
)


@dataclass(frozen=True, kw_only=True)
class ExpertStreamPlan(MatmulStreamPlan):
    top_k: int
    max_tokens: int = FEW_TOKENS
    shared: MatmulStreamPlan | None = None  # the product of an expert block's shared expert

    @property
    def registers(self) -> int:
        return max(super().registers, self.shared.registers if self.shared else 0)

    @property
    def shared_reads(self) -> float:
        """The size of the shared expert, in routed ones."""
        own, shared = self.matrix, self.shared and self.shared.matrix
        return shared.n * shared.row_bytes / (own.n * own.row_bytes) if shared else 0

    def serves(self, problem: MoeProblem) -> bool:
        return problem.streams and problem.m <= self.max_tokens


@dataclass(frozen=True, kw_only=True)
class GateUpPlan(ExpertStreamPlan):
    template: ClassVar[str] = "moe/moe_gate_up.cu"
    parameters: ClassVar[Struct] = Struct(slots=SLOTS_FIELDS)

    activation: Activation

    @property
    def smem_bytes(self) -> int:
        return super().smem_bytes + 32 * self.warps

    def blocks(self, tokens: int) -> int:
        return tokens * self.top_k * self.matrix.n // (16 * self.tiles)


@dataclass(frozen=True, kw_only=True)
class DownPlan(ExpertStreamPlan):
    template: ClassVar[str] = "moe/moe_down.cu"
    reads_inputs_early: ClassVar[bool] = True

    out_type: FloatType
    shared_warps: int = 0  # so many of the warps work on the shared expert

    @property
    def parameters(self) -> Struct:  # type: ignore[override]
        return Struct(
            weight=WEIGHT_FIELDS,
            routing=ROUTING_FIELDS,
            hidden=POINTER,
            out=POINTER,
            out_stride=I64,
            tokens=I32,
            output_scale=F32,
            **({"shared": Struct(weight=WEIGHT_FIELDS, hidden=POINTER, weights=POINTER)} if self.shared else {}),
        )

    @property
    def routed_warps(self) -> int:
        return self.warps - self.shared_warps

    def blocks(self, tokens: int) -> int:
        return tokens * self.matrix.n // (8 * self.halves)


@dataclass(frozen=True, kw_only=True)
class DownByExpertPlan(DownPlan):
    template: ClassVar[str] = "moe/moe_down_by_expert.cu"

    half_tile: bool = False  # the last tile has only eight rows, which may spread the blocks more evenly

    @property
    def halves(self) -> int:
        return super().halves - self.half_tile

    @property
    def max_slots(self) -> int:
        return align(self.max_tokens * self.top_k, 4)

    @property
    def all_slots(self) -> int:
        """With one more for each token and each part of the shared expert's K."""
        return self.max_slots + (align(self.max_tokens * self.shared.warps_k, 4) if self.shared else 0)

    @property
    def smem_bytes(self) -> int:
        return self.all_slots * (32 * self.halves + 4) + self.max_slots * 24 + 16

    @property
    def registers(self) -> int:
        return super().registers + 8

    def blocks(self, tokens: int) -> int:
        return super().blocks(1)


@dataclass(frozen=True, kw_only=True)
class ExpertTilePlan(MatmulTilePlan):
    template: ClassVar[str] = "moe/moe_tile.cu"
    height_eighths: ClassVar[tuple[int, ...]] = (2, 4, 6, 7, 8)

    @property
    def parameters(self) -> Struct:  # type: ignore[override]
        return Struct(
            first_half=TENSOR_MAP,
            second_half=TENSOR_MAP,
            tokens=GATHERED_FIELDS if self.activation else PLAIN_FIELDS,
            weight=WEIGHT_FIELDS,
            results=Struct(rows=ROWS_FIELDS, limit=F32) if self.exchange_bytes else STORED_FIELDS,
            batches=POINTER,
            batch_count=POINTER,
            ahead=AHEAD_FIELDS,
            experts=I32,
            read_once=BOOL,
        )

    @property
    def suits_producers(self) -> bool:
        """Producers that gather keep a register for each of their tokens."""
        most = (144 if self.warps <= 8 else 64) * self.producer_threads // 128
        return super().suits_producers and (not self.activation or self.block_m <= most)

    @property
    def exchange_bytes(self) -> int:
        return 16 * (256 // rows_of_a_column(self.activation) + 4) * 4 if self.activation and self.tokens else 0

    def serves(self, problem: MoeProblem) -> bool:
        return not problem.streams


_BATCH_LIST = Struct(batches=POINTER, count=POINTER, most_rows=I32)


@dataclass(frozen=True, kw_only=True)
class SortPlan(Plan):
    template: ClassVar[str] = "moe/moe_sort.cu"
    row_warps: ClassVar[int] = 4

    top_k: int
    tokens: TokenForm | None = None  # further blocks quantise the tokens so
    x_type: FloatType = "bf16"

    @property
    def parameters(self) -> Struct:  # type: ignore[override]
        return Struct(
            routing=ROUTING_FIELDS,
            row_of_slot=POINTER,
            token_of_row=POINTER,
            gate_up=_BATCH_LIST,
            down=_BATCH_LIST,
            **dict.fromkeys(("slots", "slots_each", "sorting_blocks"), I32),
            **({"quantiser": QUANTISER_FIELDS} if self.tokens else {}),
        )

    @property
    def threads(self) -> int:
        return MAX_EXPERTS

    @property
    def smem_bytes(self) -> int:
        return 8 * self.threads + 12 * self.threads // 32


@dataclass(frozen=True, kw_only=True)
class CombinePlan(Plan):
    template: ClassVar[str] = "moe/moe_combine.cu"

    top_k: int
    x_type: FloatType
    adds_shared: bool = False  # an expert block's shared expert

    @property
    def parameters(self) -> Struct:  # type: ignore[override]
        return Struct(
            routing=ROUTING_FIELDS,
            **dict.fromkeys(("row_of_slot", "rows", "out"), POINTER),
            out_stride=I64,
            pieces=I32,
            token_blocks=I32,
            output_scale=F32,
            **dict.fromkeys(("shared_rows", "shared_weights") * self.adds_shared, POINTER),
        )

    @property
    def threads(self) -> int:
        return 128
