"""The problem of a linear layer whose tokens stay in 16 bits. One that quantises them is a GEMM's problem."""

from dataclasses import dataclass, replace
from typing import ClassVar

from ...base.formats import FEW_TOKENS, FloatType
from ...core.problem import Problem
from ..matmul.matrix import Matrix


@dataclass(frozen=True, slots=True)
class LinearProblem(Problem):
    kind: ClassVar[str] = "linear"
    is_tunable: ClassVar[bool] = True

    m: int
    matrix: Matrix
    out_type: FloatType = "bf16"
    aligned: bool = True  # every row of the output starts on a 16-byte boundary
    whole_scales: bool = False  # a row's scales for 128 elements are several, and one aligned load gets them
    invariant: bool = False  # a row's bits must not depend on m
    only_few: bool = False  # more than FEW_TOKENS rows are another problem's

    @property
    def streams(self) -> bool:
        return self.m <= FEW_TOKENS and not self.invariant

    def describe(self) -> str:
        return f"linear {self.matrix}"

    def requirements(self) -> dict[str, bool]:
        return self.matrix.requirements()

    def for_any_m(self) -> "LinearProblem":
        return replace(self, m=1)

    def batch_invariant(self) -> "LinearProblem":
        return replace(self, invariant=True, only_few=False)
