"""The launch that zeroes the padding rows of a contiguous layout."""

from dataclasses import dataclass
from typing import ClassVar

from ...base.gpus import Gpu
from ...base.integers import ceil_div
from ...core import planner
from ...core.arguments import Arguments, byte_strides
from ...core.launch import Launch, choose
from ...core.parameters import BOOL, I32, I64, POINTER, Struct
from ...core.plan import Plan
from ...core.problem import Problem

WARPS = 32  # each takes a row at a time


@dataclass(frozen=True, slots=True)
class PaddingProblem(Problem):
    """One kernel serves every call."""

    kind: ClassVar[str] = "padding"

    def describe(self) -> str:
        return "zeroing of padding rows"


@dataclass(frozen=True, kw_only=True)
class PaddingPlan(Plan):
    template: ClassVar[str] = "gemm/zero_padding.cu"
    parameters: ClassVar[Struct] = Struct(
        d=POINTER,
        layout=POINTER,
        row_stride=I64,
        **dict.fromkeys(("row_bytes", "m", "groups", "alignment"), I32),
        prefix_sums=BOOL,
        aligned=BOOL,
    )

    @property
    def threads(self) -> int:
        return 32 * WARPS


@planner.plan.register
def _plan(problem: PaddingProblem, gpu: Gpu) -> PaddingPlan:
    return PaddingPlan()


def zero_padding(arguments: Arguments, groups: int, alignment: int, prefix_sums: bool) -> Launch:
    """For a call whose d and grouped_layout have been checked."""
    d = arguments.tensors["d"]
    row_stride, row_bytes = byte_strides(d)[0], d.shape[1] * d.element_size()
    fields = {
        "d": "d",
        "layout": "grouped_layout",
        "row_stride": row_stride,
        "row_bytes": row_bytes,
        "m": len(d),
        "groups": groups,
        "alignment": alignment,
        "prefix_sums": prefix_sums,
        "aligned": not any(x % 16 for x in (d.data_ptr(), row_stride, row_bytes)),
    }
    grid = min(ceil_div(len(d), WARPS), arguments.sms)
    return Launch(choose(PaddingProblem(), arguments), grid, fields)
