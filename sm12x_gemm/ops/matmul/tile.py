"""Plans of the kernels made of tile.cuh, which multiply from a ring in shared memory."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import ClassVar

from ...base.gpus import Gpu
from ...base.integers import align, ceil_div
from ...core.parameters import F32, I32, I64, POINTER, Struct
from ...core.plan import Plan
from ..quantise.rows import TokenForm
from .activation import Activation, rows_of_a_column
from .matrix import Matrix

STORED_FIELDS = Struct(out=POINTER, stride=I64, limit=F32)  # Results in results/stored.cuh
AHEAD_FIELDS = Struct(stages=I32, cycles=I32)  # Ahead in stage.cuh
HEIGHTS = (8, 16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 256)
WAITING_BYTES = 16  # of shared memory, for the barrier that ends a block's prefetching
# While a block waits for the kernel before it, it prefetches at this share of memory's rate, up to this share of L2.
AHEAD_RATE_SHARE, AHEAD_L2_SHARE, CYCLES_IN_US = 0.8, 0.3, 2000
# The next kernel may start beside a brief one, which therefore takes at most half of Hopper's shared memory.
BRIEF_WEIGHT_BYTES, BRIEF_SMEM_BYTES = 20_000_000, 113 << 10


@dataclass(frozen=True, kw_only=True)
class MatmulTilePlan(Plan):
    height_eighths: ClassVar[tuple[int, ...]]  # the shares of block_m that have a main loop of their own

    matrix: Matrix
    whole_scales: bool  # one aligned copy gets several of a row's scales
    tokens: TokenForm | None = None  # None for 16 bits
    activation: Activation | None = None
    block_m: int = 8
    tiles: int = 1  # of 16 rows, for each consumer warp
    warps_n: int = 4
    warps_k: int = 1  # consumers that share the same rows
    blocks_per_sm: int = 1
    stages: int = 2
    stage_k: int = 128
    wgmma: bool = False
    strided: bool = False  # as in runs.cuh. It changes a token's bits

    @property
    def core(self) -> str:
        """Names the template cores/NAME.cuh."""
        if self.wgmma:
            return "scaling_wgmma" if self.tokens or self.matrix.scales_sums else "widening_wgmma"
        return "block_scaled_mma" if self.tokens else "widening_mma"

    @cached_property
    def scales_sums(self) -> bool:
        return self.matrix.scales_sums_with(self.strided)

    @property
    def warps(self) -> int:
        """The consumers."""
        return self.warps_n * self.warps_k

    @property
    def producer_threads(self) -> int:
        return 128 if self.blocks_per_sm == 1 else 64

    @property
    def threads(self) -> int:
        return 32 * self.warps + self.producer_threads

    @property
    def is_brief(self) -> bool:
        return self.warps_k > 1 and self.matrix.n * self.matrix.row_bytes <= BRIEF_WEIGHT_BYTES

    @property
    def most_in_sm(self) -> int | None:
        return None if self.is_brief else self.blocks_per_sm

    @property
    def halves(self) -> int:
        return 2 * self.tiles

    @property
    def block_n(self) -> int:
        return 16 * self.tiles * self.warps_n

    @property
    def wgmma_n(self) -> int:
        return self.block_m

    @cached_property
    def heights(self) -> tuple[int, ...]:
        """The numbers of tokens that the main loops multiply. A batch takes the least that holds it."""
        return tuple(sorted({align(self.block_m * eighths // 8, 8) for eighths in self.height_eighths}))

    def height_for(self, rows: int) -> int:
        return next(height for height in self.heights if height >= rows)

    @property
    def k_stages(self) -> int:
        return ceil_div(self.matrix.k, self.stage_k)

    @property
    def run_k(self) -> int:
        """A quad's four runs fill a row of the tokens' box, unless they would then span two scales of their sum."""
        return min(16, self.matrix.scale_depth // 4) if self.matrix.scales_sums else 16

    @property
    def token_bits(self) -> int:
        return self.tokens.bits if self.tokens else 16

    @cached_property
    def needed_registers(self) -> int:
        """A consumer thread's, roughly: its sums, the operands that the core holds beside them, and addresses."""
        held = {
            "widening_mma": 8 + self.tiles * (26 if self.scales_sums else 18),
            "widening_wgmma": 32
            + 24 * self.tiles * (self.matrix.bits == 16)
            + 8 * (self.matrix.bits == 8 and bool(self.matrix.scales)),
            "scaling_wgmma": self.block_m // 2 + (16 if self.tokens else 40),
            "block_scaled_mma": 16 + 22 * self.tiles,
        }
        return self.tiles * self.block_m // 2 + held[self.core] + 32 + 6 * self.tiles * self.matrix.zeros

    @property
    def _even_registers(self) -> int:
        return min(248, 65536 // (align(self.threads, 128) * self.blocks_per_sm) // 8 * 8)

    @cached_property
    def registers(self) -> tuple[int, int] | None:
        """Of a producer and of a consumer thread, where an even share would leave consumers short."""
        is_short = self.blocks_per_sm == 1 and self.needed_registers + 64 > self._even_registers
        if self.warps == 8 and is_short:
            return (40, 232) if self.needed_registers > 200 else (56, 224)
        return (40, 152) if self.warps == 12 and is_short and self.block_m > 64 else None

    @cached_property
    def spare_registers(self) -> int:
        return (self.registers[1] if self.registers else self._even_registers) - self.needed_registers

    @property
    def loads_factors_early(self) -> bool:
        return self.spare_registers >= 8 * self.tiles + 24

    @property
    def overlaps_stages(self) -> bool:
        """Whether wgmma stays in flight from one stage to the next, where no other warpgroup would fill the gap.

        ptxas then keeps each height's fragments in registers of their own for the whole kernel.
        """
        return self.core == "widening_wgmma" and self.warps * self.blocks_per_sm == 4 and self.spare_registers >= 96

    @property
    def is_gated(self) -> bool:
        return rows_of_a_column(self.activation) == 2

    @cached_property
    def scale_span(self) -> int:
        """How many of a tile's rows are sure to share their scales."""
        rows = self.matrix.scales.rows if self.matrix.scales else 128
        if not self.is_gated:
            return gcd(rows, self.block_n)
        if self.activation == "swigluoai":  # each half of a tile has every other row
            return gcd(max(1, rows // 2), self.block_n // 2)
        # The up rows start at the width, which may lie inside a block of scales.
        return gcd(rows, self.block_n // 2, self.matrix.n // 2)

    @cached_property
    def _has_long_copies(self) -> bool:
        """Whether a copy may outlast a stage. Beside quantised tokens that has not been timed.

        The shallowest stages gain nothing by it, and their consumers have no register for the place inside a copy.
        """
        return self.stage_k > 64 and not self.tokens and self.whole_scales and self.matrix.could_have_wide_scales

    @cached_property
    def wide_scales(self) -> bool:
        """The tallest tiles lose nothing by a narrow copy, and beside zero points a wide one costs them a stage."""
        return self._has_long_copies and self.block_m < HEIGHTS[-1]

    @property
    def whole_zeros(self) -> bool:
        return self._has_long_copies and self.matrix.zeros

    @cached_property
    def scale_copy_k(self) -> int:
        """The elements whose scales one copy takes."""
        if self.wide_scales:
            return self.matrix.wide_scale_k
        if not self.whole_scales:
            return 64 if self.matrix.swizzled else self.matrix.unit_k
        return 64 if self.stage_k == 64 and self.matrix.block_scale_bytes > 4 else 128

    @cached_property
    def scale_copies(self) -> int:
        """Those of one entry of scales in a stage."""
        if self.matrix.has_scale_bytes and not self.whole_scales:
            return ceil_div(self.stage_k // self.matrix.scale_depth + 3, 4)
        return ceil_div(self.stage_k, self.scale_copy_k) if self.matrix.scales else 0

    @property
    def scale_copy_bytes(self) -> int:
        """A copy of less than a word takes the word around it."""
        return max(4, self.whole_scales * self.matrix.block_scale_bytes * self.scale_copy_k // 128)

    @property
    def holds_scale_rows(self) -> bool:
        """Whether a producer has the registers to keep the addresses of its rows' scales for a whole job."""
        return not self.registers or (self.wide_scales and self.registers[0] > 40)

    @property
    def scale_sharers(self) -> int:
        """The producer threads that share a row's copies. With more, each has more rows."""
        if not self.holds_scale_rows:
            return max(1, self.scale_copies)
        most_rows = 2 if self.wide_scales else 4  # only copies through L1 gain by sharing
        most = min(most_rows * self.producer_threads * self.scale_span // self.block_n, 2 * self.scale_copies - 1)
        return 1 << max(1, most).bit_length() - 1

    @property
    def zero_copy_bytes(self) -> int:
        return self.matrix.whole_zero_bytes if self.whole_zeros else 4

    @property
    def zero_copy_k(self) -> int:
        return self.zero_copy_bytes * self.matrix.scale_depth if self.whole_zeros else self.scale_copy_k

    @property
    def zero_copies(self) -> int:
        """Those of a row's zero points in a stage."""
        return self.matrix.zeros * ceil_div(self.stage_k, self.zero_copy_k)

    @property
    def suits_producers(self) -> bool:
        """A producer thread copies the scales of one quantised token."""
        return not self.tokens or self.block_m <= self.producer_threads

    @property
    def exchange_bytes(self) -> int:
        """The shared memory that the results need."""
        return 0

    @cached_property
    def stage_bytes(self) -> int:
        scales = align(self.scale_copies * self.block_n // self.scale_span * self.scale_copy_bytes, 16)
        scales += self.zero_copies * self.block_n * self.zero_copy_bytes
        scales += self.block_m * {16: 0, 8: 4, 4: 12}[self.token_bits]
        operands = self.stage_k * (self.block_n * self.matrix.bits + self.block_m * self.token_bits) // 8
        return operands + max(16, scales) + 16

    @property
    def smem_bytes(self) -> int:
        return self.stages * self.stage_bytes + WAITING_BYTES + self.exchange_bytes

    def ahead_fields(self, blocks: int, gpu: Gpu) -> dict[str, int]:
        each = blocks * self.block_n * self.stage_k * self.matrix.bits / 8
        stage_us = each / (AHEAD_RATE_SHARE * gpu.read_gb_s * 1e3)
        return {"stages": int(AHEAD_L2_SHARE * gpu.l2_mb * 1e6 / each), "cycles": round(stage_us * CYCLES_IN_US)}
