"""The one estimate of time for the kernels of `linear` and `moe`, in microseconds, from a card's profile.

Memory, the tensor cores, the warps' instructions and their waits each set a limit. The estimate is a little above the
highest, since they never overlap perfectly.
"""

from math import ceil, sqrt

from ...base.gpus import Gpu
from .cost_constants import MatmulCosts
from .stream import MatmulStreamPlan
from .tile import MatmulTilePlan

SCHEDULERS = 4  # of an SM, each with its own tensor core
# This share of the warps' own time always counts. Where memory or the tensor cores would hide the rest, the plan with
# less work then wins, which stays right on a card that is faster than its profile.
UNHIDDEN_SHARE = 0.35


def _overlapped(first: float, second: float, third: float = 0) -> float:
    return float((first**3 + second**3 + third**3) ** (1 / 3))


def _strip_us(plan: MatmulStreamPlan | MatmulTilePlan, token_tiles: float, costs: MatmulCosts) -> float:
    """The time of a scheduler for one strip's instructions, with mma.sync or, for no tokens, without the MMAs."""
    matrix = plan.matrix
    if plan.tokens:
        widen = costs.spread_fp4_us * (matrix.bits < plan.tokens.bits)
    elif matrix.format.is_integer:
        widen = costs.widen_integer_us * (1 + (matrix.bits == 8 and matrix.x_type == "bf16") / 2 + matrix.zeros / 8)
        widen += costs.widen_rounded_us * (2 - plan.strided - plan.scales_sums) / 2
    elif matrix.bits == 4:
        widen = costs.widen_fp4_us + costs.widen_neighbours_us * (not plan.strided)
        widen += costs.widen_mxfp4_us * (not matrix.format.has_global_scale)
    else:
        widen = costs.widen_fp8_us * (matrix.bits == 8)
    each = costs.token_mma_us + (costs.token_load_us + costs.token_reorder_us * plan.strided) / plan.tiles
    if plan.tokens:
        each *= plan.tokens.bits / 16
    return widen + token_tiles * (each + costs.token_scale_us * (plan.scales_sums or bool(plan.tokens)))


def _tensor_us(plan: MatmulStreamPlan | MatmulTilePlan, tokens: float, gpu: Gpu) -> float:
    """The time of a tensor core for one strip, at the card's rate."""
    tflops = gpu.fp8_tflops * 8 / plan.tokens.bits if plan.tokens else gpu.bf16_tflops
    return 2 * 16 * 128 * tokens * SCHEDULERS * gpu.sms / (tflops * 1e6)


def _weight_us(plan: MatmulStreamPlan | MatmulTilePlan, gpu: Gpu) -> float:
    """The time to read the weight, or one expert's, from memory."""
    matrix = plan.matrix
    scale_bytes = matrix.block_scale_bytes / 128 / matrix.scales.rows if matrix.scales else 0
    return matrix.n * matrix.k * (matrix.bits / 8 + scale_bytes) / (gpu.read_gb_s * 1e3)


def stream_us(
    plan: MatmulStreamPlan, gpu: Gpu, blocks: float, reads: float, rows: float, experts: float = 0, warp_us: float = 0
) -> float:
    """`blocks` read `reads` weights in all. A warp multiplies `rows` tokens, and takes `experts` experts in turn.

    `warp_us` is further work of the SM for each warp.
    """
    costs, matrix = MatmulCosts.of(gpu), plan.matrix
    in_sm, turns = ceil(blocks / gpu.sms), experts or 1
    strips = plan.trip_bytes / (16 * matrix.bits)  # of each tile, in a trip
    issue = plan.halves / 2 * strips * _strip_us(plan, plan.token_tiles, costs)
    l1 = strips * rows * costs.direct_line_us
    trips = plan.warps / plan.warps_k * ceil(matrix.row_bytes / plan.trip_bytes) * turns
    tensor = plan.tiles * strips * _tensor_us(plan, 8 * plan.token_tiles, gpu) * costs.ring_mma_share
    each_trip = _overlapped(issue, tensor) / SCHEDULERS + l1
    busy = in_sm * (trips * each_trip + plan.warps * (costs.direct_warp_us + warp_us))

    later_share = costs.direct_overlap_share if plan.overlaps else 1
    trip = issue * costs.direct_alone_share + (not plan.early_tokens) * plan.trip_bytes / 64 * costs.direct_token_us
    turn = plan.trips * trip + costs.direct_trip_us * (1 + (plan.trips - 1) * later_share)
    block = costs.direct_wave_us + plan.warps_k * costs.direct_sum_us + ceil(turns) * turn
    waits = ceil(in_sm / plan.blocks_per_sm) * (block + ceil(experts) * costs.direct_expert_us)

    memory = reads * _weight_us(plan, gpu) * (1 + costs.direct_long_trip_share * (plan.trip_bytes > 128))
    memory *= 1 + costs.direct_zero_share * matrix.zeros * 128 / matrix.scale_depth
    # Nothing overlaps the loads of the first trip, or the work on the last.
    ends = costs.direct_fill_share * min(memory, busy) / (plan.trips * turns * ceil(in_sm / plan.blocks_per_sm))
    ends += costs.direct_whole_sm_us * (plan.blocks_per_sm == 1)
    return costs.direct_launch_us + ends + _overlapped(memory, busy, waits) + UNHIDDEN_SHARE * _overlapped(busy, waits)


