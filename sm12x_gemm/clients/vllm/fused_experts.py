"""One of vLLM's MoERunners, whose decode steps run as one call of `expert_block`. Larger steps keep vLLM's route."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...base.formats import FEW_TOKENS
from ...ops.expert_block.arguments import Router, SharedExpert
from ...ops.expert_block.calls import expert_block
from ...ops.matmul.norm import Norm
from ...weights.weight import Weight
from .. import seams
from . import bf16_linear
from .experts import moe_arguments
from .fused_layers import NormBefore, is_eager_matrix
from .linear_kernels import kernel_of
from .model import LAYERS

ROUTERS = f"{LAYERS}.fused_moe.router"


def _weight(layer: Any, is_survey: bool) -> Weight | Tensor:
    if kernel := kernel_of(layer):
        return kernel.described if is_survey else kernel.weight(layer)
    return bf16_linear.described(layer) if is_survey else layer.weight


def router_of(router: Any, weight: Tensor, bias: Tensor | None = None, scale: float = 1.0) -> Router:
    """For one of vLLM's three plain routers, each of which has only the attributes that it uses."""
    return Router(
        weight,
        router.top_k,
        scoring=router.scoring_func,
        renormalize=bool(router.renormalize),
        scale=scale * getattr(router, "routed_scaling_factor", 1.0),
        bias=bias,
        choice_bias=getattr(router, "e_score_correction_bias", None),
        groups=getattr(router, "num_expert_group", 1),
        top_groups=getattr(router, "topk_group", 1),
        table=getattr(router, "_hash_indices_table", None),
    )


@dataclass(eq=False)
class FusedExperts:
    """Its tensors are looked up at each call, because a reload may replace them.

    Args:
        runner: vLLM's.
        gate: The router's linear layer: the runner's, or else that of the module which calls the runner.
        shared: The shared expert's two linear layers and the gate of its result, which may be None.
    """

    runner: Any
    gate: Any
    shared: tuple[Any, Any, Any] | None

    def __post_init__(self) -> None:
        self.scale: float = self.runner.routed_scaling_factor
        self.ahead: tuple[Tensor, Tensor] | None = None  # normed tokens, and the result that was made along with them
        self._logits: Callable[[Tensor], Any] | None = None

    def arguments(self, is_survey: bool = False) -> dict[str, Any]:
        """Those of `expert_block` beside the routed experts' own."""
        router = router_of(self.runner.router, self.gate.weight, self.gate.bias, self.scale)
        found: dict[str, Any] = {"router": router, "quantize_input": False, "decode_only": True}
        if not self.shared:
            return found
        up, down, gate = self.shared
        return found | {"shared": SharedExpert(_weight(up, is_survey), _weight(down, is_survey), gate and gate.weight)}

    def serves(self, x: Tensor) -> bool:
        """vLLM's router must run where something records its choices or makes them, which may begin at any time."""
        router = self.runner.router
        is_watched = router.capture_fn is not None or router._routing_replay_out is not None
        return len(x) <= FEW_TOKENS and not is_watched and "_compute_routing" not in vars(router)

    def run(self, x: Tensor, token_ids: Tensor | None = None, norm: Norm | None = None) -> Tensor:
        arguments = (moe_arguments(self.runner.routed_experts) or {}) | self.arguments()
        if arguments["router"].table is not None and token_ids is not None:
            arguments["token_ids"] = token_ids.contiguous()
        padding = self._padding(len(x)) if self.runner.router.masks_padding else None
        return expert_block(x, norm=norm, padding=padding, **arguments)

    def _forward_impl(
        self, theirs: Callable[..., Any], x: Tensor, logits: Tensor, shared_input: Tensor | None, token_ids: Any = None
    ) -> Any:
        """Runs inside vLLM's operator, so it may go by the number of rows in a compiled model too."""
        ahead, self.ahead = self.ahead, None
        if ahead and (ahead[0].data_ptr(), ahead[0].shape) == (x.data_ptr(), x.shape):
            return ahead[1]
        if shared_input is None and self.serves(x):
            return self.run(x, token_ids)
        if self._logits:
            logits = self._logits(x)[0] if self.gate.return_bias else self._logits(x)
        if shared_input is not None:  # a model that calls this itself wants the two results apart
            return theirs(x, logits, shared_input, token_ids)
        if self.shared:
            shared, routed = theirs(x, logits, x, token_ids)
            return torch.add(shared, routed, alpha=self.scale)
        routed = theirs(x, logits, None, token_ids)
        return routed if self.scale == 1 else routed.mul_(self.scale)

    def attach(self) -> None:
        """The runner's `forward` is left with nothing to scale or add, and still sums the ranks."""
        runner = self.runner
        self._padding = importlib.import_module(f"{ROUTERS}.base_router").get_moe_padding_mask
        shared, runner._shared_experts = runner._shared_experts, None
        with_one_result, runner._shared_experts = runner._select_forward(), shared
        seams.replace(
            runner,
            _forward_entry=with_one_result,
            _forward_impl=partial(self._forward_impl, runner._forward_impl),
            apply_routed_input_transform=lambda x: (x, None),
            routed_scaling_factor=1.0,
        )
        if runner.gate is None:  # the caller's own call of the gate then hands on the tokens as the logits
            self._logits = self.gate.forward
            self.gate.forward = (lambda x: (x, None)) if self.gate.return_bias else (lambda x: x)


class NormBeforeExperts(NormBefore):
    """The block runs where the model calls its norm, and the result waits for the runner."""

    def __init__(self, module: Any, offset: float, block: FusedExperts) -> None:
        self.module, self.offset, self.block = module, offset, block

    def _forward(self, theirs: Callable[..., Any], x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None or not is_eager_matrix(x) or not self.block.serves(x):
            return theirs(x, residual)
        norm = self.stage(x, residual)
        assert norm.out is not None
        self.block.ahead = norm.out, self.block.run(x, norm=norm)
        return norm.out, norm.residual_out
