"""Plans of the tile kernel."""

from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import gcd
from typing import ClassVar

from ...base.formats import ScaleFormat
from ...base.gpus import Gpu
from ...base.integers import align, ceil_div
from ...core.parameters import TENSOR_MAP, Struct
from .plan import (
    GEMM_FIELDS,
    GemmPlan,
    Geometry,
    a_block_bytes,
    b_block_bytes,
    compiled_part,
    expected_work,
    is_regular,
    k_blocks,
)
from .problem import GemmProblem

MIN_STAGES, MAX_STAGES = 3, 16  # with two, one load must take less time than one multiply
MAX_BAND = 32
PREFETCH_US = 1.0

# Tile (M, N) to consumer warps (down, across).
MMA_TILES = {
    (16, 64): (1, 4),
    (16, 128): (1, 8),
    **{(32, n): (2, 2) for n in (48, 80, 112)},
    **{(32, n): (2, 4) for n in (32, 64, 96, 128)},
    **{(64, n): (4, 2) for n in (32, 48, 80, 112)},
    **{(64, n): (2, 4) for n in (64, 96, 128)},
    **{(128, n): (4, 2) for n in (32, 48, 64, 80, 96, 112, 128)},
}
WGMMA_TILES = {
    **{(64, n): (4, 1) for n in (32, 48, 64, 96, 128)},
    **{(64, n): (4, 2) for n in (192, 256)},
    **{(128, n): (8, 1) for n in (32, 48, 64, 96, 128, 144, 160, 192)},
    (256, 128): (8, 1),
}


