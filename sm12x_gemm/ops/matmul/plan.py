"""Plans of the kernels that widen weights to 16 bits. The expert layer's plans build on the first two."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import gcd
from typing import TypeVar

from ...base.gpus import Gpu
from ...base.integers import align, ceil_div
from ...core.parameters import I64, POINTER, TENSOR_MAP, Struct
from ...core.plan import Plan
from .matrix import Matrix
from .operand import WEIGHT_FIELDS, stage_scale_bytes

REGISTERS_IN_SM, THREADS_IN_SM = 65536, 1536  # the second is SM12x's, and less than Hopper's
MAX_STAGES = 8
WARPS_K, TRIP_BYTES = (1, 2, 4, 7, 8, 14, 16), (64, 128, 256)  # 7 and 14 divide a K of 7168


@dataclass(frozen=True)
class StreamingPlan(Plan):
    """A kernel made of stream.cuh."""

    matrix: Matrix
    tiles: int  # of 16 rows, for each warp
    warps: int
    warps_k: int  # those that share the same rows
    trip_bytes: int  # of each row, which a warp has in flight at once
    early_tokens: bool  # a trip's tokens are loaded along with its weights
    overlaps: bool  # a trip's weights are loaded while the one before is multiplied
    token_tiles: int = 1  # of 8 tokens

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def smem_bytes(self) -> int:
        return self.warps * self.tiles * self.token_tiles * 512

    @property
    def trips(self) -> int:
        return ceil_div(self.matrix.row_bytes, self.warps_k * self.trip_bytes)

    @property
    def wastes_little(self) -> bool:
        """Whether nearly all warps have work on the last trip."""
        return self.trips * self.warps_k * self.trip_bytes <= 1.15 * align(self.matrix.row_bytes, 64)

    @property
    def registers(self) -> int:
        """A thread's: enough for all that a trip has in flight."""
        matrix, scales = self.matrix, self.matrix.scales
        trip_k = self.trip_bytes * 8 // matrix.bits
        # A lane has one scale for each 16 bytes if it multiplies the values, and else all those of its quad.
        scale_words = self.trip_bytes // 64 if scales else 0
        if scales and not (matrix.bits == 4 and (scales.depth == 16 or (scales.is_ue8m0 and matrix.x_type == "bf16"))):
            scale_words = max(scale_words, trip_k // scales.depth)
        each_tile = (self.trip_bytes // 8 + 2 * scale_words) * (1 + self.overlaps) + 14 + 4 * self.token_tiles
        token_words = trip_k // 8 if self.early_tokens else 8
        return align(self.tiles * each_tile + self.token_tiles * (token_words + 2) + 20, 8)

    @property
    def blocks_per_sm(self) -> int:
        # Each quarter of an SM has its own registers, and holds whole warps.
        warps = min(REGISTERS_IN_SM // (128 * self.registers) * 4, THREADS_IN_SM // 32)
        return max(1, min(warps // self.warps, 24))

    @property
    def is_sound(self) -> bool:
        """It fits, and every warp has work."""
        has_work = (self.warps_k - 1) * self.trip_bytes < self.matrix.row_bytes
        return has_work and self.warps <= 32 and self.registers <= min(248, REGISTERS_IN_SM // align(self.threads, 128))


_Streaming = TypeVar("_Streaming", bound=StreamingPlan)


def neighbours(plan: _Streaming, others: Iterable[_Streaming]) -> list[_Streaming]:
    """The plan, and the eight of the others that are most like it."""

    own = vars(plan)

    def distance(other: _Streaming) -> tuple[int, int]:
        differences = sum(value != own.get(name) for name, value in vars(other).items() if name != "warps_k")
        return differences + (not other.wastes_little), abs(other.warps_k - plan.warps_k)

    return sorted(others, key=distance)[:9]


@dataclass(frozen=True)
class TilingPlan(Plan):
    """A kernel made of tile.cuh."""

    matrix: Matrix
    whole_scales: bool
    block_m: int
    tiles: int  # of 16 rows, for each consumer warp
    warps: int  # consumers
    blocks_per_sm: int
    stages: int
    stage_k: int = 128
    wgmma: bool = False

    @property
    def threads(self) -> int:
        return 32 * self.warps + (64 if self.block_m == 16 else 128)

    @property
    def wgmma_n(self) -> int:
        return self.block_m

    @property
    def block_n(self) -> int:
        return 16 * self.tiles * self.warps

    @property
    def registers(self) -> tuple[int, int] | None:
        """Of a producer and of a consumer thread, where an even share would leave consumers short."""
        return (56, 224) if self.warps == 8 and self.blocks_per_sm == 1 and self.tiles * self.block_m > 64 else None

    @property
    def scale_span(self) -> int:
        """How many of a tile's rows are sure to share their scales."""
        return gcd(self.matrix.scales.rows if self.matrix.scales else 128, self.block_n // 2)

    @property
    def smem_bytes(self) -> int:
        operands = self.stage_k * (self.block_n * self.matrix.bits // 8 + 2 * self.block_m)
        entry = (stage_scale_bytes(self.matrix) or 2) * ceil_div(self.stage_k, 128)
        scales = align(self.block_n // self.scale_span * entry, 16)
        return self.stages * (operands + scales + 16)

    def fits(self, gpu: Gpu) -> bool:
        # Each block also has 1 KB that CUDA keeps.
        return (self.smem_bytes + 1024) * self.blocks_per_sm <= gpu.smem_bytes + 1024


# (block_m, tiles, warps, blocks_per_sm)
TILE_SHAPES = (
    *product((16, 32), (1, 2), (4,), (2,)),
    *product((16, 32, 48, 64, 80), (2,), (8,), (1,)),
    *product((16, 32, 64, 96), (1,), (4, 8), (1,)),
)
_Tiling = TypeVar("_Tiling", bound=TilingPlan)


def in_every_tile_shape(plan: _Tiling, gpu: Gpu, invariant: bool) -> Iterator[_Tiling]:
    """The plan in each shape that fits the card, with as many stages as fit. Only the core changes a token's bits."""
    matrix = plan.matrix
    suits_wgmma = matrix.bits == 8 and matrix.x_type == "bf16" and (not matrix.scales or matrix.scales.depth == 128)
    cores = (False, True) if gpu.is_hopper and suits_wgmma and not invariant else (False,)
    for (block_m, tiles, warps, blocks_per_sm), stage_k, wgmma in product(
        TILE_SHAPES, {4: (128, 256), 8: (128,), 16: (64,)}[matrix.bits], cores
    ):
        if (stage_k == 256 and block_m > 16) or (wgmma and block_m < 32):
            continue
        shaped = replace(plan, block_m=block_m, tiles=tiles, warps=warps, blocks_per_sm=blocks_per_sm)
        shaped = replace(shaped, stage_k=stage_k, wgmma=wgmma)
        depths = [stages for stages in range(2, MAX_STAGES + 1) if replace(shaped, stages=stages).fits(gpu)]
        if depths:
            yield replace(shaped, stages=depths[-1])


TOKENS_AND_OUTPUT = {"x": POINTER, "out": POINTER, "x_stride": I64, "out_stride": I64}
TILE_FIELDS: dict[str, str | Struct] = {
    "first_half": TENSOR_MAP,
    "second_half": TENSOR_MAP,
    "weight": WEIGHT_FIELDS,
    **TOKENS_AND_OUTPUT,
}
