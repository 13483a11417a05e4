"""Plans of sparse attention, and how many blocks share a row's keys."""

from dataclasses import dataclass, replace
from typing import ClassVar

from ...base.gpus import Gpu
from ...base.integers import ceil_div
from ...core import planner
from ...core.parameters import F32, I32, I64, POINTER, U32, Struct
from ...core.plan import Plan
from .problem import VALUE_DIM, AttentionProblem, Layout, stored_bytes

TILE_KEYS = 32
MAX_SPLITS, SPLITS_PER_LANE = 64, 8
MAX_SPLIT_BLOCKS_PER_SM = 3  # which bounds the scratch memory
# The start of a block, and the merge, take about as long as this many tiles on an H100.
START_TILES, MERGE_TILES = 4, 2
# With more, the merge crowds the SMs, and a kernel that starts before it ends is spread unevenly over them.
MERGE_BLOCKS_PER_SM = 4
RESERVED_SMEM_BYTES = 1024  # CUDA keeps this much for each block
# By a block's heads: how many blocks an SM's registers hold.
BLOCKS_PER_SM = {8: 4, 16: 3, 32: 2}

_CACHE = Struct(
    **dict.fromkeys(("pages", "indices", "lengths"), POINTER),
    **dict.fromkeys(("page_stride", "row_stride", "indices_request", "indices_query", "lengths_stride"), I64),
    **dict.fromkeys(("slots", "page_rows", "page_multiplier", "page_shift"), U32),
    width=I32,
)
_TABLE = Struct(pages=POINTER, requests=POINTER, pages_stride=I64, requests_stride=I64, height=U32, width=U32)
_RESULTS = Struct(
    **dict.fromkeys(("out", "lse", "max_logits", "sink"), POINTER),
    **dict.fromkeys(("out_request", "out_query", "out_head", "sink_stride"), I64),
    queries=I32,
    heads=I32,
    unit=F32,
)


@dataclass(frozen=True, kw_only=True)
class AttentionPlan(Plan):
    template: ClassVar[str] = "attention/attention.cu"
    parameters: ClassVar[Struct] = Struct(
        first=_CACHE,
        second=_CACHE,
        results=_RESULTS,
        q=POINTER,
        **dict.fromkeys(("q_request", "q_query", "q_head"), I64),
        **dict.fromkeys(("split_softmax", "split_sums"), POINTER),
        **dict.fromkeys(("units", "head_blocks", "splits"), U32),
        scale=F32,
        table=_TABLE,
        tails=POINTER,
        tails_request=I64,
        tails_head=I64,
    )

    layout: Layout
    dim: int
    alignment: int
    heads: int  # of a block
    stages: int
    blocks_per_sm: int
    logical: bool = False

    @property
    def key_bytes(self) -> int:
        """Those that lie together. V4 keeps a key's scales at the end of its page."""
        return stored_bytes(self.layout, self.dim) - 8 * (self.layout == "v4")

    @property
    def threads(self) -> int:
        return 128

    @property
    def most_in_sm(self) -> int | None:
        """Overlapping its predecessor, as it does in an engine with logical indices, a launch would spread unevenly."""
        return self.blocks_per_sm if self.logical or self.blocks_per_sm == 1 else None

    @property
    def smem_bytes(self) -> int:
        tile = TILE_KEYS * (self.key_bytes | 16)
        sources = 8 * TILE_KEYS * (2 if self.layout == "v4" else 1) + 16
        exchange = self.heads * (5 * 4 * TILE_KEYS + 20)
        parked_queries = 8192 + (4096 if self.dim > VALUE_DIM else 16) if self.heads == 32 else 32
        return self.stages * tile + 8 * sources + exchange + parked_queries + 576


@dataclass(frozen=True, kw_only=True)
class MergePlan(Plan):
    template: ClassVar[str] = "attention/attention_merge.cu"
    parameters: ClassVar[Struct] = Struct(
        results=_RESULTS,
        **dict.fromkeys(("split_softmax", "split_sums"), POINTER),
        **dict.fromkeys(("lanes", "splits", "ways"), U32),
    )

    splits_per_lane: int = SPLITS_PER_LANE

    @property
    def threads(self) -> int:
        return 128


