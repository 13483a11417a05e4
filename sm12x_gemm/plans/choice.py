"""Chooses a GEMM's plan. Each weight shape has a short menu, so that every M is served by a few kernels."""

from dataclasses import replace
from functools import lru_cache

from ..gpus import Gpu
from ..problems import GemmProblem
from .gemm import GemmPlan, expected_work, is_contiguous
from .stream import StreamPlan, stream_candidates, stream_cost
from .tile import TilePlan, tile_candidates, tile_cost

# A menu has the best plan for each of these row counts.
STREAM_ROWS = (8, 16)
TILE_ROWS = (32, 64, 128, 256, 1024, 4096)


def cost(plan: GemmPlan, problem: GemmProblem, gpu: Gpu) -> float:
    if isinstance(plan, StreamPlan):
        return stream_cost(plan, problem, gpu)
    assert isinstance(plan, TilePlan)
    return tile_cost(plan, problem, gpu)


def can_stream(problem: GemmProblem) -> bool:
    # The stream kernel's order of summing follows its plan, and its plan follows M.
    return not problem.b_transposed and not problem.invariant


def streams(problem: GemmProblem) -> bool:
    return problem.k == 0 or (can_stream(problem) and expected_work(problem)[1] <= STREAM_ROWS[-1])


@lru_cache(maxsize=256)
def every_plan(shape: GemmProblem, gpu: Gpu, stream: bool) -> tuple[GemmPlan, ...]:
    return tuple(stream_candidates(shape, gpu) if stream else tile_candidates(shape, gpu))


def shape_of(problem: GemmProblem) -> GemmProblem:
    return replace(problem, m=0, alignment=128)


@lru_cache(maxsize=1024)
def menu(shape: GemmProblem, gpu: Gpu, stream: bool) -> tuple[GemmPlan, ...]:
    if stream and is_contiguous(shape):
        typical = [replace(shape, m=8 * shape.alignment, groups=max(shape.groups, 16))]
    else:
        # Seen from here, a contiguous layout is a masked one with the same rows.
        grouping = "masked" if is_contiguous(shape) else shape.grouping
        typical = [replace(shape, m=rows, grouping=grouping) for rows in (STREAM_ROWS if stream else TILE_ROWS)]
    plans = every_plan(shape, gpu, stream)
    return tuple(dict.fromkeys(min(plans, key=lambda plan: cost(plan, problem, gpu)) for problem in typical))


def gemm_plan(problem: GemmProblem, gpu: Gpu) -> GemmPlan:
    return min(menu(shape_of(problem), gpu, streams(problem)), key=lambda plan: cost(plan, problem, gpu))


def gemm_plans(problem: GemmProblem, gpu: Gpu) -> tuple[GemmPlan, ...]:
    kinds = [True] if problem.k == 0 else [True, False] if can_stream(problem) else [False]
    return tuple(plan for stream in kinds for plan in menu(shape_of(problem), gpu, stream))


def gemm_candidates(problem: GemmProblem, gpu: Gpu) -> tuple[GemmPlan, ...]:
    """The default, and the likeliest rivals from each kernel."""
    plans = [gemm_plan(problem, gpu)]
    rows = expected_work(problem)[1]
    for stream, count, suits in ((True, 8, can_stream(problem) and rows <= 32), (False, 8, problem.k > 0)):
        if suits:
            rivals = every_plan(shape_of(problem), gpu, stream)
            plans += sorted(rivals, key=lambda plan: cost(plan, problem, gpu))[:count]
    return tuple(dict.fromkeys(plans))
