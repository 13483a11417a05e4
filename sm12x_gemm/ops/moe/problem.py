"""The problems of an expert layer, and their limits."""

from dataclasses import dataclass, replace
from typing import ClassVar

from ...base.formats import FEW_TOKENS, FloatType
from ...core.problem import Problem
from ..matmul.activation import Activation, rows_of_a_column
from ..matmul.matrix import Matrix
from ..quantise.rows import NVFP4_TOKENS, TokenForm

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
    quantised: bool = False  # the tokens are, to the type that suits the weight

    @property
    def streams(self) -> bool:
        """Whether the layer goes without the sort. Both halves agree on that."""
        return self.m <= FEW_TOKENS and not (self.invariant or self.quantised)

    @property
    def rows(self) -> float:
        """Those of an average expert."""
        return self.m * self.top_k / self.experts

    @property
    def multiplied(self) -> Matrix:
        """The weight as the kernels take it. Between the halves, values are bf16 whatever the type of the tokens."""
        return self.matrix if self.activation and not self.quantised else replace(self.matrix, x_type="bf16")

    def describe(self) -> str:
        tokens = " quantised" * self.quantised
        return f"top-{self.top_k} of {self.experts} {self.activation or 'down'} {self.matrix}{tokens}"

    def requirements(self) -> dict[str, bool]:
        sides = (self.matrix.n / rows_of_a_column(self.activation), self.matrix.k)
        multiple = self.matrix.format.expert_multiple
        return self.matrix.requirements() | {
            "this weight takes only 16-bit tokens": not self.quantised or self.matrix.takes_quantised_tokens,
            f"there must be 1 to {MAX_EXPERTS} experts": 1 <= self.experts <= MAX_EXPERTS,
            f"a token must choose 1 to {MAX_TOP_K} of them": 1 <= self.top_k <= MAX_TOP_K,
            f"the hidden size and the width must be multiples of {multiple}, up to {MAX_SIDE}": all(
                side % multiple == 0 and side <= MAX_SIDE for side in sides
            ),
        }

    def for_any_m(self) -> "MoeProblem":
        return replace(self, m=1)

    def batch_invariant(self) -> "MoeProblem":
        return replace(self, invariant=True)


@dataclass(frozen=True, slots=True)
class SlotQuantiseProblem(Problem):
    """The sort of a layer whose tokens are quantised, which that launch does too."""

    kind: ClassVar[str] = "moe_quantise"

    top_k: int
    x_type: FloatType = "bf16"
    activation: Activation | None = None  # only stored files have one. It changes no plan
    tokens: TokenForm = NVFP4_TOKENS

    def describe(self) -> str:
        return f"sort that quantises to {self.tokens.type}"

    def requirements(self) -> dict[str, bool]:
        return {
            f"a token has 1 to {MAX_TOP_K} experts": 1 <= self.top_k <= MAX_TOP_K,
            "tokens have 16 bits": self.x_type != "f32",
        }