def _staged_scale_bytes(scales: ScaleFormat | None, hardware: bool, entries: int) -> int:
    """The size of StagedScales in tile_gemm.cu."""
    return align(entries * 128 // scales.depth * (1 if hardware else 4), 16) if scales else 16


@dataclass(frozen=True, kw_only=True)
class GemmTilePlan(GemmPlan):
    template: ClassVar[str] = "gemm/tile_gemm.cu"
    parameters: ClassVar[Struct] = Struct(a=TENSOR_MAP, b=TENSOR_MAP, d=TENSOR_MAP, gemm=GEMM_FIELDS)

    warps_m: int
    warps_n: int
    wgmma: bool
    hardware_scales: tuple[bool, bool]  # whether the MMA applies A's and B's
    paired: bool = False  # two blocks side by side each load half of A's tile for both
    staged: bool = False  # d leaves through shared memory and TMA
    blocks_per_sm: int = 1  # two let large clusters fit, and the next kernel start beside this one

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n + 128

    @property
    def cluster(self) -> int:
        return 2 if self.paired else self.split

    @property
    def a_loader(self) -> str:
        """Names the template tile_a_NAME.cuh."""
        return "paired" if self.paired else "alone"

    @property
    def k_range(self) -> str:
        """Names the template tile_k_NAME.cuh."""
        return "fixed" if self.gemm.has_fixed_k else self.gemm.grouping.removeprefix("k_")

    @property
    def steps(self) -> str:
        """Names the template tile_steps_NAME.cuh."""
        return "wide" if not self.gemm.a_fp4 else "fp4_fp4" if self.gemm.b_type == "e2m1" else "fp4_fp8"

    @property
    def epilogue(self) -> str:
        """Names the template tile_out_NAME.cuh."""
        return "split" if self.split > 1 else "staged" if self.staged else "direct"

    @property
    def wgmma_n(self) -> int:
        return self.block_n // self.warps_n

    @property
    def wgmma_transposes(self) -> tuple[bool, bool]:
        return self.gemm.a_transposed, self.gemm.b_transposed

    @property
    def registers(self) -> tuple[int, int] | None:
        """The registers of a producer and of a consumer thread, where an even share would leave consumers short."""
        if self.threads == 384 and self.blocks_per_sm == 1 and self.block_m * self.block_n > 64 * 128:
            # Beside the widest tiles ptxas spills unless producers have more. Others need 224 to overlap two stages.
            return (72, 216) if self.block_m * self.block_n > 128 * 128 else (56, 224)
        return None

    @property
    def scale_registers(self) -> int:
        return 12 if self.registers else 16 if self.thread_registers < 128 else 32

    @property
    def thread_registers(self) -> int:
        """The most that a consumer thread may have."""
        return self.registers[1] if self.registers else min(255, 65536 // (self.threads * self.blocks_per_sm))

    @cached_property
    def run(self) -> int:
        """How many stages the wgmma core overlaps, which takes a second product's registers."""
        has_room = self.block_m == 16 * self.warps_m and 3 * self.wgmma_n // 2 + 30 <= self.thread_registers
        return 4 if has_room and self.stages >= 3 and self.gemm.sfb and self.gemm.sfb.rows > 1 else 1

    @property
    def smem_bytes(self) -> int:
        sfa, sfb = self.gemm.sfa, self.gemm.sfb
        operands = self.stages * (self.block_m * a_block_bytes(self.gemm) + self.block_n * b_block_bytes(self.gemm))
        split_sums = self.block_m * (self.block_n + 4) * 4 if self.split > 1 else 0
        span = gcd(self.block_n // self.warps_n, sfb.rows) if sfb else 1
        notes = 32 if self.k_range == "grouped" else 16
        notes += _staged_scale_bytes(sfa, self.hardware_scales[0], self.block_m)
        notes += _staged_scale_bytes(sfb, self.hardware_scales[1], self.block_n // span)
        return max(operands, split_sums) + self.staged * self.block_m * self.block_n * 2 + self.stages * (notes + 16)

    def fits(self, gpu: Gpu) -> bool:
        # Each block also has 1 KB that CUDA keeps.
        return (self.smem_bytes + 1024) * self.blocks_per_sm <= gpu.smem_bytes + 1024

    def tiles(self, problem: GemmProblem) -> int:
        groups, rows = expected_work(problem)
        return groups * ceil_div(rows, self.block_m) * ceil_div(problem.n, self.block_n * (1 + self.paired))

    def height(self, rows: int) -> int:
        """The rows that a tile takes. Tiles share the rows evenly, as TMA is slow to fill in rows that do not exist."""
        # In a transposed A, that would start tiles off the 16-byte boundaries that TMA needs.
        return self.block_m if self.gemm.a_transposed else ceil_div(rows, ceil_div(rows, self.block_m))

    def geometry(self, problem: GemmProblem, gpu: Gpu, sms: int, capped: bool) -> Geometry:
        clusters, tiles = max(1, sms * (1 if capped else self.blocks_per_sm) // self.cluster), self.tiles(problem)
        # B is read once for each band, so a band is as tall as a share of L2 allows.
        tile_of_a = self.block_m * k_blocks(problem) * a_block_bytes(problem)
        band = max(2, min(gpu.l2_mb * 2**20 // 3 // tile_of_a, MAX_BAND))
        if not is_regular(problem):
            # A band that crossed into the next expert would keep the rows of several in L2, to no gain.
            band = min(band, ceil_div(expected_work(problem)[1], self.block_m))
            return Geometry(clusters * self.cluster, band, 0, self.block_m)
        grid = min(clusters, tiles) * self.cluster
        return Geometry(grid, band, self.prefetch(gpu, grid, PREFETCH_US), self.height(problem.m))


def _hardware_scales(problem: GemmProblem, gpu: Gpu) -> tuple[bool, bool]:
    """A UE8M0 scale goes to the MMA unless the other operand's needs the same pass in software anyway."""
    sfa, sfb = problem.sfa, problem.sfb
    if problem.is_nvfp4:
        return True, True  # on other GPUs, by the instruction's twin
    if not (gpu.is_sm12x and sfa and sfb):
        return False, False
    both = sfa.is_ue8m0 and sfb.is_ue8m0
    return both or (sfa.is_ue8m0 and sfa.depth == 32), both or (sfb.is_ue8m0 and sfb.depth == 32)


def uses_wgmma(problem: GemmProblem, gpu: Gpu) -> bool:
    coarse = all(scales is None or scales.depth == 128 for scales in (problem.sfa, problem.sfb))
    return gpu.is_hopper and coarse and problem.b_type != "e2m1" and not problem.a_fp4


def _deepest(plan: GemmTilePlan, gpu: Gpu) -> GemmTilePlan:
    depths = range(plan.stages, MAX_STAGES + 1)
    return replace(plan, stages=depths[bisect(depths, False, key=lambda n: not replace(plan, stages=n).fits(gpu)) - 1])


def tile_candidates(problem: GemmProblem, gpu: Gpu) -> Iterator[GemmTilePlan]:
    """Every plan that can run the problem, each with as many stages as fit."""
    gemm, hardware, wgmma = compiled_part(problem), _hardware_scales(problem, gpu), uses_wgmma(problem, gpu)
    # A float32 scale for each 32 elements takes registers for the product of each MMA.
    fine = any(s and s.depth == 32 and not by_mma for s, by_mma in zip((gemm.sfa, gemm.sfb), hardware, strict=True))
    splits = (1, 2, 3, 4, 5, 6, 8) if problem.has_fixed_k and not problem.invariant else (1,)
    can_stage = problem.aligned and problem.out_type != "f32" and not problem.accumulate
    # A staged box is 64 columns wide, and must not span the gap in a head.
    can_stage &= not problem.heads or replace(problem.heads, gap=0).are_multiples_of(64)
    for ((block_m, block_n), warps), split, paired, staged, blocks_per_sm in product(
        (WGMMA_TILES if wgmma else MMA_TILES).items(), splits, (False, True), (False, True), (1, 2)
    ):
        area = block_m * block_n
        if (
            split > k_blocks(problem)
            or (split > 1 and (paired or staged or area > 128 * 128))
            or (paired and not (wgmma and area >= 64 * 128 and block_m >= block_n))
            or (problem.whole_rows and block_m == 256)  # two strips have no registers for sums over several stages
            or (fine and area > 128 * 96)
            or (staged and (not can_stage or block_n // warps[1] % 64))
            or (blocks_per_sm == 2 and (not wgmma or split < 4 or area > (64 * 96 if block_m == 64 else 128 * 32)))
            # A transposed operand comes in boxes 64 wide, and wgmma reads only whole ones.
            or (problem.a_transposed and block_m % 64)
            or (problem.b_transposed and block_n // (warps[1] if wgmma else 1) % 64)
        ):
            continue
        plan = GemmTilePlan(
            gemm=gemm,
            block_m=block_m,
            block_n=block_n,
            split=split,
            stages=MIN_STAGES,
            warps_m=warps[0],
            warps_n=warps[1],
            wgmma=wgmma,
            hardware_scales=hardware,
            paired=paired,
            staged=staged,
            blocks_per_sm=blocks_per_sm,
        )
        if plan.fits(gpu):
            yield _deepest(plan, gpu)
