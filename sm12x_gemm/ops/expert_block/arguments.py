"""`Router` and `SharedExpert`: the arguments of `expert_block` that have several parts."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from ...base.pytrees import register_tensor_holder
from ...base.scalars import finite, whole
from ...weights.weight import unpacked
from ..moe.calls import ExpertWeight
from ..moe.problem import MAX_TOP_K
from .problem import MAX_GROUPS, SCORINGS

CALL = "expert_block"


@dataclass(frozen=True, eq=False)
class Router:
    """What chooses a token's experts, and weighs them. Its logits are weight @ x + bias, in float32.

    Args:
        weight: [experts on all ranks, H], in the type of the tokens or in float32.
        top_k: How many experts a token gets.
        scoring: "softmax", "sigmoid" or "sqrtsoftplus", which turns the logits into scores.
        renormalize: Whether the chosen scores are divided by their sum.
        scale: Multiplies them then.
        bias: [experts], added to the logits.
        choice_bias: [experts], added to the scores only for choosing: a checkpoint's e_score_correction_bias.
        groups, top_groups: The experts lie in so many groups of neighbours, and only the best of those are chosen from.
            A group counts by its best score or, with a choice_bias, by the sum of its best two.
        table: int32 [vocabulary, top_k], which has the experts for each of the call's `token_ids`. Only their weights
            then come from the logits.
    """

    weight: Tensor
    top_k: int
    _: KW_ONLY
    scoring: str = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    bias: Tensor | None = None
    choice_bias: Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    table: Tensor | None = None


@dataclass(frozen=True, eq=False)
class SharedExpert:
    """An expert that every token gets, with a width and formats of its own. It has the activation of the others.

    Args:
        w13, w2: [2 W, H] and [H, W], in the forms that `moe` takes but with no dimension for experts.
        gate: [H] or [1, H], in the type of the router's weight. The result is multiplied by sigmoid(gate @ x).
    """

    w13: ExpertWeight
    w2: ExpertWeight
    gate: Tensor | None = None


register_tensor_holder(
    Router,
    ("weight", "bias", "choice_bias", "table"),
    ("top_k", "scoring", "renormalize", "scale", "groups", "top_groups"),
)
register_tensor_holder(SharedExpert, ("w13", "w2", "gate"), ())


def router_parts(router: Any) -> tuple[list[Any], tuple[Any, ...]]:
    """The inputs and the option that stand for a Router in the operation. Its weight has no scales or zeros."""
    if not isinstance(router, Router):
        raise TypeError(f"{CALL}: router is a {type(router).__name__}, but must be a Router.")
    if not isinstance(router.scoring, str) or router.scoring not in SCORINGS:
        raise ValueError(
            f"{CALL}: router.scoring is {router.scoring!r}, but must be one of {', '.join(map(repr, SCORINGS))}."
        )
    if not isinstance(router.renormalize, bool):
        raise TypeError(f"{CALL}: router.renormalize is {router.renormalize!r}, but must be True or False.")
    groups = whole(CALL, "router.groups", router.groups, 1, MAX_GROUPS)
    return [router.weight, None, None, None, router.bias, router.choice_bias, router.table], (
        whole(CALL, "router.top_k", router.top_k, 1, MAX_TOP_K),
        router.scoring,
        router.renormalize,
        groups,
        whole(CALL, "router.top_groups", router.top_groups, 1, groups),
        finite(CALL, "router.scale", router.scale),
    )


def shared_parts(shared: Any) -> tuple[list[Any], tuple[str | None, str | None] | None]:
    """The same for a SharedExpert, or for None. A weight's last input is its bias, which this expert lacks."""
    if shared is None:
        return [None] * 11, None
    if not isinstance(shared, SharedExpert):
        raise TypeError(f"{CALL}: shared is a {type(shared).__name__}, but must be a SharedExpert or None.")
    first_format, *first = unpacked(CALL, "shared.w13", shared.w13)
    second_format, *second = unpacked(CALL, "shared.w2", shared.w2)
    return [*first, None, *second, None, shared.gate], (first_format, second_format)
