"""The plan of the per-token quantiser."""

from dataclasses import dataclass
from typing import ClassVar

from ...base.gpus import Gpu
from ...core import planner
from ...core.parameters import F32, I32, I64, POINTER, Struct
from ...core.plan import Plan
from .problem import QuantiseProblem


@dataclass(frozen=True)
class QuantisePlan(Plan):
    template: ClassVar[str] = "quantise/quantise.cu"
    parameters: ClassVar[Struct] = Struct(
        **dict.fromkeys(("x", "values", "scales"), POINTER),
        **dict.fromkeys(("x_stride", "scale_row", "scale_column"), I64),
        **dict.fromkeys(("rows", "k", "blocks"), I32),
        floor=F32,
    )

    problem: QuantiseProblem

    @property
    def threads(self) -> int:
        return 256


@planner.plan.register
def _plan(problem: QuantiseProblem, gpu: Gpu) -> QuantisePlan:
    return QuantisePlan(problem)
