"""The plans that each half of an expert layer may have. ops/matmul/choice.py chooses among them."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any

from ...base.formats import FEW_TOKENS
from ...base.gpus import Gpu
from ...base.integers import ceil_div
from ...core import planner
from ...core.plan import Plan
from ..matmul import choice
from ..matmul.stream import TRIP_BYTES, WARPS_K
from ..matmul.tile_shapes import in_every_shape
from ..matmul.tokens import token_form
from . import costs  # noqa: F401 (it registers the estimates)
from .plan import CombinePlan, DownByExpertPlan, DownPlan, ExpertStreamPlan, ExpertTilePlan, GateUpPlan, SortPlan
from .problem import MoeProblem, SlotQuantiseProblem

STREAM_TOKENS = (1, 2, 4, 8, FEW_TOKENS)  # the most that a streaming kernel is compiled for
TYPICAL_ROWS = (2, 256, 64, 16, 32, 8, 128, 48, 96)  # that an expert gets on average


def _gate_up_plans(shape: MoeProblem, max_tokens: int) -> Iterator[ExpertStreamPlan]:
    assert shape.activation
    for tiles, warps, trip_bytes, early in product((1, 2), WARPS_K, TRIP_BYTES, (False, True)):
        yield GateUpPlan(
            matrix=shape.multiplied,
            tiles=tiles,
            warps=warps,
            warps_k=warps,
            trip_bytes=trip_bytes,
            early_tokens=early,
            top_k=shape.top_k,
            max_tokens=max_tokens,
            activation=shape.activation,
        )


def _down_plans(shape: MoeProblem, max_tokens: int, gpu: Gpu) -> Iterator[ExpertStreamPlan]:
    slot_warps = sorted({ceil_div(shape.top_k, rounds) for rounds in (1, 2, 4)})
    alike: dict[str, Any] = {"matrix": shape.multiplied, "top_k": shape.top_k, "out_type": shape.matrix.x_type}
    alike["spare_registers"] = 8 * gpu.is_sm12x  # ptxas keeps more in flight there, and would spill
    # Half a line of memory a trip only suits rows that end inside a line.
    for tiles, trip_bytes in product((1, 2, 3), TRIP_BYTES if shape.matrix.row_bytes % 128 else TRIP_BYTES[1:]):
        alike |= {"tiles": tiles, "trip_bytes": trip_bytes}
        for each, warps_k in product(slot_warps, (1, 2)) if tiles < 3 else ():
            yield DownPlan(warps=each * warps_k, warps_k=warps_k, **alike)
        for warps, half_tile in product((4, 8, 10, 12, 16), (False, True)) if max_tokens > 2 else ():
            if tiles == 2 or not half_tile:
                yield DownByExpertPlan(warps=warps, warps_k=1, max_tokens=max_tokens, half_tile=half_tile, **alike)


@lru_cache(maxsize=256)
def stream_plans(shape: MoeProblem, max_tokens: int, gpu: Gpu) -> tuple[ExpertStreamPlan, ...]:
    every = _gate_up_plans(shape, max_tokens) if shape.activation else _down_plans(shape, max_tokens, gpu)
    able = [plan for plan in every if plan.is_sound and shape.matrix.n % (8 * plan.halves) == 0]
    # A first half whose blocks have a single warp took up to 12% longer on an H100, whatever its estimate.
    return tuple([plan for plan in able if plan.warps > 1 or not shape.activation] or able)


@lru_cache(maxsize=256)
def _tile_plans(shape: MoeProblem, gpu: Gpu) -> tuple[Plan, ...]:
    plan = ExpertTilePlan(
        matrix=shape.multiplied,
        whole_scales=shape.whole_scales,
        tokens=token_form(shape.matrix, whole_rows=bool(shape.activation)) if shape.quantised else None,
        activation=shape.activation,
    )
    # Real routing favours some experts, whose weights the shortest tiles would read many times.
    return tuple(each for each in in_every_shape(plan, gpu, shape.invariant) if each.block_m > 8)


@planner.possible.register
def _possible(problem: MoeProblem, gpu: Gpu) -> tuple[Plan, ...]:
    if not problem.streams:
        return _tile_plans(problem.for_any_m(), gpu)
    sizes = (most for most in STREAM_TOKENS if most >= problem.m)
    return tuple(dict.fromkeys(plan for most in sizes for plan in stream_plans(problem.for_any_m(), most, gpu)))


@choice.typical_sizes.register
def _typical_sizes(problem: MoeProblem, gpu: Gpu) -> list[int]:
    many = [max(FEW_TOKENS + 1, ceil_div(rows * problem.experts, problem.top_k)) for rows in TYPICAL_ROWS]
    return list(dict.fromkeys((*(STREAM_TOKENS if problem.streams else ()), *many)))


@choice.helpers.register
def _helpers(plan: ExpertTilePlan, problem: MoeProblem) -> tuple[Plan, ...]:
    """The sum counts towards the second half, and the sort towards the first, unless it quantises."""
    if not problem.activation:
        return (CombinePlan(top_k=problem.top_k, x_type=problem.matrix.x_type),)
    return () if problem.quantised else (SortPlan(top_k=problem.top_k),)


@planner.plan.register
def _quantising_sort(problem: SlotQuantiseProblem, gpu: Gpu) -> SortPlan:
    return SortPlan(top_k=problem.top_k, tokens=problem.tokens, x_type=problem.x_type)


choice.choose_for(MoeProblem)
