"""The problem of a linear layer whose tokens stay in 16 bits. One that quantises them is a GEMM's problem."""

from dataclasses import dataclass, replace
from typing import ClassVar

from ...base.formats import FEW_TOKENS, FloatType
from ...base.gpus import Gpu
from ...core.problem import Problem
from ...weights.crossing import most_exact_rows
from ..gemm.problem import MAX_M
from ..matmul.activation import Activation, rows_of_a_column
from ..matmul.matrix import Matrix


@dataclass(frozen=True, slots=True)
class LinearProblem(Problem):
    kind: ClassVar[str] = "linear"
    is_tunable: ClassVar[bool] = True

    m: int
    matrix: Matrix
    out_type: FloatType = "bf16"
    aligned: bool = True  # every row of the output starts on a 16-byte boundary
    whole_scales: bool = False  # one aligned copy gets several of a row's scales
    invariant: bool = False  # a row's bits must not depend on m
    only_few: bool = False  # rows beyond the crossing are quantised, and so another problem's
    activation: Activation | None = None

    @property
    def streams(self) -> bool:
        return self.m <= FEW_TOKENS and not self.invariant

    @property
    def rows(self) -> int:
        return self.m

    def most_rows(self, gpu: Gpu) -> int:
        return (self.only_few and most_exact_rows(self.matrix.format, self.matrix.scale_depth, gpu)) or MAX_M

    def describe(self) -> str:
        return f"linear {self.matrix}" + (f" {self.activation}" if self.activation else "")

    def requirements(self) -> dict[str, bool]:
        multiple = 8 * rows_of_a_column(self.activation) if self.activation else 1
        return self.matrix.requirements() | {f"N must be a multiple of {multiple}": self.matrix.n % multiple == 0}

    def for_any_m(self) -> "LinearProblem":
        return replace(self, m=1)

    def batch_invariant(self) -> "LinearProblem":
        return replace(self, invariant=True, only_few=False)
