"""The plans that a linear layer on 16-bit tokens may have. ops/matmul/choice.py chooses among them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product

from ...base.gpus import Gpu
from ...base.integers import ceil_div
from ...core import planner
from ...core.plan import Plan
from ..matmul import choice
from ..matmul.stream import SM12X_SPARE_REGISTERS, TRIP_BYTES, WARPS_K
from ..matmul.tile_shapes import in_every_shape, with_each_ring
from . import costs  # noqa: F401 (it registers the estimates)
from .plan import LinearStreamPlan, LinearTilePlan
from .problem import LinearProblem

TYPICAL_ROWS = (1, 16, 4096, 32, 64, 8, 256, 128, 48, 104, 512, 1024)
# Tiles for each warp, warps across the rows and warps along K, where warps share K. Such tiles are narrow enough to
# fill the card without a cut.
NARROW_SHAPES = (
    (1, 1, 8),
    (2, 1, 8),
    (3, 1, 8),
    (1, 2, 8),
    (1, 3, 4),
    (2, 2, 4),
    (3, 2, 4),
    (1, 4, 4),
    (2, 3, 4),
    (1, 6, 2),
    (2, 4, 2),
    (3, 4, 2),
)


@lru_cache(maxsize=256)
def stream_plans(
    shape: LinearProblem, token_tiles: int, gpu: Gpu, idle_warps: bool = False
) -> tuple[LinearStreamPlan, ...]:
    every = (
        LinearStreamPlan(
            matrix=shape.matrix,
            tiles=tiles,
            warps=warps_n * warps_k,
            warps_k=warps_k,
            trip_bytes=trip_bytes,
            overlaps=overlaps,
            token_tiles=token_tiles,
            spare_registers=SM12X_SPARE_REGISTERS * gpu.is_sm12x,
            out_type=shape.out_type,
            activation=shape.activation,
        )
        for tiles, warps_n, warps_k, trip_bytes, overlaps in product(
            (1, 2), (1, 2, 4), (*WARPS_K, 6, 12), TRIP_BYTES, (False, True)
        )
        if tiles <= warps_k and warps_n * warps_k <= 16 and (trip_bytes > 64 or shape.matrix.row_bytes < 1024)
    )
    if gpu.is_sm12x:  # with its registers, blocks of two warps with two tiles took up to a third longer on an H100
        every = (plan for plan in every if (plan.tiles, plan.warps) != (2, 2))
    return tuple(plan for plan in every if plan.is_sound or (idle_warps and plan.fits and plan.trips == 1))


def _narrow_plans(plan: LinearTilePlan, gpu: Gpu) -> Iterator[LinearTilePlan]:
    for block_m, (tiles, warps_n, warps_k) in product((8, 16, 32, 48, 64, 96), NARROW_SHAPES):
        strided = plan.matrix.gains_by_strided_pairs(tiles, block_m // 8)
        shaped = replace(plan, block_m=block_m, tiles=tiles, warps_n=warps_n, warps_k=warps_k, strided=strided)
        yield from with_each_ring(shaped, gpu)


@lru_cache(maxsize=256)
def _tile_plans(shape: LinearProblem, gpu: Gpu) -> tuple[LinearTilePlan, ...]:
    plan = LinearTilePlan(
        matrix=shape.matrix,
        whole_scales=shape.whole_scales,
        out_type=shape.out_type,
        aligned=shape.aligned,
        activation=shape.activation,
    )
    return *in_every_shape(plan, gpu, shape.invariant), *(() if shape.invariant else _narrow_plans(plan, gpu))


@planner.possible.register
def _possible(problem: LinearProblem, gpu: Gpu) -> tuple[Plan, ...]:
    shape = problem.for_any_m()
    heights = range(ceil_div(problem.m, 8), 3) if problem.streams else ()
    return *(plan for height in heights for plan in stream_plans(shape, height, gpu)), *_tile_plans(shape, gpu)


@choice.typical_sizes.register
def _typical_sizes(problem: LinearProblem, gpu: Gpu) -> list[int]:
    most = problem.most_rows(gpu)
    return list(dict.fromkeys(min(rows, most) for rows in TYPICAL_ROWS))


@choice.helpers.register
def _helpers(plan: LinearTilePlan, problem: LinearProblem) -> tuple[Plan, ...]:
    return (plan.finish,) if plan.warps_k == 1 and not problem.invariant else ()


choice.choose_for(LinearProblem)
