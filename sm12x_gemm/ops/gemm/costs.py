"""Estimates of a GEMM plan's time, in microseconds. They only have to rank the plans of one problem.

What depends on the card comes from its profile: the bandwidth, the MMA rate and GemmCosts. The constants here
describe the kernels themselves. They were fitted on an H100, and calibration leaves them alone.
"""

from collections.abc import Callable
from math import gcd, hypot

from ...base.gpus import Gpu
from ...base.integers import align, ceil_div
from ...core.costs import estimate
from .cost_constants import GemmCosts
from .plan import GemmPlan, a_block_bytes, b_block_bytes, expected_work, is_regular, k_blocks
from .problem import GemmProblem
from .stream import GemmStreamPlan
from .tile import GemmTilePlan

# The shares of the SMs that clusters of up to 4 blocks, and larger ones, can fill. A cluster lies within one GPC.
MIDDLING_CLUSTER_SHARE, LARGE_CLUSTER_SHARE = 0.88, 0.78
FLOPS_PER_OUTPUT = 256  # in one K block
# The MMAs' time as a share of what the card's attainable rate would take, since that rate includes all other work.
WGMMA_SHARE, MMA_SHARE = 0.79, 0.72
# Reading operands from shared memory takes as long as this many more rows or columns of a warp's tile.
WGMMA_READ_COLUMNS, MMA_READ_COLUMNS = 15.6, 5.8
SCALE_COLUMNS = 0.5  # applying one more weight scale takes as long as this many columns
GRADIENT_SCALES_US = 0.4  # FP8 gradients have a scale for each column, whose loads compete with wgmma's in each strip
DRIFT_FACTOR = 1.035  # over several waves, blocks drift apart and share less of what they load
EPILOGUE_COMMON_SHARE, EPILOGUE_STRIP_SHARE = 0.7, 0.3  # of the time for outputs: paid once, and for each strip
ROOM_MEMORY_US = 8  # a longer read loses no more to blocks that are placed unevenly
SPLIT_MEMORY_US = 40  # a split loses no more to a longer read than to one of this length


def _slowest(*times: float) -> float:
    """A soft maximum: limits that are close add up in part."""
    return sum([time**3 for time in times]) ** (1 / 3)


def _rounds(blocks: int, cluster: int, gpu: Gpu) -> int:
    """How many blocks the busiest SM gets."""
    usable = int(gpu.sms * (1 if cluster <= 2 else MIDDLING_CLUSTER_SHARE if cluster <= 4 else LARGE_CLUSTER_SHARE))
    return ceil_div(blocks, max(1, usable))


def _stream(plan: GemmStreamPlan, problem: GemmProblem, gpu: Gpu, blocks: int, memory: float) -> float:
    costs, each, rows = GemmCosts.of(gpu), _rounds(blocks, plan.split, gpu), plan.block_n // plan.warps_n
    trips = ceil_div(k_blocks(problem), plan.split * plan.warps_k * plan.stages)
    one_trip = costs.stream_trip_us + costs.stream_row_us * plan.stages * (rows + plan.block_m)
    waiting = ceil_div(each, plan.blocks_per_sm) * (costs.stream_wave_us + trips * one_trip)
    adding_up = costs.stream_sum_us * each * plan.warps_k * plan.block_m * plan.block_n
    imbalance = costs.stream_imbalance_share * memory * (each * gpu.sms / blocks - 1)
    imbalance += costs.stream_room_share * min(memory, ROOM_MEMORY_US) * (each < plan.blocks_per_sm)
    last_wave = costs.stream_last_wave_share * memory * plan.blocks_per_sm / each if each > plan.blocks_per_sm else 0
    setting_up = costs.stream_launch_us + costs.stream_cluster_us * (plan.split > 1)
    setting_up += costs.stream_output_us * plan.stages * plan.block_m * rows
    setting_up += costs.stream_stage_us * plan.stages + costs.stream_queue_us * (plan.stages > 1)
    # Unpacking FP4 leaves no idle issue slots to hide the start and end of each tile in.
    setting_up += costs.stream_fp4_warp_us * each * plan.threads / 32 if problem.b_type == "e2m1" else 0
    passes = ceil_div(expected_work(problem)[1], plan.block_m)
    return setting_up + passes * hypot(memory, waiting, adding_up) + imbalance + last_wave


