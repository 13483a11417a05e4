"""Chooses the plan of each half of an expert layer."""

from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import sqrt
from statistics import NormalDist

from ...base.formats import FEW_TOKENS
from ...base.gpus import Gpu
from ...base.integers import ceil_div
from ...core import planner
from ...core.plan import Plan
from ..matmul.costs import tile_cost
from ..matmul.plan import TRIP_BYTES, WARPS_K, StreamingPlan, in_every_tile_shape, neighbours
from .plan import CombinePlan, DownByExpertPlan, DownPlan, ExpertTilePlan, GateUpPlan, SortPlan
from .problem import MoeProblem

# A streaming plan is built for each range of tokens. These are the ranges' ends, and the numbers that are planned for.
STREAM_TOKENS = {1: 1, 2: 2, 4: 4, 8: 6, FEW_TOKENS: FEW_TOKENS}
# A tiled plan is built for each of these average numbers of tokens that an expert gets. They serve all others too.
TYPICAL_ROWS = (2, 16, 32, 48, 64, 256)
# So many streaming warps in an SM keep memory busy. More only add to the work of starting and of adding up.
BUSY_WARPS = 16
SPREAD = NormalDist().quantiles(24)


def _live_experts(problem: MoeProblem) -> float:
    """How many are chosen, if all are equally likely."""
    return float(problem.experts * (1 - (1 - min(1, problem.top_k / problem.experts)) ** max(1, problem.m)))


def _rounded_up(problem: MoeProblem) -> MoeProblem:
    return replace(problem, m=next(tokens for tokens in STREAM_TOKENS if tokens >= problem.m))


@lru_cache(maxsize=256)
def _stream_plans(problem: MoeProblem) -> tuple[StreamingPlan, ...]:
    matrix, top_k, activation, either = problem.matrix, problem.top_k, problem.activation, (False, True)
    every: list[StreamingPlan]
    if activation:
        every = [
            GateUpPlan(matrix, tiles, warps, warps, trip_bytes, early, False, 1, top_k, activation, problem.m)
            for tiles, warps, trip_bytes, early in product((1, 2), WARPS_K, TRIP_BYTES, either)
        ]
    else:
        slot_warps = sorted({ceil_div(top_k, rounds) for rounds in (1, 2, 4)})
        every = [
            DownPlan(matrix, tiles, each * warps_k, warps_k, trip_bytes, False, False, 1, top_k, prefetches)
            for tiles, each, warps_k, trip_bytes, prefetches in product((1, 2), slot_warps, (1, 2), TRIP_BYTES, either)
        ]
        every += [
            DownByExpertPlan(matrix, tiles, warps, 1, trip_bytes, False, False, 1, top_k, False, problem.m)
            for tiles, warps, trip_bytes in product((1, 2), (4, 8, 16), TRIP_BYTES)
            if problem.m > 2
        ]
    return tuple(plan for plan in every if plan.is_sound)


def _gate_up_merit(plan: StreamingPlan, problem: MoeProblem, gpu: Gpu) -> tuple[float, ...]:
    matrix, is_alone = plan.matrix, problem.m == 1
    room = BUSY_WARPS * gpu.sms / (_live_experts(problem) * matrix.n / 16)  # warps for each tile of rows
    tiles = 1 if is_alone and room >= 4 else 2
    # Long rows need several warps however many the blocks are, or the last blocks run alone for long.
    most_warps = max(room * tiles, 4 if is_alone or matrix.row_bytes > 2048 else 2)
    takes_several_waves = 0.75 * plan.warps > room * tiles
    has_long_trips = tiles == 1 or (takes_several_waves and not is_alone)
    trip_bytes = 256 if has_long_trips and matrix.row_bytes >= 1.5 * 256 * plan.warps else 128
    token_registers = plan.trip_bytes // matrix.bits
    return (
        plan.wastes_little,
        plan.tiles == tiles,
        plan.warps if plan.warps <= most_warps else -plan.warps,
        -abs(plan.trip_bytes - trip_bytes),
        plan.early_tokens == (is_alone and token_registers <= 32),
    )


def _down_merit(plan: DownPlan, problem: MoeProblem, gpu: Gpu) -> tuple[float, ...]:
    matrix, is_short = plan.matrix, problem.m <= 2
    room = BUSY_WARPS * gpu.sms / (problem.m * matrix.n / 16)
    if is_short:
        # All slots go side by side, so that their weights arrive while the first half still runs.
        tiles = 1 if 1.5 * room >= problem.top_k else 2
        most_warps, trip_bytes = max(1.5 * room * tiles, problem.top_k), 128
    else:
        tiles = 2
        most_warps = max(room * tiles, 2 if matrix.bits == 4 else ceil_div(problem.top_k, 2))
        trip_bytes = 256 if matrix.row_bytes >= 512 and most_warps < problem.top_k else 128
    return (
        plan.wastes_little,
        plan.tiles == tiles,
        -abs(plan.trip_bytes - trip_bytes),
        is_short or plan.warps_k == 1,
        plan.warps if plan.warps <= most_warps else -plan.warps,
        -plan.warps_k,
        plan.prefetches == (is_short and matrix.bits > 4),
    )


