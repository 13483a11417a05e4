"""The quantiser of tokens to NVFP4, for the layers whose callers ask for it."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from ...base.encoding import FP8
from ...base.gpus import Gpu
from ...base.integers import ceil_div
from ...core import planner
from ...core.arguments import Arguments, byte_strides
from ...core.launch import Launch, choose
from ...core.parameters import I32, I64, POINTER, Struct
from ...core.plan import Plan
from ...core.problem import Problem

# Nvfp4Rows in nvfp4.cuh.
NVFP4_ROWS_FIELDS = Struct(values=POINTER, scales=POINTER, global_scales=POINTER, blocks=I32)
ROWS_A_BLOCK = 4


@dataclass(frozen=True, slots=True)
class Nvfp4QuantiseProblem(Problem):
    kind: ClassVar[str] = "quantise_nvfp4"

    in_type: Literal["bf16", "f16"] = "bf16"

    def describe(self) -> str:
        return "NVFP4 quantiser"


@dataclass(frozen=True)
class Nvfp4QuantisePlan(Plan):
    template: ClassVar[str] = "quantise/quantise_nvfp4.cu"
    parameters: ClassVar[Struct] = Struct(to=NVFP4_ROWS_FIELDS, x=POINTER, x_stride=I64, rows=I32)

    problem: Nvfp4QuantiseProblem

    @property
    def threads(self) -> int:
        return 32 * ROWS_A_BLOCK


@planner.plan.register
def _plan(problem: Nvfp4QuantiseProblem, gpu: Gpu) -> Nvfp4QuantisePlan:
    return Nvfp4QuantisePlan(problem)


@dataclass(frozen=True)
class Nvfp4Rows:
    """Scratch for quantised rows."""

    fields: dict[str, Any]  # for the kernel that writes them
    operands: dict[str, tuple[str, Tensor]]  # for the GEMM that reads them as A

    @staticmethod
    def in_scratch(arguments: Arguments, name: str, rows: int, k: int) -> "Nvfp4Rows":
        parts = {
            "values": ("a", (1, rows, k // 2), torch.uint8),
            "scales": ("sfa", (1, rows, k // 16), FP8),
            "global_scales": ("global_a", (1, rows), torch.float32),
        }
        names = {part: f"{name} {part}" for part in parts}
        operands = {
            operand: (names[part], arguments.scratch(names[part], shape, dtype))
            for part, (operand, shape, dtype) in parts.items()
        }
        return Nvfp4Rows({**names, "blocks": k // 16}, operands)


def quantise_to_nvfp4(arguments: Arguments, x: Tensor, to: Nvfp4Rows) -> Launch:
    """From the argument "x", whose rows are aligned."""
    plan = choose(Nvfp4QuantiseProblem("bf16" if x.dtype == torch.bfloat16 else "f16"), arguments)
    fields = {"to": to.fields, "x": "x", "x_stride": byte_strides(x)[0], "rows": len(x)}
    return Launch(plan, ceil_div(len(x), ROWS_A_BLOCK), fields)
