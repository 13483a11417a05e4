"""Plans of the linear layer's kernels."""

from dataclasses import dataclass
from typing import ClassVar

from ...base.formats import FloatType
from ...base.gpus import Gpu
from ...base.integers import align, ceil_div
from ...core.parameters import BOOL, F32, I32, I64, POINTER, TENSOR_MAP, Struct
from ...core.plan import Plan
from ..matmul.activation import Activation
from ..matmul.matrix import Matrix
from ..matmul.operand import WEIGHT_FIELDS
from ..matmul.stream import MatmulStreamPlan
from ..matmul.tile import AHEAD_FIELDS, STORED_FIELDS, MatmulTilePlan
from ..matmul.tokens import PLAIN_FIELDS
from .problem import LinearProblem

# Product in streamed.cuh.
PRODUCT_FIELDS = Struct(weight=WEIGHT_FIELDS, out=POINTER, out_stride=I64, prefetch_bytes=I32, limit=F32)
# Cuts in jobs.cuh.
CUT_FIELDS = Struct(parts=POINTER, **dict.fromkeys(("m", "batch_rows", "batches", "whole_tiles", "splits"), I32))


@dataclass(frozen=True, kw_only=True)
class LinearStreamPlan(MatmulStreamPlan):
    template: ClassVar[str] = "linear/linear_stream.cu"
    parameters: ClassVar[Struct] = Struct(product=PRODUCT_FIELDS, x=POINTER, x_stride=I64, m=I32)

    out_type: FloatType
    activation: Activation | None = None

    @property
    def block_n(self) -> int:
        return 16 * self.tiles * self.warps // self.warps_k

    @property
    def blocks(self) -> int:
        return ceil_div(self.matrix.n, self.block_n)

    def serves(self, problem: LinearProblem) -> bool:
        return problem.m <= 8 * self.token_tiles


@dataclass(frozen=True, kw_only=True)
class FinishPlan(Plan):
    """Adds up the parts of tiles that were cut along K. Its warps have the rows that the tile kernel's had."""

    template: ClassVar[str] = "linear/linear_finish.cu"
    parameters: ClassVar[Struct] = Struct(weight=WEIGHT_FIELDS, results=STORED_FIELDS, cuts=CUT_FIELDS)
    tokens: ClassVar[None] = None
    scales_sums: ClassVar[bool] = False
    block_m: ClassVar[int] = 8
    warps_k: ClassVar[int] = 1

    matrix: Matrix
    tiles: int
    warps_n: int
    out_type: FloatType
    aligned: bool
    activation: Activation | None

    @property
    def threads(self) -> int:
        return 32 * self.warps_n


@dataclass(frozen=True, kw_only=True)
class LinearTilePlan(MatmulTilePlan):
    template: ClassVar[str] = "linear/linear_tile.cu"
    parameters: ClassVar[Struct] = Struct(
        first_half=TENSOR_MAP,
        second_half=TENSOR_MAP,
        tokens=PLAIN_FIELDS,
        weight=WEIGHT_FIELDS,
        results=STORED_FIELDS,
        cuts=CUT_FIELDS,
        ahead=AHEAD_FIELDS,
        jobs=I32,
        read_once=BOOL,
    )
    height_eighths: ClassVar[tuple[int, ...]] = (4, 6, 7, 8)

    out_type: FloatType
    aligned: bool

    @property
    def finish(self) -> FinishPlan:
        return FinishPlan(
            matrix=self.matrix,
            tiles=self.tiles,
            warps_n=self.warps_n,
            out_type=self.out_type,
            aligned=self.aligned,
            activation=self.activation,
        )

    def resident(self, gpu: Gpu) -> int:
        """How many blocks run in an SM at once."""
        fits_twice = self.smem_bytes <= gpu.block_smem_bytes(2) and 2 * self.threads * self.needed_registers <= 65536
        return self.most_in_sm or 1 + fits_twice

    def batches(self, m: int) -> tuple[int, int]:
        """How many batches share the rows evenly, and the most rows in one."""
        count = ceil_div(m, self.block_m)
        return count, align(ceil_div(m, count), 8)

    def serves(self, problem: LinearProblem) -> bool:
        return True
