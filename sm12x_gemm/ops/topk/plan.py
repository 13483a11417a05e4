"""Plans of top-k."""

from dataclasses import dataclass
from typing import ClassVar

from ...base.gpus import Gpu
from ...core import planner
from ...core.parameters import I32, I64, POINTER, Struct
from ...core.plan import Plan
from .problem import TopkProblem

HELD_PER_THREAD = 32  # scores


@dataclass(frozen=True, kw_only=True)
class TopkPlan(Plan):
    template: ClassVar[str] = "topk/topk.cu"
    parameters: ClassVar[Struct] = Struct(
        **dict.fromkeys(("scores", "lengths", "starts", "out"), POINTER),
        **dict.fromkeys(("scores_stride", "lengths_stride", "starts_stride", "out_stride"), I64),
        **dict.fromkeys(("rows", "width", "k"), I32),
    )

    warps: int
    blocks: int  # that share a row

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def cluster(self) -> int:
        return self.blocks

    @property
    def capacity(self) -> int:
        """The longest row that is read only once."""
        return self.blocks * self.threads * HELD_PER_THREAD

    @property
    def smem_bytes(self) -> int:
        return 3 * (16 * self.threads + 32) + 5 * 4 * self.warps


@planner.possible.register
def _possible(problem: TopkProblem, gpu: Gpu) -> tuple[TopkPlan, ...]:
    return tuple(TopkPlan(warps=warps, blocks=blocks) for warps in (16, 32) for blocks in (1, 2, 4, 8))


@planner.all_plans.register
def _all_plans(problem: TopkProblem, gpu: Gpu) -> tuple[TopkPlan, ...]:
    large = [TopkPlan(warps=32, blocks=blocks) for blocks in (1, 2, 4, 8) if blocks <= gpu.max_cluster]
    return TopkPlan(warps=16, blocks=1), *large


@planner.plan.register
def _default_plan(problem: TopkProblem, gpu: Gpu) -> TopkPlan:
    """The fewest threads that hold a row in registers, as far as SMs are idle. Lengths may be far below the width."""
    fitting = [plan for plan in _all_plans(problem, gpu) if plan.blocks == 1 or plan.blocks * problem.m <= gpu.sms]
    return next((plan for plan in fitting if plan.capacity >= problem.width), fitting[-1])
