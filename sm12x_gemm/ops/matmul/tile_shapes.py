"""The shapes and rings that a tile kernel may have on a card."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import TypeVar

from ...base.gpus import Gpu
from .tile import BRIEF_SMEM_BYTES, HEIGHTS, WAITING_BYTES, MatmulTilePlan

MAX_STAGES = 8
# Tiles for each warp, consumer warps and blocks in an SM.
WARP_SHAPES = ((1, 4, 1), (2, 4, 1), (1, 4, 2), (2, 4, 2), (1, 8, 1), (2, 8, 1), (1, 12, 1), (1, 16, 1))

_Plan = TypeVar("_Plan", bound=MatmulTilePlan)


def _stage_depths(plan: MatmulTilePlan, room: int) -> tuple[int, ...]:
    if plan.core in ("scaling_wgmma", "block_scaled_mma"):
        return (128,)
    if plan.warps_k > 1:
        return 64 * plan.warps_k, 128 * plan.warps_k
    if plan.block_m <= 32:
        return 128, 256, 512
    # Beside more than 64 tokens, several stages of 64 values took 4% to 9% longer on an H100 than two of 128.
    needs_no_64 = plan.wgmma or (plan.block_m > 64 and 2 * replace(plan, stage_k=128).stage_bytes <= room)
    return (128, 256) if needs_no_64 else (64, 128, 256)


def _most_stages(plan: MatmulTilePlan) -> int:
    """Beside few tokens, a ring that fills shared memory took up to 15% longer on an H200 than a shallow one."""
    shallow = BRIEF_SMEM_BYTES // plan.blocks_per_sm // plan.stage_bytes
    if plan.block_m > 16:
        return MAX_STAGES
    if plan.is_brief:
        return shallow
    if plan.wide_scales:
        return max(shallow, 3 if plan.warps_k > 1 else 2)
    # Other scales of single rows come through L1, of which a deep ring leaves little.
    needs_l1 = plan.scale_span == 1 and (plan.warps_k > 1 or plan.matrix.format.name == "mxfp4")
    return shallow if needs_l1 else MAX_STAGES


def with_each_ring(plan: _Plan, gpu: Gpu) -> Iterator[_Plan]:
    """The plan with each depth of a stage that suits it, and as many stages as fit the card."""
    if plan.spare_registers < 0 or not plan.suits_producers:
        return
    room = gpu.block_smem_bytes(plan.blocks_per_sm) - WAITING_BYTES - plan.exchange_bytes
    for stage_k in _stage_depths(plan, room):
        deep = replace(plan, stage_k=stage_k)
        deep = replace(deep, stages=min(MAX_STAGES, _most_stages(deep), room // deep.stage_bytes))
        sums_fit = deep.warps_k == 1 or deep.warps * deep.tiles * min(32, deep.block_m) * 64 <= deep.smem_bytes * 3 // 4
        # A warp that overlaps stages holds two at once, so the producers need a third to fill.
        fewest = 3 if stage_k >= 1024 or deep.overlaps_stages else 2
        if deep.stages >= fewest and sums_fit and (stage_k < 2 * plan.matrix.k or stage_k <= 128):
            yield deep


def in_every_shape(plan: _Plan, gpu: Gpu, invariant: bool) -> Iterator[_Plan]:
    """The plan in each shape whose warps have rows of their own. With `invariant`, all give a token the same bits."""
    matrix = plan.matrix
    scales_stages = matrix.type in ("e4m3", "int4", "int8") and matrix.scale_depth == 128
    suits_wgmma = gpu.is_hopper and (scales_stages or not (plan.tokens or matrix.scales_sums))
    # Hopper only emulates the FP8 mma.sync.
    cores = (suits_wgmma,) if plan.tokens else (False, True) if suits_wgmma and not invariant else (False,)
    for block_m, (tiles, warps_n, blocks_per_sm), wgmma in product(HEIGHTS, WARP_SHAPES, cores):
        # With mma.sync, many tokens need warps that share a scheduler, and tiles that share each load of tokens.
        takes_many = len(cores) == 1 and tiles > 1 and warps_n * blocks_per_sm > 4
        most = 256 if wgmma else 128 if takes_many else 32
        if block_m > most or (plan.tokens and block_m not in range(16, 129, 16)):
            continue
        strided = not (wgmma or invariant or plan.tokens) and matrix.gains_by_strided_pairs(tiles, block_m // 8)
        shaped = replace(plan, block_m=block_m, tiles=tiles, warps_n=warps_n, blocks_per_sm=blocks_per_sm)
        if not (shaped.exchange_bytes and (tiles, warps_n) != (2, 8)):
            yield from with_each_ring(replace(shaped, wgmma=wgmma, strided=strided), gpu)
