"""Plans of the prenorm GEMM."""

from dataclasses import dataclass, replace
from typing import ClassVar

from ...base.gpus import Gpu
from ...base.integers import align, ceil_div
from ...core import planner
from ...core.parameters import I32, I64, POINTER, Struct
from ...core.plan import Plan
from .problem import PrenormProblem


@dataclass(frozen=True, kw_only=True)
class PrenormPlan(Plan):
    template: ClassVar[str] = "prenorm/prenorm.cu"
    parameters: ClassVar[Struct] = Struct(
        **dict.fromkeys(("a", "b", "d", "squares"), POINTER),
        **dict.fromkeys(("a_stride", "b_stride", "d_slice", "d_row", "squares_slice"), I64),
        m=I32,
        slices=I32,
    )

    n: int
    k: int
    block_m: int
    warps_m: int
    warps_k: int
    split: int
    stages: int

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_k

    @property
    def cluster(self) -> int:
        return self.split

    @property
    def smem_bytes(self) -> int:
        return self.warps_k * self.block_m * (align(self.n, 8) + 8) * 4


@planner.all_plans.register
def _all_plans(problem: PrenormProblem, gpu: Gpu) -> tuple[PrenormPlan, ...]:
    """Three plans, from the one that makes the most blocks of a problem to the one that reads b the least often."""
    short = PrenormPlan(n=problem.n, k=problem.k, block_m=16, warps_m=1, warps_k=8, split=1, stages=2)
    clustered = replace(short, split=8 if gpu.max_cluster >= 8 else 1)
    if problem.n <= 32:
        return clustered, short, replace(short, block_m=64, warps_m=2, stages=1)
    return clustered, short, replace(short, block_m=64, warps_m=4, warps_k=2)


@planner.plan.register
def _default_plan(problem: PrenormProblem, gpu: Gpu) -> PrenormPlan:
    clustered, short, tall = _all_plans(problem, gpu)
    if problem.m > 32 and ceil_div(problem.m, tall.block_m) * problem.splits >= 0.7 * gpu.sms:
        return tall
    few_blocks = ceil_div(problem.m, short.block_m) * problem.splits * 4 <= gpu.sms
    return clustered if few_blocks and problem.k >= 2048 * problem.splits else short
