"""The module of `expert_block`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..ops.expert_block.arguments import Router, SharedExpert, router_parts
from ..ops.expert_block.calls import expert_block
from .experts import Experts
from .formats import KeepsItsFormat, check_sizes

# The starts of the module's own keys, and the names that checkpoints have for them. The first is the one that is saved.
_SPELLINGS = {
    "shared.0.": ("shared_experts.", "shared_expert."),
    "choice_offsets": ("gate.e_score_correction_bias", "e_score_correction_bias"),
    "table": ("gate.tid2eid",),
    "gate.": ("gate.", "router."),
}


def _rename(state: dict[str, Any], old: str, new: str) -> None:
    for key in [key for key in state if key.startswith(old)]:
        state[new + key.removeprefix(old)] = state.pop(key)


def _use_checkpoints_names(module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for own, (saved, *_) in _SPELLINGS.items():
        _rename(state, prefix + own, prefix + saved)


class ExpertBlock(KeepsItsFormat):
    """A router, routed experts and a shared one. The router is all zeros until a checkpoint is loaded.

    Args:
        experts: The routed experts that are here. Their `output_scale` is the Router's scale.
        top_k, scoring, renormalize, groups, top_groups: As in `Router`.
        shared: An `Experts` that holds one expert, with the same hidden size and activation and no biases.
        shared_gate: Whether the shared expert has a sigmoid gate.
        bias, choice_bias: Whether the router has these.
        table_rows: The size of the vocabulary, for a router with a table.
        all_experts: How many the router chooses from, if other ranks hold some.
        dtype: That of the router and the gate: the tokens' type, or float32.

    The state dict has `gate.weight`, `gate.bias`, `gate.e_score_correction_bias`, `gate.tid2eid`, `experts.N.`,
    `shared_experts.` and `shared_expert_gate.weight`, as far as the module has those.

    Raises:
        TypeError, ValueError: An option is invalid, or the shared expert does not suit the others.
    """

    def __init__(
        self,
        experts: Experts,
        top_k: int,
        *,
        shared: Experts | None = None,
        shared_gate: bool = False,
        scoring: str = "softmax",
        renormalize: bool = True,
        groups: int = 1,
        top_groups: int = 1,
        bias: bool = False,
        choice_bias: bool = False,
        table_rows: int | None = None,
        all_experts: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__()
        for name, given in (("experts", experts), ("shared", shared or experts)):
            if not isinstance(given, Experts):
                raise TypeError(f"ExpertBlock: {name} is a {type(given).__name__}, but must be an Experts.")
        _check_shared(experts, shared, shared_gate)
        count, device = (
            experts.num_experts if all_experts is None else all_experts,
            experts.get_buffer("w2_weight").device,
        )
        check_sizes(
            "ExpertBlock", {"all_experts": (count, 1), "table_rows": (1 if table_rows is None else table_rows, 1)}
        )
        self.top_k, self.experts, self.shared = top_k, experts, shared
        self.routing: dict[str, Any] = {"scoring": scoring, "renormalize": renormalize}
        self.routing |= {"groups": groups, "top_groups": top_groups}
        zeros = partial(_zero_layer, experts.hidden_size, device=device, dtype=dtype)
        self.gate, self.shared_expert_gate = zeros(count, bias), zeros(1, False) if shared_gate else None
        router_parts(Router(self.gate.weight, top_k, **self.routing))
        # The name does not end in "bias", so that a cast leaves it in float32.
        self.register_buffer(
            "choice_offsets", torch.zeros(count, dtype=torch.float32, device=device) if choice_bias else None
        )
        table = torch.zeros((table_rows, top_k), dtype=torch.int32, device=device) if table_rows else None
        self.register_buffer("table", table)
        self.register_state_dict_post_hook(_use_checkpoints_names)

    def forward(self, x: Tensor, **options: Any) -> Tensor:
        """`options` are `expert_block`'s norm, expert_map, padding, token_ids, topk_ids, topk_weights and out."""
        tables: dict[str, Any] = {"choice_bias": self._buffers["choice_offsets"], "table": self._buffers["table"]}
        scale, shared = self.experts.output_scale, None
        router = Router(self.gate.weight, self.top_k, scale=scale, bias=self.gate.bias, **tables, **self.routing)
        if self.shared is not None:
            gate = None if self.shared_expert_gate is None else self.shared_expert_gate.weight
            shared = SharedExpert(self.shared.weight_of("w13", 0), self.shared.weight_of("w2", 0), gate)
        return expert_block(x, router, shared=shared, **self.experts.arguments(), **options)

    def extra_repr(self) -> str:
        return ", ".join((f"top_k={self.top_k}", *(f"{name}={value!r}" for name, value in self.routing.items())))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        for own, spellings in _SPELLINGS.items():
            for spelling in spellings:
                _rename(state_dict, prefix + spelling, prefix + own)
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _zero_layer(inputs: int, outputs: int, bias: bool, device: torch.device, dtype: torch.dtype) -> torch.nn.Linear:
    layer = torch.nn.Linear(inputs, outputs, bias, device="meta", dtype=dtype).to_empty(device=device)
    for parameter in layer.requires_grad_(False).parameters():
        parameter.zero_()
    return layer


def _check_shared(experts: Experts, shared: Experts | None, has_gate: bool) -> None:
    if shared is None:
        if has_gate:
            raise ValueError("ExpertBlock: shared_gate is True, but must be False, as there is no shared expert.")
        return
    wanted = {name: getattr(experts, name) for name in ("hidden_size", "activation", "swiglu_limit")}
    for name, value in (wanted | {"num_experts": 1, "output_scale": 1}).items():
        if getattr(shared, name) != value:
            raise ValueError(f"ExpertBlock: shared.{name} is {getattr(shared, name)!r}, but must be {value!r}.")
    if shared.arguments()["w2_bias"] is not None:
        raise ValueError("ExpertBlock: shared has biases, but must have none.")
    if getattr(shared.weight_of("w13").scales, "ndim", 0) == 4:
        raise ValueError(
            f"ExpertBlock: shared.intermediate_size is {shared.intermediate_size}, but must be a multiple of the rows "
            f"in a block of {shared.format!r}."
        )
