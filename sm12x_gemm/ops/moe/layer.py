"""A checked call of `moe`."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...base.environment import environment
from ...core.problem import Problem
from ..matmul.activation import Activation
from ..matmul.operand import Operand, WeightNames
from ..matmul.tokens import token_form
from .problem import MoeProblem, SlotQuantiseProblem

W13, W2 = (
    WeightNames(name, f"{name}'s scales", f"{name}'s global scales", f"{name}'s zeros", f"{name}_bias")
    for name in ("w13", "w2")
)


@dataclass(frozen=True)
class Layer:
    x: Tensor
    out: Tensor
    w13: Operand
    w2: Operand
    routing: dict[str, Any]
    top_k: int
    activation: Activation
    limit: float
    output_scale: float

    @property
    def slots(self) -> int:
        return len(self.x) * self.top_k

    @property
    def experts(self) -> int:
        return len(self.w13.values)

    def problems(self, quantised: bool) -> list[Problem]:
        """The two halves, and with quantised tokens then the sort that quantises them."""
        halves: list[Problem] = [
            MoeProblem(
                m=len(self.x),
                experts=self.experts,
                top_k=self.top_k,
                matrix=weight.matrix,
                activation=activation,
                whole_scales=weight.whole_scales,
                invariant=environment().batch_invariant,
                quantised=quantised,
            )
            for weight, activation in ((self.w13, self.activation), (self.w2, None))
        ]
        if not quantised:
            return halves
        matrix = self.w13.matrix
        return [*halves, SlotQuantiseProblem(top_k=self.top_k, x_type=matrix.x_type, tokens=token_form(matrix))]