@dataclass(frozen=True, kw_only=True)
class ProjectPlan(Plan):
    """The merge with a value weight."""

    template: ClassVar[str] = "attention/attention_project.cu"
    parameters: ClassVar[Struct] = Struct(
        results=_RESULTS,
        **dict.fromkeys(("split_softmax", "split_sums", "weight"), POINTER),
        **dict.fromkeys(("weight_head", "weight_row"), I64),
        **dict.fromkeys(("units", "rows", "splits", "ways"), U32),
    )
    reads_inputs_early: ClassVar[bool] = True
    columns: ClassVar[int] = 8  # of the MMA, which the rows share

    outputs: int
    splits_per_lane: int = SPLITS_PER_LANE

    @property
    def threads(self) -> int:
        return 128

    @property
    def cluster(self) -> int:
        return 8

    @property
    def smem_bytes(self) -> int:
        return self.columns * (128 + 16 * (self.outputs // self.cluster + 4))


def _fitted(problem: AttentionProblem, gpu: Gpu, heads: int, stages: int) -> AttentionPlan:
    """The plan with as many blocks on an SM as fit. Where none does, it has fewer stages, and then fewer heads."""
    plan = AttentionPlan(
        layout=problem.layout,
        dim=problem.dim,
        alignment=problem.alignment,
        heads=heads,
        stages=stages,
        blocks_per_sm=1,
        logical=problem.logical,
    )
    if fitting := (gpu.smem_bytes + RESERVED_SMEM_BYTES) // (plan.smem_bytes + RESERVED_SMEM_BYTES):
        return replace(plan, blocks_per_sm=min(fitting, BLOCKS_PER_SM[heads]))
    return _fitted(problem, gpu, heads, stages - 1) if stages > 2 else _fitted(problem, gpu, heads // 2, stages)


def _plans_by_size(problem: AttentionProblem, gpu: Gpu) -> tuple[AttentionPlan, AttentionPlan, AttentionPlan]:
    """The plans for a few tiles, for a decode step, and for more rows than there are SMs."""
    heads = 8 if problem.heads <= 8 else 16 if problem.heads <= 16 else 32
    small, deep, shallow = _fitted(problem, gpu, 8, 4), _fitted(problem, gpu, heads, 4), _fitted(problem, gpu, heads, 2)
    # Small blocks work while their neighbours wait. One that has an SM to itself needs more stages instead.
    large = shallow if shallow.blocks_per_sm > 1 else deep
    if heads < 32:  # splits_for expects one block in an SM
        return replace(small, blocks_per_sm=1) if problem.logical else small, replace(deep, blocks_per_sm=1), large
    # Two blocks of 16 heads start sooner than one of 32, where both fit an SM.
    halved = _fitted(problem, gpu, 16, 4)
    return small, halved if problem.heads <= 32 and halved.blocks_per_sm > 1 else large, large


@planner.plan.register
def _default_plan(problem: AttentionProblem, gpu: Gpu) -> AttentionPlan:
    small, middling, large = _plans_by_size(problem, gpu)
    if problem.invariant or problem.m * ceil_div(problem.heads, large.heads) > gpu.sms:
        return large
    tiles = problem.m * ceil_div(problem.heads, small.heads) * ceil_div(problem.width, TILE_KEYS)
    return small if tiles <= 2 * gpu.sms else middling


@planner.all_plans.register
def _all_plans(problem: AttentionProblem, gpu: Gpu) -> tuple[Plan, ...]:
    plans = [_default_plan(problem, gpu)] if problem.invariant else dict.fromkeys(_plans_by_size(problem, gpu))
    if problem.outputs:
        return *plans, ProjectPlan(outputs=problem.outputs)
    return (*plans,) if problem.invariant else (*plans, MergePlan())


@planner.possible.register
def _possible(problem: AttentionProblem, gpu: Gpu) -> tuple[AttentionPlan, ...]:
    """The plans that serve any number of heads by default, since each can serve every number."""
    if problem.invariant:
        return (_default_plan(problem, gpu),)
    problems = [replace(problem, heads=heads) for heads in (8, 16, 32, 64)]
    return tuple(dict.fromkeys(plan for each in problems for plan in _plans_by_size(each, gpu)))


def splits_for(problem: AttentionProblem, plan: AttentionPlan, gpu: Gpu) -> int:
    """How many blocks share a row's keys. It follows shapes alone, since lengths change under a CUDA graph."""
    if problem.invariant:
        return 1
    blocks, tiles = problem.m * ceil_div(problem.heads, plan.heads), ceil_div(problem.width, TILE_KEYS)
    # With few heads and rows, one block an SM keeps up with memory, and more would only leave more to merge.
    resident = gpu.sms * (1 if problem.heads <= 16 and blocks <= gpu.sms else plan.blocks_per_sm)

    def time_in_tiles(splits: int) -> int:
        waves = ceil_div(blocks * splits, resident)
        return waves * (ceil_div(tiles, splits) + START_TILES) + (MERGE_TILES + waves if splits > 1 else 0)

    return min(
        range(1, max(1, min(tiles, MAX_SPLITS, MAX_SPLIT_BLOCKS_PER_SM * gpu.sms // blocks)) + 1), key=time_in_tiles
    )
