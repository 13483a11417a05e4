"""The problems and plans that calibration times. None of the weights is one of the benchmark's."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from ..base.formats import ScaleFormat
from ..base.gpus import Gpu
from ..core import planner
from ..core.costs import estimate
from ..core.plan import Plan
from ..core.problem import Problem
from ..ops.gemm.choice import allowed_plans
from ..ops.gemm.problem import GemmProblem
from ..ops.gemm.stream import GemmStreamPlan
from ..ops.linear.plan import LinearStreamPlan, LinearTilePlan
from ..ops.linear.problem import LinearProblem
from ..ops.matmul.matrix import Matrix
from ..weights.schemes import SCHEMES

# N and K: from too narrow to fill a card to several waves of blocks, and from 6 K blocks to 96.
WEIGHTS = ((768, 6144), (2560, 5120), (5120, 1024), (6144, 12288), (12288, 3072), (20480, 768))
# Rows, and how many plans are chosen for them. The planner chooses its stream kernels for 6 and 12 rows too.
STREAM_ROWS, TILE_ROWS = {6: 5, 12: 5}, {32: 4, 192: 3, 2048: 2}
MAX_SLOWDOWN = 2  # a plan estimated to take longer than this times the best will never be chosen, so is not timed

# Each of these problems shows a constant that no other does.
OTHER_STREAMS = {
    GemmProblem(6, 12288, 3072, ScaleFormat("packed", 1, 128), ScaleFormat("packed", 1, 32), "e2m1"): 4,
}


def _layer(m: int, n: int, k: int, scheme: str) -> LinearProblem:
    matrix = Matrix(n, k, SCHEMES[scheme].type, SCHEMES[scheme].scales, dense_scales=scheme == "mxfp4")
    return LinearProblem(m, matrix, whole_scales=matrix.could_have_whole_scales)


# `linear` stands for `moe` too, whose kernels share its constants and cannot be timed apart from each other.
LAYERS = (_layer(1, 2560, 5120, "nvfp4"), _layer(1, 12288, 3072, "nvfp4"), _layer(1, 6144, 12288, "fp8"))
LAYER_STREAM_ROWS, LAYER_TILE_ROWS = {4: 3}, {12: 3, 48: 3, 1024: 2}

# The fit never sees these. They show whether its plans are better.
UNSEEN: tuple[Problem, ...] = (
    *(GemmProblem(m, n, k) for n, k in ((1280, 8192), (4608, 4096), (14336, 2048)) for m in (1, 16, 64, 1025)),
    *(_layer(m, 14336, 2048, "nvfp4") for m in (1, 16, 64, 1025)),
)


def label(problem: Any) -> str:
    """A trial's problem in a few words, for progress lines and tables."""
    if isinstance(problem, LinearProblem):
        return f"{problem.m} x {problem.matrix.n} x {problem.matrix.k} {problem.matrix.format.name}"
    form = " fp4" if problem.b_type == "e2m1" else ""
    return f"{problem.m} x {problem.n} x {problem.k}{form}"


def _traits(plan: Any) -> tuple[object, ...]:
    """The choices that different constants pay for."""
    if isinstance(plan, LinearStreamPlan):
        return plan.tiles, plan.warps_k, plan.trip_bytes
    if isinstance(plan, LinearTilePlan):
        return plan.warps_k > 1, plan.tiles, plan.stage_k, plan.wgmma
    if isinstance(plan, GemmStreamPlan):
        return min(plan.split, 3), plan.stages, plan.warps_k, plan.block_n
    return min(plan.split, 3), (plan.staged, plan.paired), plan.block_m, plan.block_n


def _varied(ranked: list[Plan], count: int) -> list[Plan]:
    """The best plan, then the best that differs from it in each trait, and so on. Close rivals would teach little."""
    by_trait: list[dict[object, Plan]] = [{} for _ in _traits(ranked[0])]
    for plan in ranked:
        for best, value in zip(by_trait, _traits(plan), strict=True):
            best.setdefault(value, plan)
    in_turns = (plan for turn in zip_longest(*(best.values() for best in by_trait)) for plan in turn if plan)
    return list(dict.fromkeys(in_turns))[:count]


def _ranked(some: Iterable[Plan], problem: Problem, gpu: Gpu) -> list[Plan]:
    estimates = {plan: estimate(plan, problem, gpu) for plan in some}
    most = MAX_SLOWDOWN * min(estimates.values())
    return sorted((plan for plan in estimates if estimates[plan] <= most), key=estimates.__getitem__)


def _chosen(problem: Any, gpu: Gpu, count: int, stream: bool) -> list[Plan]:
    offered: Iterable[Plan]
    if isinstance(problem, GemmProblem):
        offered = allowed_plans(problem.for_any_m(), gpu, stream)
    else:
        offered = (plan for plan in planner.possible(problem, gpu) if isinstance(plan, LinearStreamPlan) == stream)
    return _varied(_ranked(offered, problem, gpu), count)


def _of_weight(shape: Any, gpu: Gpu, streams: dict[int, int], tiles: dict[int, int]) -> dict[Problem, list[Plan]]:
    at = {m: replace(shape, m=m) for m in (*streams, *tiles)}
    # Compiling takes longer than timing, so each tile kernel is timed at all the numbers of rows that suit it.
    kernels = [plan for m, count in tiles.items() for plan in _chosen(at[m], gpu, count, False)]
    found = {at[m]: _chosen(at[m], gpu, count, True) for m, count in streams.items()}
    return found | {at[m]: _ranked(kernels, at[m], gpu) for m in tiles}


def trials(gpu: Gpu) -> dict[Problem, list[Plan]]:
    """Each problem, and the plans to time on it."""
    found: dict[Problem, list[Plan]] = {each: _chosen(each, gpu, count, True) for each, count in OTHER_STREAMS.items()}
    for n, k in WEIGHTS:
        found |= _of_weight(GemmProblem(1, n, k), gpu, STREAM_ROWS, TILE_ROWS)
    for layer in LAYERS:
        found |= _of_weight(layer, gpu, LAYER_STREAM_ROWS, LAYER_TILE_ROWS)
    return found