def _down_by_expert_merit(plan: StreamingPlan, gpu: Gpu) -> tuple[float, ...]:
    """A warp has 4 KB in flight, and an SM 16 warps or more."""
    matrix = plan.matrix
    return (
        plan.wastes_little,
        plan.trip_bytes,
        plan.tiles == (1 if plan.trip_bytes == 256 else 2),
        plan.warps == (16 if matrix.n // (16 * plan.tiles) <= gpu.sms else 8),
    )


@lru_cache(maxsize=256)
def _stream_plan(problem: MoeProblem, gpu: Gpu) -> StreamingPlan:
    typical = replace(problem, m=STREAM_TOKENS[problem.m])

    # With few columns, blocks that serve all tokens would leave most SMs idle.
    by_expert = not problem.activation and problem.m > 4 and problem.matrix.n // 16 >= gpu.sms / 2

    def merit(plan: StreamingPlan) -> tuple[float, ...]:
        if isinstance(plan, DownByExpertPlan):
            return _down_by_expert_merit(plan, gpu)
        return _down_merit(plan, typical, gpu) if isinstance(plan, DownPlan) else _gate_up_merit(plan, typical, gpu)

    return max((plan for plan in _stream_plans(problem) if isinstance(plan, DownByExpertPlan) == by_expert), key=merit)


@lru_cache(maxsize=256)
def _tile_plans(shape: MoeProblem, gpu: Gpu) -> tuple[ExpertTilePlan, ...]:
    any_shape = ExpertTilePlan(shape.matrix, shape.whole_scales, 0, 0, 0, 0, 0, activation=shape.activation)
    return tuple(in_every_tile_shape(any_shape, gpu, shape.invariant))


def _fastest_first(tile_plans: tuple[ExpertTilePlan, ...], problem: MoeProblem, gpu: Gpu) -> list[ExpertTilePlan]:
    live = _live_experts(problem)
    mean = problem.m * problem.top_k / live
    likely_rows = [max(1, round(mean + deviations * sqrt(mean))) for deviations in SPREAD]
    return sorted(tile_plans, key=lambda plan: tile_cost(plan, live, likely_rows, gpu))


@lru_cache(maxsize=256)
def _built_tile_plans(shape: MoeProblem, gpu: Gpu) -> tuple[ExpertTilePlan, ...]:
    typical = [replace(shape, m=ceil_div(rows * shape.experts, shape.top_k)) for rows in TYPICAL_ROWS]
    return tuple(dict.fromkeys(_fastest_first(_tile_plans(shape, gpu), each, gpu)[0] for each in typical))


@planner.plan.register
def _default_plan(problem: MoeProblem, gpu: Gpu) -> Plan:
    gpu = planner.figures_for(problem, gpu)
    if problem.streams:
        return _stream_plan(_rounded_up(problem), gpu)
    return _fastest_first(_built_tile_plans(problem.for_any_m(), gpu), problem, gpu)[0]


@planner.all_plans.register
def _all_plans(problem: MoeProblem, gpu: Gpu) -> tuple[Plan, ...]:
    """The sort counts towards the first half, and the weighted sum towards the second."""
    shape, gpu = problem.for_any_m(), planner.figures_for(problem, gpu)
    few = [_stream_plan(replace(shape, m=m), gpu) for m in STREAM_TOKENS if shape.streams]
    extra = SortPlan(shape.top_k) if shape.activation else CombinePlan(shape.top_k, shape.matrix.x_type)
    return tuple(dict.fromkeys((*few, *_built_tile_plans(shape, gpu), extra)))


@planner.possible.register
def _possible(problem: MoeProblem, gpu: Gpu) -> tuple[Plan, ...]:
    if not problem.streams:
        return _tile_plans(problem.for_any_m(), gpu)
    # A kernel that is built for more tokens also serves fewer.
    offered = (plan for m in STREAM_TOKENS if m >= problem.m for plan in _stream_plans(replace(problem, m=m)))
    return tuple(dict.fromkeys(offered))


@planner.candidates.register
def _candidates(problem: MoeProblem, gpu: Gpu) -> tuple[Plan, ...]:
    """The default, and its likeliest rivals."""
    if problem.streams:
        return tuple(neighbours(_stream_plan(_rounded_up(problem), gpu), _stream_plans(_rounded_up(problem))))
    rivals = _fastest_first(_tile_plans(problem.for_any_m(), gpu), problem, gpu)
    return tuple(dict.fromkeys((_default_plan(problem, gpu), *rivals[:5])))
