"""A checked layer of routed experts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...base.environment import environment
from ...base.formats import FEW_TOKENS, FLOAT_TYPES, Quantising
from ...core.arguments import Arguments
from ...core.launch import announce, choose
from ...core.problem import Problem
from ...weights.crossing import most_exact_rows
from ..matmul.activation import Activation, rows_of_a_column
from ..matmul.operand import Operand, WeightNames, check_weight
from ..matmul.tokens import token_form
from .problem import MAX_EXPERTS, MAX_SIDE, MoeProblem, SlotQuantiseProblem

MAX_IDS = 1 << 20  # entries of expert_map


def weight_names(name: str) -> WeightNames:
    return WeightNames(name, f"{name}'s scales", f"{name}'s global scales", f"{name}'s zeros", f"{name}_bias")


W13, W2 = weight_names("w13"), weight_names("w2")


def check_halves(
    arguments: Arguments,
    formats: tuple[str | None, str | None],
    activation: Activation,
    names: tuple[WeightNames, WeightNames] = (W13, W2),
    dims: int = 3,
) -> tuple[Operand, Operand]:
    """The two weights of experts that take the checked "x". With `dims` of 2 they are a single expert's."""
    x, parts, (first_name, second_name) = arguments.tensors["x"], rows_of_a_column(activation), names
    w13 = check_weight(arguments, first_name, formats[0], dims, FLOAT_TYPES[x.dtype], parts)
    w2 = check_weight(arguments, second_name, formats[1], dims, FLOAT_TYPES[x.dtype])
    experts, width, hidden = len(w13.values), w2.matrix.k, x.shape[1]
    first, second = ((len(each.values), each.matrix.n, each.matrix.k)[-dims:] for each in (w13, w2))
    if (first, second) != ((experts, parts * width, hidden)[-dims:], (experts, hidden, width)[-dims:]):
        outer = "experts, " * (dims - 2)
        raise arguments.error(
            f"{first_name.values} holds {first} values and {second_name.values} {second}, but for x of shape "
            f"{tuple(x.shape)} they must hold ({outer}{'2 * ' * (parts - 1)}width, {hidden}) and "
            f"({outer}{hidden}, width)."
        )
    multiple = max(each.matrix.format.expert_multiple for each in (w13, w2))
    if any(side % multiple or not 0 < side <= MAX_SIDE for side in (hidden, width)):
        raise arguments.error(
            f"{second_name.values} holds {second} values, but the hidden size and the width must be multiples of "
            f"{multiple}, up to {MAX_SIDE}."
        )
    if not 1 <= experts <= MAX_EXPERTS:
        raise arguments.error(f"w13 holds {experts} experts, but must hold 1 to {MAX_EXPERTS}.")
    if activation == "swigluoai" and getattr(arguments.tensors[first_name.scales], "ndim", 0) == 4:
        raise arguments.error(
            f"{first_name.scales} has four dimensions, but must have three where gate and up rows alternate."
        )
    return w13, w2


def check_result(arguments: Arguments) -> Tensor:
    x = arguments.tensors["x"]
    out = arguments.tensor("out", [x.dtype], 2)
    arguments.shape("out", x.shape, "as x has")
    for name in ("x", "out"):
        arguments.rows_aligned(name)
    arguments.writable("out")
    arguments.may_be_output.add("x")  # only the last launch writes, and it does not read x
    return out


def routing_fields(arguments: Arguments, experts: int) -> dict[str, Any]:
    """Those that tell which of the experts here an id stands for."""
    id_count = experts
    if arguments.tensors["expert_map"] is not None:
        id_count = len(arguments.tensor("expert_map", [torch.int32], 1))
        arguments.limit("the number of entries in expert_map", id_count, MAX_IDS)
        arguments.contiguous("expert_map")
    return {"map": "expert_map", "id_count": id_count, "experts": experts}


@dataclass(frozen=True)
class Layer:
    tokens: tuple[str, Tensor]  # an argument or a scratch tensor
    out: Tensor
    w13: Operand
    w2: Operand
    routing: dict[str, Any]
    top_k: int
    activation: Activation
    limit: float
    output_scale: float = 1.0

    @property
    def x(self) -> Tensor:
        return self.tokens[1]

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

    def quantises_beyond(self, arguments: Arguments, wish: Quantising) -> int | None:
        """The number of slots beyond which the tokens are quantised, or None if they never are."""
        first, second = self.w13.matrix, self.w2.matrix
        is_able = first.format == second.format and first.takes_quantised_tokens and second.takes_quantised_tokens
        if wish == "prefill":
            most = [most_exact_rows(each.format, each.scale_depth, arguments.gpu) or 0 for each in (first, second)]
            if not (is_able and all(most)):
                return None
            # The slots spread over all experts, those of other ranks too.
            spread = max(most[0] * self.routing["id_count"], FEW_TOKENS * self.top_k)
            return 0 if environment().batch_invariant else spread
        if wish and not is_able:
            raise arguments.error(
                f"quantize_input is True, but needs w13 and w2 in one format of FP8 or FP4, with plain scales and "
                f"sizes that are multiples of 32. They are {first.format.name} and {second.format.name}."
            )
        return 0 if wish else None

    def announce(self, arguments: Arguments, most_exact: int | None) -> None:
        """Tells of both routes, so that a manifest, and a warm-up, covers every number of tokens."""
        for quantised in (False,) * (most_exact != 0) + (True,) * (most_exact is not None):
            for problem in self.problems(quantised):
                announce(problem, arguments)

    def plans(self, arguments: Arguments, most_exact: int | None) -> list[Any]:
        return [choose(each, arguments) for each in self.problems(most_exact is not None and self.slots > most_exact)]
