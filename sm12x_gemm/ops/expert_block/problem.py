"""The problems of an expert block. Beyond a few tokens, its products are those of `linear` and `moe`."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, get_args

from ...base.formats import FEW_TOKENS, FloatType
from ...core.problem import Problem
from ..matmul.matrix import Matrix
from ..matmul.norm import MAX_NORM_K, NormForm
from ..moe.problem import MAX_EXPERTS, MAX_TOP_K, MoeProblem

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]
SCORINGS: tuple[Scoring, ...] = get_args(Scoring)
MAX_HIDDEN, MAX_GROUPS = MAX_NORM_K, 32


@dataclass(frozen=True, slots=True)
class Choice:
    """How a token's logits give its experts and their weights."""

    experts: int  # on all ranks
    top_k: int
    scoring: Scoring = "softmax"
    renormalize: bool = True
    bias_type: FloatType | None = None  # of the bias for choosing
    groups: int = 1
    top_groups: int = 1
    by_table: bool = False  # the ids come from a table, and only the weights from the logits

    @property
    def group_lanes(self) -> int:
        return 1 << (32 // self.groups).bit_length() - 1

    @property
    def lane_experts(self) -> int:
        return -(-self.experts // (self.groups * self.group_lanes))

    def __str__(self) -> str:
        return f"{self.scoring} top-{self.top_k} of {self.experts}"

    def requirements(self) -> dict[str, bool]:
        size = self.experts // max(1, self.groups)
        return {
            f"there must be 1 to {MAX_EXPERTS} experts": 1 <= self.experts <= MAX_EXPERTS,
            f"top_k must be 1 to {MAX_TOP_K}": 1 <= self.top_k <= MAX_TOP_K,
            f"groups must be 1 to {MAX_GROUPS}, and divide the experts": 1 <= self.groups <= MAX_GROUPS
            and self.experts % self.groups == 0,
            "top_groups must be 1 to groups": 1 <= self.top_groups <= self.groups,
            "the chosen groups must hold top_k experts": self.top_k <= self.top_groups * size,
            "with a bias for choosing, a group must hold two experts": size > 1
            or not self.bias_type
            or self.top_groups == self.groups,
        }


@dataclass(frozen=True, slots=True)
class RouterProblem(Problem):
    kind: ClassVar[str] = "block_router"

    m: int
    experts: int
    hidden: int
    x_type: FloatType = "bf16"
    weight_type: FloatType = "bf16"
    norm: NormForm | None = None
    invariant: bool = False  # a token's bits must not depend on m

    def describe(self) -> str:
        return f"router {self.experts}x{self.hidden} {self.weight_type}{' with a norm' * bool(self.norm)}"

    def requirements(self) -> dict[str, bool]:
        return {
            f"there must be 1 to {MAX_EXPERTS} experts": 1 <= self.experts <= MAX_EXPERTS,
            f"the hidden size must be a multiple of 16, up to {MAX_HIDDEN}": self.hidden
            in range(16, MAX_HIDDEN + 1, 16),
            "tokens have 16 bits": self.x_type != "f32",
        }

    def for_any_m(self) -> "RouterProblem":
        return replace(self, m=1)

    def batch_invariant(self) -> "RouterProblem":
        return replace(self, invariant=True)


@dataclass(frozen=True, slots=True)
class ChooseProblem(Problem):
    """The top-k as a launch of its own, for more than a few tokens."""

    kind: ClassVar[str] = "block_choose"

    choice: Choice

    def describe(self) -> str:
        return str(self.choice)

    def requirements(self) -> dict[str, bool]:
        return self.choice.requirements()


@dataclass(frozen=True, slots=True)
class CombineProblem(Problem):
    """The sum of the routed experts and the shared one, for more than a few tokens."""

    kind: ClassVar[str] = "block_combine"

    top_k: int
    x_type: FloatType = "bf16"

    def describe(self) -> str:
        return f"sum of top-{self.top_k} and a shared expert"

    def requirements(self) -> dict[str, bool]:
        return {
            f"top_k must be 1 to {MAX_TOP_K}": 1 <= self.top_k <= MAX_TOP_K,
            "tokens have 16 bits": self.x_type != "f32",
        }


@dataclass(frozen=True, slots=True)
class BlockHalfProblem(MoeProblem):
    """One half of all experts on a few tokens. The first also makes the choice."""

    kind: ClassVar[str] = "block_half"
    is_tunable: ClassVar[bool] = False

    choice: Choice | None = None
    shared: Matrix | None = None  # the shared expert's weight of the same half

    def describe(self) -> str:
        return f"block's {MoeProblem.describe(self)}" + (f" and shared {self.shared}" if self.shared else "")

    def requirements(self) -> dict[str, bool]:
        side = "k" if self.activation else "n"
        return {
            **MoeProblem.requirements(self),
            **(self.choice.requirements() if self.choice else {}),
            **(
                {f"shared: {text}": is_met for text, is_met in self.shared.requirements().items()}
                if self.shared
                else {}
            ),
            f"it has up to {FEW_TOKENS} tokens, in 16 bits": self.streams,
            "the first half, and only that, chooses top_k experts": (self.choice.top_k if self.choice else None)
            == (self.top_k if self.activation else None),
            "the shared expert has the same hidden size, and whole tiles of rows": not self.shared
            or (getattr(self.shared, side) == getattr(self.matrix, side) and self.shared.n % 16 == 0),
        }

    def batch_invariant(self) -> "BlockHalfProblem":
        return self  # that mode has no use for it
