"""Plans of the logits kernel and of its schedule."""

from dataclasses import dataclass, replace
from typing import ClassVar

from ...base.formats import FloatType, ValueType
from ...base.gpus import Gpu
from ...base.integers import align
from ...core import planner
from ...core.parameters import BOOL, I32, I64, POINTER, TENSOR_MAP, Struct
from ...core.plan import Plan
from .problem import LogitsProblem, ScheduleProblem

KEYS = 256  # in a stage, and in a split of the schedule
MAX_COLUMNS = 128  # heads of all the query rows that a block works on at once
MAX_STAGES = {"e4m3": 3, "e2m1": 4}  # more keys in flight are no faster


@dataclass(frozen=True, kw_only=True)
class LogitsPlan(Plan):
    template: ClassVar[str] = "logits/logits.cu"
    parameters: ClassVar[Struct] = Struct(
        **dict.fromkeys(("queries", "keys", "key_scales"), TENSOR_MAP),
        **dict.fromkeys(("weights", "query_scales", "out", "starts", "ends", "table", "schedule"), POINTER),
        **dict.fromkeys(("weights_stride", "query_scales_stride", "out_stride", "table_stride"), I64),
        **dict.fromkeys(("rows", "width", "key_limit", "next_n", "parts"), I32),
        **dict.fromkeys(("length_per_row", "compressed", "clean"), BOOL),
    )

    heads: int
    head_dim: int
    type: ValueType
    out_type: FloatType
    page: int
    queries: int
    stages: int
    wgmma: bool

    @property
    def threads(self) -> int:
        return 384

    @property
    def wgmma_n(self) -> int:
        return self.queries * self.heads

    @property
    def row_bytes(self) -> int:
        return 64 if self.type == "e2m1" else 128

    @property
    def query_stages(self) -> int:
        # The mma.sync core moves queries to registers, which frees their slot at once.
        return 3 if self.wgmma else 1

    @property
    def smem_bytes(self) -> int:
        columns = self.queries * self.heads
        notes = align(4 * columns + 4 * (columns if self.type == "e2m1" else 4) + 8 * self.queries + 12, 16)
        query_stage = align(columns * self.row_bytes, 1024) + notes + 16
        return self.stages * (KEYS * (self.row_bytes + 4) + 16) + self.query_stages * query_stage

    @property
    def folder(self) -> str:
        return f"logits-{self.type}"


@dataclass(frozen=True, kw_only=True)
class SchedulePlan(Plan):
    template: ClassVar[str] = "logits/schedule.cu"
    parameters: ClassVar[Struct] = Struct(
        lengths=POINTER, schedule=POINTER, requests=I32, lengths_each=I32, workers=I32
    )

    @property
    def threads(self) -> int:
        return 256

    @property
    def smem_bytes(self) -> int:
        return 8 * (self.threads + 1)


@planner.plan.register
def _schedule_plan(problem: ScheduleProblem, gpu: Gpu) -> SchedulePlan:
    return SchedulePlan()


@planner.plan.register
def _logits_plan(problem: LogitsProblem, gpu: Gpu) -> LogitsPlan:
    queries = min(4, MAX_COLUMNS // problem.heads, problem.next_n if problem.page else 4)
    wgmma = gpu.is_hopper and problem.type == "e4m3"
    plan = LogitsPlan(
        heads=problem.heads,
        head_dim=problem.head_dim,
        type=problem.type,
        out_type=problem.out_type,
        page=problem.page,
        queries=queries,
        stages=MAX_STAGES[problem.type],
        wgmma=wgmma,
    )
    while plan.smem_bytes > gpu.smem_bytes:
        plan = replace(plan, stages=plan.stages - 1)
    return plan
