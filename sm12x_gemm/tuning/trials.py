"""The problems and plans that calibration times. None of the weights is one of the benchmark's."""

from itertools import zip_longest
from typing import Any

from ..base.formats import ScaleFormat
from ..base.gpus import Gpu
from ..ops.gemm.choice import allowed_plans
from ..ops.gemm.costs import cost
from ..ops.gemm.plan import GemmPlan
from ..ops.gemm.problem import GemmProblem
from ..ops.gemm.stream import GemmStreamPlan

# N and K: from too narrow to fill a card to several waves of blocks, and from 6 K blocks to 96.
WEIGHTS = ((768, 6144), (2560, 5120), (5120, 1024), (6144, 12288), (12288, 3072), (20480, 768))
# Rows, and how many plans are chosen for them. The planner chooses its stream kernels for 6 and 12 rows too.
STREAM_ROWS, TILE_ROWS = {6: 5, 12: 5}, {32: 4, 192: 3, 2048: 2}
MAX_SLOWDOWN = 2  # a plan estimated to take longer than this times the best will never be chosen, so is not timed

# Each of these problems shows a constant that no other does.
OTHER_STREAMS = {
    GemmProblem(6, 12288, 3072, ScaleFormat("packed", 1, 128), ScaleFormat("packed", 1, 32), "e2m1"): 4,
}

# The fit never sees these. They show whether its plans are better.
UNSEEN = tuple(GemmProblem(m, n, k) for n, k in ((1280, 8192), (4608, 4096), (14336, 2048)) for m in (1, 16, 64, 1025))


def label(problem: Any) -> str:
    """A trial's problem in a few words, for progress lines and tables."""
    form = " fp4" if problem.b_type == "e2m1" else ""
    return f"{problem.m} x {problem.n} x {problem.k}{form}"


def _traits(plan: Any) -> tuple[object, ...]:
    """The choices that different constants pay for."""
    if isinstance(plan, GemmStreamPlan):
        return min(plan.split, 3), plan.stages, plan.warps_k, plan.block_n
    return min(plan.split, 3), (plan.staged, plan.paired), plan.block_m, plan.block_n


def _varied(ranked: list[GemmPlan], count: int) -> list[GemmPlan]:
    """The best plan, then the best that differs from it in each trait, and so on. Close rivals would teach little."""
    by_trait: list[dict[object, GemmPlan]] = [{} for _ in _traits(ranked[0])]
    for plan in ranked:
        for best, value in zip(by_trait, _traits(plan), strict=True):
            best.setdefault(value, plan)
    in_turns = (plan for turn in zip_longest(*(best.values() for best in by_trait)) for plan in turn if plan)
    return list(dict.fromkeys(in_turns))[:count]


def _ranked(some: list[GemmPlan], problem: GemmProblem, gpu: Gpu) -> list[GemmPlan]:
    estimates = {plan: cost(plan, problem, gpu) for plan in some}
    most = MAX_SLOWDOWN * min(estimates.values())
    return sorted((plan for plan in estimates if estimates[plan] <= most), key=estimates.__getitem__)


def trials(gpu: Gpu) -> dict[GemmProblem, list[GemmPlan]]:
    """Each problem, and the plans to time on it."""

    def chosen(problem: GemmProblem, count: int, stream: bool) -> list[GemmPlan]:
        return _varied(_ranked(allowed_plans(problem.for_any_m(), gpu, stream), problem, gpu), count)

    found = {problem: chosen(problem, count, True) for problem, count in OTHER_STREAMS.items()}
    for n, k in WEIGHTS:
        found |= {GemmProblem(m, n, k): chosen(GemmProblem(m, n, k), count, True) for m, count in STREAM_ROWS.items()}
        # Compiling takes longer than timing, so each tile kernel is timed at all the numbers of rows that suit it.
        tiles = [plan for m, count in TILE_ROWS.items() for plan in chosen(GemmProblem(m, n, k), count, False)]
        found |= {GemmProblem(m, n, k): _ranked(tiles, GemmProblem(m, n, k), gpu) for m in TILE_ROWS}
    return found
