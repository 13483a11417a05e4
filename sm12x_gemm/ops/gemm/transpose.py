"""The launch that copies an operand into scratch with K contiguous, as the MMAs of FP8 and FP4 need it."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import Tensor

from ...base.encoding import FP4_STORAGE
from ...base.gpus import Gpu
from ...base.integers import ceil_div
from ...core import planner
from ...core.arguments import Arguments, byte_strides
from ...core.launch import Launch, choose
from ...core.parameters import I32, I64, POINTER, Struct
from ...core.plan import Plan
from ...core.problem import Problem
from .axes import is_mn_major, matrix_size

BLOCKS_PER_SM = 8


@dataclass(frozen=True, slots=True)
class TransposeProblem(Problem):
    kind: ClassVar[str] = "transpose"

    bits: Literal[4, 8, 16]  # of an element
    aligned: bool = True  # every row of the source starts and ends on a 4-byte boundary

    def describe(self) -> str:
        return f"transposing of {self.bits}-bit values"


@dataclass(frozen=True, kw_only=True)
class TransposePlan(Plan):
    template: ClassVar[str] = "gemm/transpose.cu"
    parameters: ClassVar[Struct] = Struct(
        **dict.fromkeys(("source", "target"), POINTER),
        **dict.fromkeys(("group_stride", "row_stride"), I64),
        **dict.fromkeys(("groups", "mn", "k"), I32),
    )

    problem: TransposeProblem

    @property
    def threads(self) -> int:
        return 256

    @property
    def tile_side(self) -> int:
        return 1024 // self.problem.bits

    @property
    def smem_bytes(self) -> int:
        return self.tile_side * 33 * 4


@planner.plan.register
def _plan(problem: TransposeProblem, gpu: Gpu) -> TransposePlan:
    return TransposePlan(problem=problem)


@planner.all_plans.register
def _all_plans(problem: TransposeProblem, gpu: Gpu) -> tuple[Plan, ...]:
    """Whether the rows are aligned may change with M."""
    return tuple(TransposePlan(problem=TransposeProblem(problem.bits, aligned)) for aligned in (True, False))


@planner.possible.register
def _possible(problem: TransposeProblem, gpu: Gpu) -> tuple[Plan, ...]:
    return (TransposePlan(problem=problem),)


def check_one_side_contiguous(arguments: Arguments, name: str, values: Tensor) -> None:
    """`values` is the argument as (group, M or N, K)."""
    if is_mn_major(values) and values.shape[1] > 1 and values.stride(1) != 1:
        strides = arguments.tensors[name].stride()
        raise arguments.error(f"{name} has strides {strides}, but one dimension of a matrix must be contiguous.")


def check_strides(arguments: Arguments, name: str, values: Tensor) -> None:
    """`values` is the argument as (group, M or N, K)."""
    check_one_side_contiguous(arguments, name, values)
    if not is_mn_major(values):
        arguments.rows_aligned(name, values)


def loads_transposed(values: Tensor) -> bool:
    """Whether an operand has M or N contiguous and can stay so. Only 16-bit values have transposing loads."""
    strides = [stride for length, stride in zip(values.shape[::2], values.stride()[::2], strict=True) if length > 1]
    is_aligned = not values.data_ptr() % 16 and all(stride and not stride % 8 for stride in strides)
    return values.element_size() == 2 and is_mn_major(values) and is_aligned


def k_major(arguments: Arguments, name: str, values: Tensor, launches: list[Launch]) -> tuple[str, Tensor]:
    """The name and view of a checked operand with K contiguous. If that takes a launch, it is added to `launches`."""
    if not is_mn_major(values):
        return name, values
    (mn, k), groups, (group_stride, _, row_stride) = matrix_size(values), len(values), byte_strides(values)
    bits: Literal[4, 8, 16] = 4 if values.dtype in FP4_STORAGE else 8 if values.element_size() == 1 else 16
    copy = arguments.scratch(target := f"transposed {name}", (groups, mn, k // 2 if bits == 4 else k), values.dtype)
    aligned = not any(x % 4 for x in (values.data_ptr(), group_stride, row_stride, mn * bits // 8))
    plan: TransposePlan = choose(TransposeProblem(bits, aligned), arguments)
    tiles = groups * ceil_div(mn, plan.tile_side) * ceil_div(k, plan.tile_side)
    fields = {"source": name, "target": target, "group_stride": group_stride, "row_stride": row_stride}
    grid = min(tiles, BLOCKS_PER_SM * arguments.sms)
    launches.append(Launch(plan, grid, fields | {"groups": groups, "mn": mn, "k": k}))
    return target, copy
