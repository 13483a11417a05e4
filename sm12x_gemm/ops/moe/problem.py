"""The problems of an expert layer, and their limits."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, get_args

from ...base.formats import FEW_TOKENS
from ...core.problem import Problem
from ..matmul.matrix import Matrix

Activation = Literal["silu", "swigluoai", "gelu_tanh"]
ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)

MAX_TOKENS, MAX_EXPERTS, MAX_TOP_K, MAX_SIDE = 1 << 20, 1024, 32, 1 << 17


@dataclass(frozen=True, slots=True)
class MoeProblem(Problem):
    """One half of a layer. The first has the gate and up rows and the activation, and the second the down rows."""

    kind: ClassVar[str] = "moe"
    is_tunable: ClassVar[bool] = True

    m: int  # tokens
    experts: int
    top_k: int
    matrix: Matrix  # of one expert
    activation: Activation | None  # None for the second half
    whole_scales: bool = False  # as in LinearProblem
    invariant: bool = False  # a token's bits must not depend on m

    @property
    def streams(self) -> bool:
        """Whether the layer goes without the sort. Both halves agree on that."""
        return self.m <= FEW_TOKENS and not self.invariant

    def describe(self) -> str:
        return f"top-{self.top_k} of {self.experts} {self.activation or 'down'} {self.matrix}"

    def requirements(self) -> dict[str, bool]:
        sides = (self.matrix.n / (2 if self.activation else 1), self.matrix.k)
        return self.matrix.requirements() | {
            f"there must be 1 to {MAX_EXPERTS} experts": 1 <= self.experts <= MAX_EXPERTS,
            f"a token must choose 1 to {MAX_TOP_K} of them": 1 <= self.top_k <= MAX_TOP_K,
            f"the hidden size and the width must be multiples of 32, up to {MAX_SIDE}": all(
                side % 32 == 0 and side <= MAX_SIDE for side in sides
            ),
        }

    def for_any_m(self) -> "MoeProblem":
        return replace(self, m=1)

    def batch_invariant(self) -> "MoeProblem":
        return replace(self, invariant=True)
