"""Quantised tokens as the layers hold them in scratch, and the kernel that gives each row a scale of its own."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from ...base.encoding import FP8
from ...base.gpus import Gpu
from ...base.integers import align
from ...core import planner
from ...core.arguments import Arguments, byte_strides
from ...core.parameters import I32, I64, POINTER, Struct
from ...core.plan import Plan
from ...core.problem import Problem

# QuantisedRows in rows.cuh, and TokenQuantiser in tokens.cuh.
ROWS_FIELDS = Struct(values=POINTER, fine_scales=POINTER, scales=POINTER, k=I32)
QUANTISER_FIELDS = Struct(to=ROWS_FIELDS, x=POINTER, x_stride=I64, rows=I32, k=I32)


@dataclass(frozen=True, slots=True)
class TokenForm:
    """How tokens are quantised: to FP8, or to NVFP4."""

    type: Literal["e4m3", "e2m1"]
    by_row: bool = True  # a float32 scale covers a whole row, and not 128 elements
    evens_first: bool = False  # the order that the tile kernel needs beside MXFP4 weights

    @property
    def bits(self) -> int:
        return 4 if self.type == "e2m1" else 8


NVFP4_TOKENS = TokenForm("e2m1")


@dataclass(frozen=True)
class QuantisedRows:
    """Scratch for rows that are padded to whole blocks of 128 elements. Each part is a name and a tensor."""

    values: tuple[str, Tensor]
    fine_scales: tuple[str, Tensor]
    scales: tuple[str, Tensor]
    k: int  # with the padding

    @staticmethod
    def in_scratch(arguments: Arguments, name: str, form: TokenForm, rows: int, k: int) -> "QuantisedRows":
        def part(suffix: str, columns: int, dtype: torch.dtype) -> tuple[str, Tensor]:
            return f"{name} {suffix}", arguments.scratch(f"{name} {suffix}", (rows, columns), dtype)

        k, is_fp4 = align(k, 128), form.type == "e2m1"
        return QuantisedRows(
            values=part("values", k * form.bits // 8, torch.uint8 if is_fp4 else FP8),
            fine_scales=part("fine scales", k // 16 * is_fp4, FP8),
            scales=part("scales", 1 if form.by_row else k // 128, torch.float32),
            k=k,
        )

    @property
    def fields(self) -> dict[str, Any]:
        return {"values": self.values[0], "fine_scales": self.fine_scales[0], "scales": self.scales[0], "k": self.k}

    def quantiser_fields(self, x: Tensor, name: str = "x") -> dict[str, Any]:
        """For filling them from the tensor of this name, whose rows are aligned."""
        return {"to": self.fields, "x": name, "x_stride": byte_strides(x)[0], "rows": len(x), "k": x.shape[1]}


@dataclass(frozen=True, slots=True)
class Nvfp4RowsProblem(Problem):
    kind: ClassVar[str] = "quantise_nvfp4"
    form: ClassVar[TokenForm] = NVFP4_TOKENS

    in_type: Literal["bf16", "f16"] = "bf16"

    def describe(self) -> str:
        return "NVFP4 quantiser"


@dataclass(frozen=True, slots=True)
class Fp8RowsProblem(Nvfp4RowsProblem):
    kind: ClassVar[str] = "quantise_rows"
    form: ClassVar[TokenForm] = TokenForm("e4m3")

    def describe(self) -> str:
        return "quantiser of whole rows"


@dataclass(frozen=True, kw_only=True)
class RowsPlan(Plan):
    template: ClassVar[str] = "quantise/quantise_rows.cu"
    parameters: ClassVar[Struct] = QUANTISER_FIELDS
    row_warps: ClassVar[int] = 8

    tokens: TokenForm
    x_type: Literal["bf16", "f16"]

    @property
    def threads(self) -> int:
        return 32 * self.row_warps

    @property
    def smem_bytes(self) -> int:
        return 4 * self.row_warps


@planner.plan.register
def _plan(problem: Nvfp4RowsProblem, gpu: Gpu) -> RowsPlan:
    return RowsPlan(tokens=problem.form, x_type=problem.in_type)


def rows_problem(form: TokenForm, x: Tensor) -> Nvfp4RowsProblem:
    kind = Nvfp4RowsProblem if form.type == "e2m1" else Fp8RowsProblem
    return kind("bf16" if x.dtype == torch.bfloat16 else "f16")