class RingTimes:
    """The times of a tile kernel's stages and jobs, for batches that its main loop multiplies as `height` tokens."""

    def __init__(self, plan: MatmulTilePlan, gpu: Gpu, height: float, gathers: bool = False) -> None:
        costs, matrix = MatmulCosts.of(gpu), plan.matrix
        self._plan, self._sms, self._costs = plan, gpu.sms, costs
        strips = plan.tiles * plan.stage_k / plan.warps_k / 128  # of a warp, in a stage
        self._tensor = strips * _tensor_us(plan, height, gpu)
        if plan.wgmma:
            self._tensor *= costs.ring_wgmma_share
            scaling = costs.token_scale_us * height / 8 * (plan.core == "scaling_wgmma")
            widen_share = costs.ring_wgmma_widen_share + costs.ring_wgmma_integer_share * matrix.format.is_integer
            issue = strips * (_strip_us(plan, 0, costs) * widen_share + scaling)
            wait = strips * (costs.ring_fp8_wait_us if plan.tokens else costs.ring_wgmma_wait_us)
            wait += self._tensor * bool(scaling)
        else:
            self._tensor *= costs.ring_mma_share
            issue, wait = strips * _strip_us(plan, height / 8, costs), costs.ring_scale_wait_us * matrix.scales_sums
            # With one tile of tokens, a warp has too little else to do while it loads each tile's scales for the vote.
            votes = plan.tiles if plan.block_m == 8 else 1
            wait += costs.ring_vote_us * votes * (matrix.format.name == "mxfp4" and not plan.tokens)
        issue *= 1 + costs.ring_crowding_share / (1 + plan.spare_registers / 16)
        self._issue = issue + costs.ring_stage_us
        self._alone = costs.ring_wait_us + wait + issue * costs.ring_alone_share

        # Wide copies are fewer, but each goes to L2, so they cost as much as one for each 128 values.
        copies = ceil(plan.stage_k / 128) if plan.wide_scales else plan.scale_copies
        scale_copies = plan.block_n / plan.scale_span * copies
        each_token = (costs.ring_copy_us + costs.ring_gather_us * gathers) * plan.token_bits / 16
        scale_copies += matrix.zeros * scale_copies + matrix.is_ragged * plan.block_n * plan.stage_k / 16
        self._copies = scale_copies * costs.ring_row_us + plan.stage_k / 128 * height * each_token
        row_bytes = plan.stage_k * matrix.bits / 8
        self._copies += plan.block_n * row_bytes / 256 * costs.ring_copy_us
        self._memory = _weight_us(plan, gpu) * plan.block_n / matrix.n * min(1, plan.stage_k / matrix.k)
        # Memory is slower for a stage that takes less than 256 bytes from each of many long rows.
        is_shallow = row_bytes < 256 and matrix.row_bytes > 512
        self._memory *= 1 + costs.ring_shallow_share * is_shallow * plan.block_n * plan.blocks_per_sm / 256
        self._memory *= 1 + costs.ring_half_line_share * (row_bytes < 128)
        self._memory *= 1 + costs.ring_one_stage_share * (plan.k_stages == 1)
        self._memory *= 1 + costs.ring_narrow_share * (plan.warps_k > 1 and matrix.bits == 4)

        each_output = costs.ring_output_us + costs.ring_sum_us * (plan.warps_k - 1)
        # One block's results partly overlap the other's main loop.
        self.job_us = costs.ring_job_us + plan.block_n * height * each_output * sqrt(plan.blocks_per_sm)

    def _work_and_loads(self, blocks: float, batches: float) -> tuple[float, float]:
        in_sm = ceil(blocks / self._sms)
        warps = in_sm * self._plan.warps / SCHEDULERS
        work = _overlapped(warps * self._issue, warps * self._tensor, self._alone)
        return work, _overlapped(blocks / batches * self._memory, in_sm * self._copies)

    def stage_us(self, blocks: float, batches: float) -> float:
        """The time of a stage while `blocks` run at once, and `batches` of them read the same weights."""
        work, loads = self._work_and_loads(blocks, batches)
        issue = ceil(blocks / self._sms) * self._plan.warps / SCHEDULERS * self._issue
        refill = (self._costs.ring_load_us + work) / self._plan.stages
        return _overlapped(work, loads, refill) + UNHIDDEN_SHARE * _overlapped(issue, self._alone)

    def launch_us(self, blocks: float, batches: float) -> float:
        """Nothing overlaps the loads of the first stage, or the work on the last."""
        return self._costs.ring_launch_us + self._costs.ring_fill_share * min(self._work_and_loads(blocks, batches))
