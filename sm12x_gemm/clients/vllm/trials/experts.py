"""The trial of a layer of experts, from the router's logits to the sum with a shared expert."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .... import reference
from ....core import runtime
from ....prewarm.trials import EXPERTS, HIDDEN, TOP_K, WIDTH
from ....weights.schemes import SCHEMES
from ...seams import Seam
from ..model import LAYERS, Model
from . import throwaway

FACTORY = Seam(f"{LAYERS}.fused_moe:FusedMoEFactory")
# Each projection's shape, and the size of its values.
PROJECTIONS = {"gate_proj": (WIDTH, HIDDEN, 1.0), "up_proj": (WIDTH, HIDDEN, 2.0), "down_proj": (HIDDEN, WIDTH, 1.0)}
SHARE = 0.25


class _SharedExpert(torch.nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * SHARE


def _stacked(checkpoint: dict[tuple[int, str], dict[str, Tensor]], *projections: str) -> tuple[Tensor, ...]:
    """A weight of `moe`, laid out here and not by vLLM's loader."""

    def of_expert(expert: int, ending: str) -> Tensor:
        parts = [checkpoint[expert, projection][ending] for projection in projections]
        return torch.cat(parts) if parts[0].dim() else torch.stack(parts).squeeze(0)

    endings = checkpoint[0, projections[0]]
    return tuple(torch.stack([of_expert(expert, ending) for expert in range(EXPERTS)]) for ending in endings)


def run(
    model: Model, real: Any, form: str, quantize_input: Any, take: Callable[[Any], None]
) -> list[tuple[Tensor, Tensor]]:
    """A layer like `real`, whose weights are in `form`. `take` moves its routed experts onto this library."""
    draws, limit, device = throwaway.Draws(), real.swiglu_limit, runtime.current_device()
    checkpoint = {
        (expert, projection): draws.weight(SCHEMES[form], *sizes)
        for expert in range(EXPERTS)
        for projection, sizes in PROJECTIONS.items()
    }
    # Any limit must cut some values off. Token t prefers experts t and t + 1, so that every expert is used.
    x = draws.tokens(min(limit or 1.0, 16.0))
    with torch.device("cpu"):
        logits = torch.stack([torch.tensor([2.0, 1.5, 0, -1]).roll(token) for token in range(len(x))]).bfloat16()
        weights, ids = logits.float().topk(TOP_K)
        w13, w2 = _stacked(checkpoint, "gate_proj", "up_proj"), _stacked(checkpoint, "down_proj")
        routed = reference.moe(x, w13, w2, ids, weights.softmax(-1), swiglu_limit=limit, quantize_input=quantize_input)

    with throwaway.configuration(model) as config:
        layer = FACTORY.find()(
            num_experts=EXPERTS,
            top_k=TOP_K,
            hidden_size=HIDDEN,
            intermediate_size=WIDTH,
            renormalize=True,
            swiglu_limit=limit,
            shared_experts=_SharedExpert(),
            quant_config=real.quant_config,
            prefix=real.layer_name,
            tp_size=1,
            dp_size=1,
            pcp_size=1,
        )
        throwaway.require_same_method(layer.routed_experts, real)
        take(layer.routed_experts)
        named = [
            (f"{expert}.{projection}.{ending}", tensor)
            for (expert, projection), tensors in checkpoint.items()
            for ending, tensor in tensors.items()
        ]
        list(layer.load_weights(named))
        throwaway.finish_loading(model, layer)
        with throwaway.forward_pass(config):
            return [(layer(x.to(device, copy=True), logits.to(device)), routed.float() + x.float() * SHARE)]