def _tile(plan: GemmTilePlan, problem: GemmProblem, gpu: Gpu, blocks: int, memory: float) -> float:
    costs, each, height = GemmCosts.of(gpu), _rounds(blocks, plan.cluster, gpu), plan.height(expected_work(problem)[1])

    # One K block. Narrow warp tiles read more shared memory for each MMA.
    outputs_per_us, warp_n = gpu.fp8_tflops * 1e6 / gpu.sms / FLOPS_PER_OUTPUT, plan.block_n // plan.warps_n
    strips = ceil_div(height, 16 * plan.warps_m) if plan.wgmma else 1
    if plan.wgmma:
        mma = WGMMA_SHARE * align(height, 64) * plan.block_n / outputs_per_us * (1 + WGMMA_READ_COLUMNS / warp_n)
        one_strip = costs.tile_strip_us + costs.tile_strip_column_us * warp_n
        one_strip += GRADIENT_SCALES_US if problem.grouping == "k_grouped" and problem.sfb else 0
        chain = costs.tile_step_us if plan.run > 1 or problem.whole_rows else strips * one_strip
    else:
        read_share = MMA_READ_COLUMNS * (plan.warps_m / plan.block_m + 1 / warp_n)
        mma = plan.block_m * plan.block_n / outputs_per_us * (MMA_SHARE + read_share)
        mma *= 1 + SCALE_COLUMNS / gcd(warp_n, 128)  # a tile that straddles weight blocks has more scales to apply
        chain = max(costs.tile_step_us, costs.tile_load_us / plan.stages)
    loaded = (height if is_regular(problem) else plan.block_m) * a_block_bytes(problem)
    loaded += plan.block_n * b_block_bytes(problem)
    step = _slowest(mma, chain, loaded / costs.l2_bytes_per_us)
    if plan.wgmma and each > 2 and not plan.paired:
        step *= DRIFT_FACTOR

    outputs = height * plan.block_n
    writing = outputs * (costs.tile_staged_output_us if plan.staged else costs.tile_direct_output_us)
    epilogue = costs.tile_epilogue_us + writing * (EPILOGUE_COMMON_SHARE + EPILOGUE_STRIP_SHARE * strips)
    setting_up = costs.tile_launch_us + costs.tile_pair_us * plan.paired + costs.tile_row_us * plan.block_m
    if plan.split > 1:
        epilogue += costs.split_epilogue_us + costs.split_output_us * outputs
        setting_up += (
            costs.split_memory_share * min(memory, SPLIT_MEMORY_US)
            + costs.split_block_us * plan.split
            + costs.split_wait_us * (plan.blocks_per_sm == 1 or each > 1)
        )
    work = each * (ceil_div(k_blocks(problem), plan.split) * step + epilogue)
    busy_share = min(1, blocks / (each * gpu.sms))
    reading = memory * (1 + costs.tile_idle_share - costs.tile_idle_share * busy_share)
    return setting_up + _slowest(work, reading) + costs.tile_column_us * plan.block_n


@estimate.register
def cost(plan: GemmPlan, problem: GemmProblem, gpu: Gpu) -> float:
    groups, rows = expected_work(problem)
    read = rows if is_regular(problem) else align(rows, plan.block_m)  # tiles load a group's dead rows too
    each_block = problem.n * b_block_bytes(problem) + read * a_block_bytes(problem)
    moved = groups * (k_blocks(problem) * each_block + 2 * rows * problem.n)
    blocks, memory = plan.tiles(problem) * plan.cluster, moved / (gpu.read_gb_s * 1e3)
    kernel_cost: Callable[..., float] = _stream if isinstance(plan, GemmStreamPlan) else _tile
    return kernel_cost(plan, problem, gpu, blocks, memory)
