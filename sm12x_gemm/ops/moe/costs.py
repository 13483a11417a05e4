"""The estimates of the plans of an expert layer's halves, for tokens that choose their experts at random."""

from functools import lru_cache
from math import ceil, prod, sqrt
from statistics import NormalDist, fmean

from ...base.gpus import Gpu
from ...base.integers import ceil_div
from ...core.costs import estimate
from ..matmul.cost_constants import MatmulCosts
from ..matmul.costs import RingTimes, stream_us
from .plan import DownByExpertPlan, DownPlan, ExpertTilePlan, GateUpPlan
from .problem import MoeProblem

UNEVEN_SHARE = 0.15  # of the time, where an SM holds one block. It is fitted to an H100
FEW_ROWS = 40  # for each expert. With more, a first half no longer waits for memory
FEWEST_ROWS = 8  # likewise. With more, a tile needs many rows of a weight to repay its tokens
_QUANTILES = tuple(NormalDist().inv_cdf((at + 0.5) / 12) for at in range(12))


def _used(problem: MoeProblem) -> float:
    """How many experts get a token."""
    return problem.experts * (1 - max(0, 1 - problem.top_k / problem.experts) ** problem.m)


@lru_cache(maxsize=1024)
def _batches(mean_rows: float, heights: tuple[int, ...]) -> tuple[float, float]:
    """The mean number of an expert's batches, and the mean height that they are multiplied at."""
    sizes = [max(1, round(mean_rows + each * sqrt(max(0, mean_rows - 1)))) for each in _QUANTILES]
    counts = [ceil_div(rows, heights[-1]) for rows in sizes]
    padded = [
        count * next(height for height in heights if height * count >= rows)
        for rows, count in zip(sizes, counts, strict=True)
    ]
    return fmean(counts), sum(padded) / sum(counts)


def _shape_factor(plan: ExpertTilePlan, problem: MoeProblem, gpu: Gpu) -> float:
    """What some shapes of a tile took more on an H100 than their instructions and bytes explain."""
    costs = MatmulCosts.of(gpu)
    if plan.tokens:
        return 1 + costs.ring_fp8_tile_share * (plan.wgmma and plan.tiles == 1)
    is_first, is_few, is_fewest = bool(plan.activation), problem.rows <= FEW_ROWS, problem.rows <= FEWEST_ROWS
    needs_warps = plan.wgmma or (plan.matrix.bits == 4 and not is_fewest)  # to keep up with memory
    is_wide = plan.block_n * plan.blocks_per_sm >= (256 if needs_warps else 192)
    # Small jobs gained nothing where their scales came in narrow copies, or within the shared memory of SM12x.
    prefers_small_jobs = is_fewest and plan.wide_scales and gpu.is_hopper
    shares = (
        costs.ring_large_job_share * (prefers_small_jobs and plan.block_n > 64),
        costs.ring_first_wide_share * (is_first and is_few and is_wide),
        costs.ring_first_tiles_share * (is_first and is_few and plan.tiles == 2 and gpu.is_hopper),
        costs.ring_first_short_share * (is_first and not is_few and plan.stage_k == 64),
    )
    return prod(1 + share for share in shares)


@estimate.register
def _tile_us(plan: ExpertTilePlan, problem: MoeProblem, gpu: Gpu) -> float:
    used, places = _used(problem), gpu.sms * plan.blocks_per_sm
    batches, height = _batches(problem.m * problem.top_k / used, plan.heights)
    ring = RingTimes(plan, gpu, height, gathers=bool(plan.activation))
    jobs = used * batches * ceil_div(plan.matrix.n, plan.block_n)
    # The number of jobs varies from call to call, so the last wave is half full on average.
    waves = max(1, jobs / places + 0.5)
    blocks = max(1, jobs / waves)
    job = plan.k_stages * ring.stage_us(blocks, batches) + ring.job_us
    return ring.launch_us(blocks, batches) + waves * job * _shape_factor(plan, problem, gpu)


@estimate.register
def _gate_up_us(plan: GateUpPlan, problem: MoeProblem, gpu: Gpu) -> float:
    used, slots = _used(problem), problem.m * problem.top_k
    searches = ceil_div(plan.max_tokens * plan.top_k, 32) * (plan.max_tokens > 1) * slots / used
    costs, reads = MatmulCosts.of(gpu), used + plan.shared_reads
    blocks = reads * plan.matrix.n / (16 * plan.tiles)
    streaming_us = stream_us(plan, gpu, blocks, reads, slots / used, 1, searches * costs.direct_search_us)
    streaming_us *= 1 + costs.direct_skew_share * plan.trips * (plan.matrix.row_bytes % 128 > 0)
    return streaming_us + (problem.m > 1) * plan.trips * costs.direct_tail_us


def _unevenness(plan: DownPlan, problem: MoeProblem, gpu: Gpu) -> float:
    """The shared expert's warps end at other times than the rest, and a block that follows must wait for both."""
    is_followed = plan.blocks(problem.m) > gpu.sms * plan.blocks_per_sm
    return 1 + UNEVEN_SHARE / plan.blocks_per_sm if plan.shared and is_followed else 1


def _second_half_us(plan: DownPlan, problem: MoeProblem, gpu: Gpu, reads: float, rows: float, turns: float) -> float:
    """The first wave asks for weights before the first half has ended. More than a line of each row gains nothing."""
    blocks = plan.blocks(problem.m)
    lines = plan.trips * ceil_div(plan.trip_bytes, 128) * ceil(turns) * ceil_div(blocks, gpu.sms * plan.blocks_per_sm)
    head_start = MatmulCosts.of(gpu).direct_head_start_share / lines
    return stream_us(plan, gpu, blocks, reads, rows, turns) * _unevenness(plan, problem, gpu) / (1 + head_start)


@estimate.register
def _down_us(plan: DownPlan, problem: MoeProblem, gpu: Gpu) -> float:
    used = _used(problem)
    reads = used + (problem.m * problem.top_k - used) * MatmulCosts.of(gpu).direct_repeat_share
    turns = plan.top_k * plan.warps_k / plan.routed_warps
    reads += plan.shared_reads * (1 + (problem.m - 1) * MatmulCosts.of(gpu).direct_repeat_share)
    return _second_half_us(plan, problem, gpu, reads, 1, turns)


@estimate.register
def _down_by_expert_us(plan: DownByExpertPlan, problem: MoeProblem, gpu: Gpu) -> float:
    used, listing_us = _used(problem), MatmulCosts.of(gpu).direct_batches_us
    rows, reads = problem.m * problem.top_k / used, used + plan.shared_reads
    return listing_us + _second_half_us(plan, problem, gpu, reads, rows, used / plan.routed_warps)
