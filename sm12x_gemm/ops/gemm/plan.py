"""What the plans of the two GEMM kernels share."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ...base.gpus import Gpu
from ...base.integers import ceil_div
from ...core.parameters import I32, I64, POINTER, U32, Struct
from ...core.plan import Plan
from .problem import DEFAULT_ALIGNMENT, GemmProblem

_STRIDES, _SCALE_STRIDES = Struct(group=I64, row=I64), Struct(group=I64, row=U32, k=U32)
# gemm.cuh describes the fields.
GEMM_FIELDS = Struct(
    **dict.fromkeys(("a", "b", "sfa", "sfb", "c", "d", "layout"), POINTER),
    **dict.fromkeys(("a_strides", "b_strides", "c_strides", "d_strides"), _STRIDES),
    **dict.fromkeys(("sfa_strides", "sfb_strides"), _SCALE_STRIDES),
    **dict.fromkeys(("m", "groups", "alignment", "band", "prefetch", "height", "c_type", "k_count", "k_words"), I32),
    **dict.fromkeys(("global_a", "global_b"), POINTER),
    **dict.fromkeys(("global_a_strides", "global_b_strides"), _STRIDES),
    group_maps=POINTER,
)
TYPICAL_SLICES = 32  # in each group of a k_sliced problem


class Geometry(NamedTuple):
    """How a launch covers its problem. gemm.cuh describes all but the grid."""

    grid: int
    band: int
    prefetch: int
    height: int


def compiled_part(problem: GemmProblem) -> GemmProblem:
    """The problem less its launch arguments."""
    return replace(problem, m=0, groups=1, alignment=DEFAULT_ALIGNMENT, invariant=False, quantises=None)


def k_blocks(problem: GemmProblem) -> int:
    """How many K blocks a tile adds up. Where that is not compiled in, it is an estimate."""
    slices = TYPICAL_SLICES if problem.grouping == "k_sliced" else 1
    return slices * ceil_div(problem.k, 64 if problem.b_type == "bf16" else 128)


def a_block_bytes(problem: GemmProblem) -> int:
    return 64 if problem.a_fp4 else 128


def b_block_bytes(problem: GemmProblem) -> int:
    return 64 if problem.b_type == "e2m1" else 128


def is_contiguous(problem: GemmProblem) -> bool:
    return problem.grouping in ("indexed", "psum")


def is_regular(problem: GemmProblem) -> bool:
    """Whether the host knows every tile."""
    return not problem.has_padding


def expected_work(problem: GemmProblem) -> tuple[int, int]:
    """How many groups are likely to have rows, and how many rows to allow for in each."""
    if is_regular(problem):
        return problem.groups, max(1, problem.m)
    if problem.grouping == "masked":
        return problem.groups, max(1, problem.m + problem.m // 4)  # m is their mean
    blocks = ceil_div(problem.m, problem.alignment)
    if blocks < problem.groups and problem.groups >= 16:
        # Some experts are certainly idle, which routing only allows when the others have a row or two.
        return max(1, blocks), 2
    live = max(1, min(blocks, problem.groups))
    return live, max(problem.alignment // 2, problem.m // live - problem.alignment // 2)


@dataclass(frozen=True, kw_only=True)
class GemmPlan(Plan):
    """The base class of GemmStreamPlan and GemmTilePlan."""

    gemm: GemmProblem  # the compiled part of the problem
    block_m: int
    block_n: int
    split: int  # blocks of a cluster that share K
    stages: int

    @property
    def folder(self) -> str:
        return f"{self.gemm.sfa}-{self.gemm.sfb}" if self.gemm.sfa else "unscaled"

    def tiles(self, problem: GemmProblem) -> int:
        """How many clusters' worth of work there is likely to be."""
        raise NotImplementedError

    def geometry(self, problem: GemmProblem, gpu: Gpu, sms: int, capped: bool) -> Geometry:
        """`capped` says that `sms` is the caller's limit, and not all that the card has."""
        raise NotImplementedError

    def prefetch(self, gpu: Gpu, blocks: int, microseconds: float) -> int:
        """The K blocks that memory delivers in the gap between two kernels. More would delay the one still running."""
        return round(gpu.read_gb_s * 1e3 * microseconds / (blocks * self.block_n * b_block_bytes(self.gemm)))
