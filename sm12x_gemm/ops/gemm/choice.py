"""Chooses a GEMM's plan. Each weight shape gets a few kernels, which serve every M between them."""

from dataclasses import replace
from functools import lru_cache

from ...base.gpus import Gpu
from ...core import planner
from ...core.plan import Plan
from .costs import cost
from .padding import PaddingPlan
from .plan import GemmPlan, expected_work, is_contiguous
from .problem import GemmProblem
from .stream import stream_candidates
from .tile import tile_candidates, uses_wgmma

# For one weight shape and scale layout. Finer choices are worth compiling only where the estimates are the card's own.
MAX_KERNELS, MAX_FITTED_KERNELS = 8, 10
# Row counts, and how much they matter: most steps decode a few dozen rows, and the rest are full prefill chunks.
ROW_COUNT_WEIGHTS = {16: 3, 32: 3, 64: 3, 128: 4, 4096: 8}
ROW_COUNT_WEIGHTS |= dict.fromkeys((96, 192, 256, 384, 512, 640, 1024, 2500), 1)
ROW_COUNT_WEIGHTS[1100] = 2  # just past a round number, where the tiles that suit it take one more wave
WORTH_A_KERNEL = 0.99  # one more kernel must cut the weighted loss to this share


def can_stream(problem: GemmProblem) -> bool:
    # The stream kernel's order of summing follows its plan, and its plan follows M.
    return not problem.needs_tiles and not problem.invariant


def stream_rows(problem: GemmProblem, gpu: Gpu) -> tuple[int, ...]:
    """The heights of a problem's stream kernels. Hopper emulates their FP8 MMA, so wgmma takes over sooner."""
    return () if not can_stream(problem) else (8,) if uses_wgmma(problem, gpu) else (8, 16)


def only_streams(problem: GemmProblem) -> bool:
    return problem.k == 0


def streams(problem: GemmProblem, gpu: Gpu) -> bool:
    return only_streams(problem) or expected_work(problem)[1] <= max(stream_rows(problem, gpu), default=0)


@lru_cache(maxsize=256)
def every_plan(shape: GemmProblem, gpu: Gpu, stream: bool) -> tuple[GemmPlan, ...]:
    return tuple(stream_candidates(shape, gpu) if stream else tile_candidates(shape, gpu))


def allowed_plans(shape: GemmProblem, gpu: Gpu, stream: bool) -> list[GemmPlan]:
    return [plan for plan in every_plan(shape, gpu, stream) if plan.cluster <= gpu.max_cluster]


def rank(plan: GemmPlan, problem: GemmProblem, gpu: Gpu) -> float:
    """A plan's score, of which the lowest wins. Clusters are reported to be slow on SM12x, so they get a handicap."""
    time = cost(plan, problem, gpu)
    return time / planner.WORTHWHILE if plan.cluster > 1 and gpu.is_sm12x else time


def _choose_covering_plans(costs: list[list[float]], most: int) -> list[int]:
    """The indices of at most `most` plans that lose least against all, given each plan's cost at each row count."""
    best = [min(column) for column in zip(*costs, strict=True)]
    weights = ROW_COUNT_WEIGHTS.values()
    # The power makes one large loss count for more than several small ones, which keeps cliffs out.
    losses = [[w * (c / b) ** 3 for w, c, b in zip(weights, each, best, strict=True)] for each in costs]
    chosen = sorted({min(range(len(costs)), key=lambda i: costs[i][at]) for at in range(len(best))})

    def loss(some: list[int]) -> float:
        return sum(map(min, zip(*[losses[i] for i in some], strict=True)))

    while len(chosen) > 1:
        fewer = min(([i for i in chosen if i != dropped] for dropped in chosen), key=loss)
        if len(chosen) <= most and loss(chosen) < WORTH_A_KERNEL * loss(fewer):
            break
        chosen = fewer
    return chosen


@lru_cache(maxsize=1024)
def plans_for_shape(shape: GemmProblem, gpu: Gpu, stream: bool) -> tuple[GemmPlan, ...]:
    """The stream kernels, or the tile kernels, that serve a weight by default."""
    every, heights = allowed_plans(shape, gpu, stream), stream_rows(shape, gpu)
    if not stream:
        # For this choice, a contiguous layout counts as a batch of equal groups.
        regular = replace(shape, grouping="batched") if is_contiguous(shape) else shape
        typical = [replace(regular, m=rows) for rows in ROW_COUNT_WEIGHTS]
        costs = [[rank(plan, problem, gpu) for problem in typical] for plan in every]
        most = MAX_FITTED_KERNELS if gpu.is_calibrated or gpu.is_hopper else MAX_KERNELS
        return tuple(every[i] for i in _choose_covering_plans(costs, most - len(heights)))
    if is_contiguous(shape):
        typical = [replace(shape, m=8 * shape.alignment, groups=max(shape.groups, 16))]
    else:
        typical = [replace(shape, m=rows * 3 // 4) for rows in heights or (8,)]
    return tuple(dict.fromkeys(min(every, key=lambda plan: rank(plan, problem, gpu)) for problem in typical))


@planner.plan.register
def _default_plan(problem: GemmProblem, gpu: Gpu) -> GemmPlan:
    gpu = planner.figures_for(problem, gpu)
    choices = plans_for_shape(problem.for_any_m(), gpu, streams(problem, gpu))
    return min(choices, key=lambda plan: rank(plan, problem, gpu))


@planner.all_plans.register
def _all_plans(problem: GemmProblem, gpu: Gpu) -> tuple[Plan, ...]:
    """A contiguous layout's padding is zeroed by default, so that kernel counts too, whatever a manifest lists."""
    gpu = planner.figures_for(problem, gpu)
    kinds = [True] if only_streams(problem) else [True, False] if can_stream(problem) else [False]
    plans = [plan for stream in kinds for plan in plans_for_shape(problem.for_any_m(), gpu, stream)]
    return (*plans, PaddingPlan()) if is_contiguous(problem) else tuple(plans)


@planner.possible.register
def _possible(problem: GemmProblem, gpu: Gpu) -> tuple[GemmPlan, ...]:
    shape = problem.for_any_m()
    return (*every_plan(shape, gpu, True), *every_plan(shape, gpu, False))


@planner.candidates.register
def _candidates(problem: GemmProblem, gpu: Gpu) -> tuple[GemmPlan, ...]:
    """The default, and the likeliest rivals from each kernel."""
    found = [_default_plan(problem, gpu)]
    rows = expected_work(problem)[1]
    for stream, suits in ((True, can_stream(problem) and rows <= 16), (False, not only_streams(problem))):
        if suits:
            rivals = allowed_plans(problem.for_any_m(), gpu, stream)
            found += sorted(rivals, key=lambda plan: cost(plan, problem, gpu))[:8]
    return tuple(dict.fromkeys(found))
