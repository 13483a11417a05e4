"""The plans of an expert block. Those of its halves are `moe`'s, with the shared expert fitted in beside the others."""

from dataclasses import fields, replace
from functools import lru_cache

from ...base.formats import FEW_TOKENS
from ...base.gpus import Gpu
from ...base.integers import ceil_div
from ...core import planner
from ...core.plan import Plan
from ..matmul import choice
from ..matmul.matrix import Matrix
from ..matmul.stream import TRIP_BYTES, MatmulStreamPlan
from ..moe.choice import STREAM_TOKENS, stream_plans
from ..moe.plan import CombinePlan, DownByExpertPlan, DownPlan, ExpertStreamPlan
from . import costs  # noqa: F401 (it registers the estimates)
from .plan import BlockGateUpPlan, ChoosePlan, RouterPlan
from .problem import BlockHalfProblem, ChooseProblem, CombineProblem, RouterProblem

ROUTER_TOKENS = (1, 4, FEW_TOKENS)  # the numbers of tokens that a router has kernels for
LEAST_ROUTER_BLOCKS = 128  # on a small card, several such blocks in an SM beat one that is larger
MOST_ROUTER_TOKENS = 2  # in a block. With 4, a block of 16 tokens took 2 to 5 us longer on an H100
MOST_SHARED_WARPS = 8


def _router_plan(problem: RouterProblem, m: int, gpu: Gpu) -> RouterPlan:
    """A block gets more cells until the blocks fit the card at once, in the shape that loads the fewest bytes."""
    plan = RouterPlan(hidden=problem.hidden, x_type=problem.x_type, weight_type=problem.weight_type, norm=problem.norm)
    while ceil_div(problem.experts, plan.rows) * ceil_div(m, plan.tokens) > max(gpu.sms, LEAST_ROUTER_BLOCKS) or (
        m == FEW_TOKENS and plan.tokens == 1  # this plan also serves all larger batches
    ):
        options = [replace(plan, rows=2 * plan.rows), replace(plan, tokens=2 * plan.tokens)]
        options = [each for each in options if each.fits and each.tokens <= min(m, MOST_ROUTER_TOKENS)]
        if not options:
            break
        plan = min(options, key=lambda each: each.rows + 1.5 * each.tokens)
    return plan


@planner.plan.register
def _router(problem: RouterProblem, gpu: Gpu) -> RouterPlan:
    m = FEW_TOKENS if problem.invariant else min(problem.m, FEW_TOKENS)
    return _router_plan(problem, next(most for most in ROUTER_TOKENS if most >= m), gpu)


@planner.all_plans.register
def _routers(problem: RouterProblem, gpu: Gpu) -> tuple[Plan, ...]:
    return tuple(dict.fromkeys(_router(replace(problem, m=m), gpu) for m in ROUTER_TOKENS))


@planner.plan.register
def _choose(problem: ChooseProblem, gpu: Gpu) -> ChoosePlan:
    return ChoosePlan(choice=problem.choice)


@planner.plan.register
def _combine(problem: CombineProblem, gpu: Gpu) -> CombinePlan:
    return CombinePlan(top_k=problem.top_k, x_type=problem.x_type, adds_shared=True)


def _beside(plan: ExpertStreamPlan, matrix: Matrix, tiles: int, warps: int, early: bool = False) -> MatmulStreamPlan:
    """The shared expert's product, with the longest trips that need no more registers than the others have."""
    every = [
        MatmulStreamPlan(
            matrix=matrix,
            tiles=tiles,
            warps=warps,
            warps_k=warps,
            trip_bytes=trip_bytes,
            early_tokens=early,
            spare_registers=plan.spare_registers,
        )
        for trip_bytes in TRIP_BYTES
        if trip_bytes == min(TRIP_BYTES) or trip_bytes * warps <= matrix.row_bytes
    ]
    return next((each for each in reversed(every) if each.registers <= plan.registers), every[0])


def _with_shared_warps(plan: DownPlan, matrix: Matrix) -> DownPlan:
    """So many further warps share the shared expert's K that each has about as many bytes as any other warp."""
    is_by_expert = isinstance(plan, DownByExpertPlan)
    slots = plan.top_k * (plan.max_tokens // 2 if is_by_expert else 1)
    others = max(ceil_div(slots * plan.warps_k, plan.warps) * plan.matrix.row_bytes // plan.warps_k, plan.trip_bytes)
    parts = min(max(1, round(matrix.row_bytes / others)), MOST_SHARED_WARPS)
    further = parts * (ceil_div(plan.max_tokens, 8) if is_by_expert else 1)
    shared = _beside(plan, replace(matrix, x_type="bf16"), plan.tiles, parts)
    return replace(plan, warps=plan.warps + further, shared=shared, shared_warps=further)


def _is_tight(plan: ExpertStreamPlan) -> bool:
    """Whether ptxas would spill once the block's code is added."""
    matrix = plan.matrix
    has_room = not isinstance(plan, DownPlan) or (matrix.format.has_global_scale and plan.trip_bytes == max(TRIP_BYTES))
    return matrix.bits == 4 and (matrix.row_bytes % plan.trip_bytes > 0 or not has_room)


def _has_short_rows(plan: ExpertStreamPlan) -> bool:
    """Such a second half took half as long again on an H100 if it made two trips where one would do."""
    return isinstance(plan, DownByExpertPlan) and plan.matrix.bits == 8 and plan.matrix.row_bytes == max(TRIP_BYTES)


def _is_tight_on_sm12x(plan: ExpertStreamPlan) -> bool:
    """There ptxas keeps more in flight, unless the plan already has its tokens early or makes only one trip."""
    return not (plan.early_tokens or _has_short_rows(plan))


def _for_block(plan: ExpertStreamPlan, shape: BlockHalfProblem, gpu: Gpu) -> ExpertStreamPlan:
    plan = replace(plan, spare_registers=8 * (_is_tight(plan) + (gpu.is_sm12x and _is_tight_on_sm12x(plan))))
    if isinstance(plan, DownPlan):
        return _with_shared_warps(plan, shape.shared) if shape.shared else plan
    assert shape.choice
    if shape.shared:
        plan = replace(plan, shared=_beside(plan, shape.shared, 1, plan.warps, early=True))
    own = {field.name: getattr(plan, field.name) for field in fields(plan)}
    return BlockGateUpPlan(**own, choice=shape.choice)


@lru_cache(maxsize=256)
def _half_plans(shape: BlockHalfProblem, max_tokens: int, gpu: Gpu) -> tuple[Plan, ...]:
    plain = (plan for plan in stream_plans(shape, max_tokens, gpu) if not (_has_short_rows(plan) and plan.trips > 1))
    # The shared expert has whole tiles.
    every = (_for_block(plan, shape, gpu) for plan in plain if plan.halves % 2 == 0 or not shape.shared)
    return tuple(plan for plan in every if plan.fits and plan.smem_bytes <= gpu.smem_bytes)


@planner.possible.register
def _possible(problem: BlockHalfProblem, gpu: Gpu) -> tuple[Plan, ...]:
    sizes = (most for most in STREAM_TOKENS if most >= problem.m)
    return tuple(dict.fromkeys(plan for most in sizes for plan in _half_plans(problem.for_any_m(), most, gpu)))


@choice.typical_sizes.register
def _typical_sizes(problem: BlockHalfProblem, gpu: Gpu) -> tuple[int, ...]:
    return STREAM_TOKENS
