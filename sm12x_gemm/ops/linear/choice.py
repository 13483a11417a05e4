"""Chooses the plan of a linear layer whose tokens stay in 16 bits."""

from dataclasses import replace
from functools import lru_cache
from itertools import product

from ...base.formats import FEW_TOKENS
from ...base.gpus import Gpu
from ...base.integers import ceil_div
from ...core import planner
from ...core.plan import Plan
from ..matmul.costs import tile_cost
from ..matmul.plan import TRIP_BYTES, WARPS_K, in_every_tile_shape, neighbours
from .plan import LinearStreamPlan, LinearTilePlan
from .problem import LinearProblem

# The numbers of tokens whose best tiles are built. They serve all others too.
TYPICAL_TOKENS = (16, 32, 64, 128, 256, 512, 4096)
LONG_ROW_BYTES = 2048
SM12X_SPARE_REGISTERS = 32  # ptxas keeps more in flight there than on Hopper, and would spill


@lru_cache(maxsize=256)
def _stream_plans(shape: LinearProblem, token_tiles: int, gpu: Gpu) -> tuple[LinearStreamPlan, ...]:
    alike = (token_tiles, shape.out_type, SM12X_SPARE_REGISTERS if gpu.is_sm12x else 0)
    every = (
        LinearStreamPlan(shape.matrix, tiles, warps_n * warps_k, warps_k, trip_bytes, False, overlaps, *alike)
        for tiles, warps_n, warps_k, trip_bytes, overlaps in product(
            (1, 2), (1, 2, 4), (*WARPS_K, 6, 12), TRIP_BYTES, (False, True)
        )
        if tiles <= warps_k and warps_n * warps_k <= 16
    )
    return tuple(plan for plan in every if plan.is_sound)


@lru_cache(maxsize=256)
def _stream_plan(shape: LinearProblem, token_tiles: int, gpu: Gpu) -> LinearStreamPlan:
    """As many warps share K as the card can hold at once, since a second wave of blocks waits for memory anew."""
    matrix = shape.matrix
    # With 16 tokens, reading them takes longer than reading the weights, unless two tiles share that.
    tiles = 2 if token_tiles > 1 and matrix.n >= 0.9 * 32 * gpu.sms else 1

    is_short = matrix.row_bytes <= 512  # then even trips of 64 bytes beat a warp that has whole rows to itself
    most_warps_in_an_sm = 32 if token_tiles == 1 and matrix.row_bytes <= 2 * LONG_ROW_BYTES else 16

    def merit(plan: LinearStreamPlan) -> tuple[float, ...]:
        blocks = ceil_div(matrix.n, plan.block_n)
        is_one_wave = blocks <= gpu.sms * min(plan.blocks_per_sm, most_warps_in_an_sm // plan.warps)
        most_rows_in_an_sm = ceil_div(blocks, gpu.sms) * plan.block_n
        # FP4 takes twice as long to widen as the same bytes of FP8, so its long trips need more to hide that.
        has_many_trips = matrix.row_bytes >= (4 if matrix.bits == 4 else 1.7) * 256 * plan.warps_k
        if matrix.bits == 8:
            gains_by_overlap = plan.trips > 2 and plan.trip_bytes <= 128
        else:
            gains_by_overlap = plan.trips > 1 and plan.tiles == 2
        return (
            plan.wastes_little,
            plan.tiles == tiles,
            is_short and is_one_wave and plan.warps_k > 1,
            plan.trip_bytes >= 128,
            is_one_wave,
            min(plan.warps_k, 16 // plan.tiles) if is_one_wave else -abs(plan.trips - 4),
            -most_rows_in_an_sm,
            (plan.trip_bytes == 256) == (token_tiles == 1 and (plan.warps_k == 1 or has_many_trips)),
            plan.overlaps == gains_by_overlap,
            -abs(plan.warps - 8),
        )

    return max(_stream_plans(shape, token_tiles, gpu), key=merit)


def _streams(problem: LinearProblem, gpu: Gpu) -> bool:
    """From 9 tokens, tiles are faster for FP4 where rows are short and there are enough for every SM."""
    matrix = problem.matrix
    suits_tiles = matrix.bits == 4 and matrix.n >= 0.8 * 64 * gpu.sms and matrix.row_bytes < LONG_ROW_BYTES
    return problem.streams and not (problem.m > 8 and suits_tiles)


@lru_cache(maxsize=256)
def _tile_plans(shape: LinearProblem, gpu: Gpu) -> tuple[LinearTilePlan, ...]:
    any_shape = LinearTilePlan(
        shape.matrix, shape.whole_scales, 0, 0, 0, 0, 0, out_type=shape.out_type, aligned=shape.aligned
    )
    return tuple(in_every_tile_shape(any_shape, gpu, shape.invariant))


def _fastest_first(tile_plans: tuple[LinearTilePlan, ...], m: int, gpu: Gpu) -> list[LinearTilePlan]:
    return sorted(tile_plans, key=lambda plan: tile_cost(plan, 1, [m], gpu))


@lru_cache(maxsize=256)
def _built_tile_plans(shape: LinearProblem, gpu: Gpu) -> tuple[LinearTilePlan, ...]:
    return tuple(dict.fromkeys(_fastest_first(_tile_plans(shape, gpu), m, gpu)[0] for m in TYPICAL_TOKENS))


@planner.plan.register
def _default_plan(problem: LinearProblem, gpu: Gpu) -> Plan:
    gpu = planner.figures_for(problem, gpu)
    if _streams(problem, gpu):
        return _stream_plan(problem.for_any_m(), ceil_div(problem.m, 8), gpu)
    return _fastest_first(_built_tile_plans(problem.for_any_m(), gpu), problem.m, gpu)[0]


@planner.all_plans.register
def _all_plans(problem: LinearProblem, gpu: Gpu) -> tuple[Plan, ...]:
    gpu = planner.figures_for(problem, gpu)
    few = (_default_plan(replace(problem, m=m), gpu) for m in (1, FEW_TOKENS))
    return tuple(dict.fromkeys((*few, *(() if problem.only_few else _built_tile_plans(problem.for_any_m(), gpu)))))


@planner.possible.register
def _possible(problem: LinearProblem, gpu: Gpu) -> tuple[Plan, ...]:
    streaming = _stream_plans(problem.for_any_m(), ceil_div(problem.m, 8), gpu) if problem.streams else ()
    return (*streaming, *_tile_plans(problem.for_any_m(), gpu))


@planner.candidates.register
def _candidates(problem: LinearProblem, gpu: Gpu) -> tuple[Plan, ...]:
    """The default, and its likeliest rivals."""
    shape, token_tiles = problem.for_any_m(), ceil_div(problem.m, 8)
    found: list[Plan] = [_default_plan(problem, gpu)]
    if problem.streams:
        found += neighbours(_stream_plan(shape, token_tiles, gpu), _stream_plans(shape, token_tiles, gpu))
    found += _fastest_first(_tile_plans(shape, gpu), problem.m, gpu)[: 2 if problem.streams else 5]
    return tuple(dict.fromkeys(found))
