"""The estimates of a linear layer's plans, and the cut along K that makes a tile kernel fastest."""

from typing import NamedTuple

from ...base.formats import FEW_TOKENS
from ...base.gpus import Gpu
from ...base.integers import ceil_div
from ...core.costs import estimate
from ..matmul.cost_constants import MatmulCosts
from ..matmul.costs import RingTimes, stream_us
from .plan import LinearStreamPlan, LinearTilePlan
from .problem import LinearProblem

MAX_SPLITS, MAX_PARTS_BYTES = 16, 64_000_000


class Cut(NamedTuple):
    """Each of the last `cut_tiles` tiles is shared by `splits` blocks."""

    whole_tiles: int
    cut_tiles: int = 0
    splits: int = 1

    @property
    def parts(self) -> int:
        return self.cut_tiles * self.splits


def _cuts(plan: LinearTilePlan, problem: LinearProblem, gpu: Gpu) -> list[Cut]:
    """No cut, and those that spread the last wave's tiles over half the card or all of it."""
    (batches, rows), places = plan.batches(problem.m), gpu.sms * plan.blocks_per_sm
    tiles = batches * ceil_div(plan.matrix.n, plan.block_n)
    rest = tiles % places
    if not rest or plan.warps_k > 1 or problem.invariant or problem.m <= FEW_TOKENS:
        return [Cut(tiles)]
    most = min(MAX_SPLITS, plan.k_stages // 2, MAX_PARTS_BYTES // (4 * rest * rows * plan.block_n))
    splits = sorted({min(halves * places // (2 * rest), most) for halves in (1, 2)})
    return [Cut(tiles), *(Cut(tiles - rest, rest, each) for each in splits if each > 1)]


def _times(plan: LinearTilePlan, problem: LinearProblem, gpu: Gpu, cuts: list[Cut]) -> list[float]:
    (batches, rows), places = plan.batches(problem.m), gpu.sms * plan.resident(gpu)
    costs, ring = MatmulCosts.of(gpu), RingTimes(plan, gpu, plan.height_for(rows))

    def waves_us(jobs: int, stages: int) -> float:
        (full, rest), total = divmod(jobs, places), 0.0
        for count, blocks in ((full, places), (rest > 0, rest)):
            total += count and count * (stages * ring.stage_us(blocks, min(batches, blocks)) + ring.job_us)
        return total

    def cut_us(cut: Cut) -> float:
        finish = costs.cut_launch_us + 4e-6 * cut.parts * rows * plan.block_n * costs.cut_megabyte_us
        return cut.parts and waves_us(cut.parts, ceil_div(plan.k_stages, cut.splits)) + finish

    launch = ring.launch_us(min(places, batches * ceil_div(plan.matrix.n, plan.block_n)), batches)
    return [launch + waves_us(cut.whole_tiles, plan.k_stages) + cut_us(cut) for cut in cuts]


def best_cut(plan: LinearTilePlan, problem: LinearProblem, gpu: Gpu) -> Cut:
    cuts = _cuts(plan, problem, gpu)
    return min(zip(_times(plan, problem, gpu, cuts), cuts, strict=True))[1]


@estimate.register
def _tile_us(plan: LinearTilePlan, problem: LinearProblem, gpu: Gpu) -> float:
    return min(_times(plan, problem, gpu, _cuts(plan, problem, gpu)))


@estimate.register
def _stream_us(plan: LinearStreamPlan, problem: LinearProblem, gpu: Gpu) -> float:
    return stream_us(plan, gpu, plan.blocks, 1, problem.m)
