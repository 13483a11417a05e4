"""Estimates the times of tiled plans, in microseconds. They only have to rank the plans of one problem."""

from collections.abc import Sequence
from statistics import fmean

from ...base.gpus import GPUS, Gpu
from ...base.integers import align, ceil_div
from .plan import TilingPlan

# These were fitted on an H100. Work is counted for each weight, in units of one token's mma.sync.
UNIT_US = 0.46e-6
WIDENING, WGMMA = 28, 0.55
READING_A_TOKEN = 0.6  # from shared memory, once for all the tiles of a warp
EPILOGUE_K, STAGE_OVERHEAD_K = 96, 8  # writing a tile, and handing over a stage, take as long as this much of K
STAGE_US = 0.33  # the least that a block takes for one stage
FEW_WARPS, FEW_STAGES = 1.4, 1.08  # how much slower an SM is with under 8 consumers, and a ring of 2


def tile_cost(plan: TilingPlan, matrices: float, likely_rows: Sequence[int], gpu: Gpu) -> float:
    """Each of the matrices meets one of the numbers of tokens in `likely_rows`."""
    matrix, fitted_on = plan.matrix, GPUS["h100"]
    batches = [ceil_div(rows, plan.block_m) for rows in likely_rows]
    height = plan.block_m if plan.wgmma else sum(align(rows, 8) for rows in likely_rows) / sum(batches)
    # Calibration times the FP8 MMA, and not the 16-bit one that these kernels use.
    slowness = (fitted_on.fp8_tflops / fitted_on.sms) / ((gpu.before_calibration or gpu).fp8_tflops / gpu.sms)
    work = WIDENING + height * ((WGMMA if plan.wgmma else slowness) + READING_A_TOKEN / plan.tiles)

    tiles = matrices * fmean(batches) * ceil_div(matrix.n, plan.block_n)
    resident = min(plan.blocks_per_sm, ceil_div(round(tiles), gpu.sms))
    places = gpu.sms * resident
    # The number of an expert layer's tiles is not known, so its last round is half full on average.
    rounds = ceil_div(round(tiles), places) if matrices == 1 else max(1, tiles / places + 0.5)
    one_round = resident * plan.block_n * (matrix.k + EPILOGUE_K) * work * UNIT_US
    one_round *= (FEW_WARPS if resident * plan.warps < 8 else 1) * (FEW_STAGES if plan.stages == 2 else 1)
    computing = rounds * max(one_round, ceil_div(matrix.k, plan.stage_k) * STAGE_US)

    idle_share = 1 - min(1, tiles / (rounds * places))
    reading = matrices * matrix.n * matrix.row_bytes / (gpu.read_gb_s * 1e3) * (1 + 0.5 * idle_share)
    return float((computing**4 + reading**4) ** 0.25 * (1 + STAGE_OVERHEAD_K / plan.stage_k))
