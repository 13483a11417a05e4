"""The problem of a linear layer whose tokens stay in 16 bits. One that quantises them is a GEMM's problem."""

from dataclasses import dataclass, replace
from typing import ClassVar

from ...base.blocks import EXPERT_BLOCKS, NVFP4_BLOCK
from ...base.formats import FEW_TOKENS, FloatType, ScaleFormat, ValueType
from ...core.problem import Problem
from ..gemm.problem import K_MULTIPLES, MAX_K, MAX_N


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight as its kernels see it, and the type of the tokens, to which they widen it."""

    n: int
    k: int
    type: ValueType
    scales: ScaleFormat | None  # None also for float32 scales of whole rows, which multiply the finished sums
    x_type: FloatType = "bf16"

    @property
    def bits(self) -> int:
        return {"e2m1": 4, "e4m3": 8, "bf16": 16}[self.type]

    @property
    def row_bytes(self) -> int:
        return self.k * self.bits // 8

    def __str__(self) -> str:
        return f"{self.n}x{self.k} {self.type}" + (f" {self.scales}" if self.scales else "")

    def requirements(self) -> dict[str, bool]:
        multiple, scales = K_MULTIPLES[self.type], self.scales
        is_nvfp4 = scales is not None and scales.type == "e4m3"
        return {
            f"N must be 1 to {MAX_N}": 1 <= self.n <= MAX_N,
            f"K must be a multiple of {multiple}, up to {MAX_K}": self.k in range(multiple, MAX_K + 1, multiple),
            "tokens must be bf16 or f16": self.x_type != "f32",
            "bf16 weights have no scales, and need bf16 tokens": self.type != "bf16"
            or (not scales and self.x_type == "bf16"),
            "only FP4 can have FP8 scales": not is_nvfp4 or self.type == "e2m1",
            "the scales must cover a known block": not scales
            or (scales.rows, scales.depth) in ((NVFP4_BLOCK,) if is_nvfp4 else EXPERT_BLOCKS),
        }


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
