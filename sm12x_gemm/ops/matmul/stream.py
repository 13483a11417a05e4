"""Plans of the kernels made of stream.cuh, whose weights go from memory straight to registers."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from ...base.integers import align, ceil_div
from ...core.plan import Plan
from .matrix import Matrix

REGISTERS_IN_SM, THREADS_IN_SM = 65536, 1536  # the second is SM12x's, and less than Hopper's
WARPS_K, TRIP_BYTES = (1, 2, 4, 7, 8, 14, 16), (64, 128, 256)  # 7 and 14 divide a K of 7168
SM12X_SPARE_REGISTERS = 32  # ptxas keeps more in flight there than on Hopper, and would spill


@dataclass(frozen=True, kw_only=True)
class MatmulStreamPlan(Plan):
    tokens: ClassVar[None] = None  # they are never quantised

    matrix: Matrix
    tiles: int  # of 16 rows, for each warp
    warps: int
    warps_k: int  # those that share the same rows
    trip_bytes: int  # of each row, which a warp has in flight at once
    early_tokens: bool = False  # a trip's tokens are loaded along with its weights
    overlaps: bool = False  # a trip's weights are loaded while the one before is multiplied
    token_tiles: int = 1  # of 8 tokens
    spare_registers: int = 0

    @property
    def halves(self) -> int:
        """Those of a warp's tiles that have rows, eight each."""
        return 2 * self.tiles

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def smem_bytes(self) -> int:
        return self.warps * self.tiles * self.token_tiles * 512

    @property
    def run_k(self) -> int:
        """A lane loads 16 bytes at once, unless the four runs of a quad would then span two scales of their sum."""
        matrix = self.matrix
        if matrix.is_ragged:
            return 16
        return min(128 // matrix.bits, matrix.scale_depth // 4) if matrix.scales_sums else 128 // matrix.bits

    @property
    def strided(self) -> bool:
        return self.matrix.gains_by_strided_pairs(self.tiles, self.token_tiles)

    @property
    def scales_sums(self) -> bool:
        return self.matrix.scales_sums_with(self.strided)

    @property
    def trips(self) -> int:
        return ceil_div(self.matrix.row_bytes, self.warps_k * self.trip_bytes)

    @property
    def registers(self) -> int:
        """A thread's: enough for all that a trip has in flight."""
        trip_k = self.trip_bytes * 8 // self.matrix.bits
        scale_words = trip_k // (4 * self.run_k) * (bool(self.matrix.scales) + self.matrix.zeros)
        each_tile = (self.trip_bytes // 8 + 2 * scale_words) * (1 + self.overlaps) + 14 + 4 * self.token_tiles
        each_tile += 6 * self.matrix.zeros
        token_words = trip_k // 8 if self.early_tokens else 8
        fixed = 20 + 16 * self.overlaps
        return align(self.tiles * each_tile + self.token_tiles * (token_words + 2) + fixed, 8) + self.spare_registers

    @cached_property
    def blocks_per_sm(self) -> int:
        # Each quarter of an SM has its own registers, and holds whole warps.
        warps = min(REGISTERS_IN_SM // (128 * self.registers) * 4, THREADS_IN_SM // 32)
        return max(1, min(warps // self.warps, 24))

    @property
    def blocks_beside_l1(self) -> int:
        return self.blocks_per_sm

    @property
    def fits(self) -> bool:
        return self.warps <= 32 and self.registers <= min(248, REGISTERS_IN_SM // align(self.threads, 128))

    @property
    def is_sound(self) -> bool:
        """Whether the plan fits an SM, and keeps its warps busy."""
        row_bytes, covered = self.matrix.row_bytes, self.trips * self.warps_k * self.trip_bytes
        has_work = covered <= 1.25 * row_bytes or (self.warps_k == 1 and self.trip_bytes <= max(64, row_bytes))
        is_steady = self.trip_bytes > 64 or self.trips <= 3  # many short trips would leave memory idle
        return has_work and is_steady and self.fits
