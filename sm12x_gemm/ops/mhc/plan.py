"""Plans of the two hyper-connection kernels."""

from dataclasses import dataclass, replace
from typing import ClassVar

from ...base.gpus import Gpu
from ...base.integers import ceil_div
from ...core import planner
from ...core.parameters import F32, I32, I64, POINTER, Struct
from ...core.plan import Plan
from .problem import MAX_TOKENS, OUTPUTS, MhcProblem

STEP_TOKENS = 8  # that a warp takes at once
WARP_COLUMNS = 32
PART_WIDTH = 32  # the floats that each slice leaves for a token
WARPS_PER_SM = 8  # that the weights in registers leave room for

_ROWS = Struct(data=POINTER, token_stride=I64, stream_stride=I64)


@dataclass(frozen=True, kw_only=True)
class ProjectPlan(Plan):
    template: ClassVar[str] = "mhc/mhc_project.cu"
    parameters: ClassVar[Struct] = Struct(
        **dict.fromkeys(("x", "residual", "mixed"), _ROWS),
        **dict.fromkeys(("post", "comb", "fn", "parts"), POINTER),
        **dict.fromkeys(("post_stride", "comb_stride", "fn_stride"), I64),
        tokens=I32,
    )

    hidden: int
    outputs: int
    post: bool
    warps: int

    @property
    def slices(self) -> int:
        return self.hidden // (WARP_COLUMNS * self.warps)

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def smem_bytes(self) -> int:
        return 2 * self.warps * STEP_TOKENS * (PART_WIDTH + 4) * 4 if self.outputs else 0

    def walkers(self, tokens: int, sms: int) -> int:
        """How many blocks share the tokens of each slice. With weights to load, all of them are resident at once."""
        steps = ceil_div(tokens, STEP_TOKENS)
        return max(1, min(steps, sms * (WARPS_PER_SM // self.warps) // self.slices)) if self.outputs else steps


@dataclass(frozen=True, kw_only=True)
class GatePlan(Plan):
    template: ClassVar[str] = "mhc/mhc_gate.cu"
    parameters: ClassVar[Struct] = Struct(
        **dict.fromkeys(("residual", "layer_input"), _ROWS),
        **dict.fromkeys(("parts", "scale", "base", "norm_weight", "post", "comb"), POINTER),
        **dict.fromkeys(("rms_eps", "pre_eps", "sinkhorn_eps", "post_multiplier", "norm_eps"), F32),
        **dict.fromkeys(("tokens", "slices", "sinkhorn_repeat"), I32),
    )

    hidden: int
    outputs: int

    @property
    def summing_warps(self) -> int:
        """Enough for a thread to hold its share of a token in registers: 16 columns, or 32 past 8192."""
        return min(16, ceil_div(self.hidden, 32 * 16))

    @property
    def threads(self) -> int:
        return 32 * (self.summing_warps + 1)

    @property
    def smem_bytes(self) -> int:
        return self.summing_warps * (PART_WIDTH + 1) * 4


def _project_plans(problem: MhcProblem) -> tuple[ProjectPlan, ...]:
    """The projection's plans, from the one with the most slices to the one with the fewest."""
    fitting = [warps for warps in (2, 4, 8) if problem.hidden % (WARP_COLUMNS * warps) == 0]
    outputs, post = OUTPUTS[problem.step], "post" in problem.step
    return tuple(ProjectPlan(hidden=problem.hidden, outputs=outputs, post=post, warps=warps) for warps in fitting)


@planner.plan.register
def _default_plan(problem: MhcProblem, gpu: Gpu) -> ProjectPlan:
    """Narrow slices spread few tokens over the SMs. Wide ones leave fewer parts to add up."""
    every = _project_plans(problem)
    has_few_blocks = ceil_div(problem.m, STEP_TOKENS) * every[-1].slices < gpu.sms
    return every[0] if has_few_blocks and not problem.invariant else every[-1]


@planner.possible.register
def _possible(problem: MhcProblem, gpu: Gpu) -> tuple[ProjectPlan, ...]:
    return (_default_plan(problem, gpu),) if problem.invariant else _project_plans(problem)


@planner.all_plans.register
def _all_plans(problem: MhcProblem, gpu: Gpu) -> tuple[Plan, ...]:
    projections = dict.fromkeys(_default_plan(replace(problem, m=tokens), gpu) for tokens in (1, MAX_TOKENS))
    outputs = OUTPUTS[problem.step]
    return (*projections, GatePlan(hidden=problem.hidden, outputs=outputs)) if outputs else (*projections,)
