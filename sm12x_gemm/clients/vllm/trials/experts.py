"""The trial of a layer of experts, from the router's logits to the sum with a shared expert."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from .... import reference
from ....core import runtime
from ....prewarm.trials import EXPERTS, HIDDEN, TOP_K, WIDTH
from ....weights.weight import Weight
from ...experts import HALVES, unloaded_weights
from ...rows import accepted_layout
from ...seams import Seam
from ..expert_adapters import GPT_OSS, Adapter
from ..model import LAYERS, Model
from . import checkpoints, throwaway

FACTORY = Seam(f"{LAYERS}.fused_moe:FusedMoEFactory")
SHARE = 0.25

Projection = tuple[dict[str, Tensor], Weight]  # a checkpoint's tensors by their names' ends, and what they stand for


class _SharedExpert(torch.nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * SHARE


def _stacked(experts: list[list[Any]]) -> Any:
    """Each expert's parts, which are tensors or Weights, as `moe` takes them. vLLM's loader has no part in this."""

    def joined(*parts: Tensor | None) -> Tensor | None:
        tensors = [each for each in parts if each is not None]
        if not tensors:
            return None
        return torch.cat(tensors) if tensors[0].dim() else torch.stack(tensors).squeeze(0)

    whole = [tree_map(joined, *parts) for parts in experts]
    return tree_map(lambda *each: None if each[0] is None else torch.stack(each), *whole)


def _checkpoint(draws: throwaway.Draws, tiny: Any, adapter: Adapter) -> dict[str, list[list[Projection]]]:
    """For each half and expert, its projections."""
    method = tiny.quant_method
    layout = accepted_layout(adapter, method, tiny)
    like = adapter.scheme.on_meta((WIDTH, HIDDEN)) if adapter.scheme else unloaded_weights(tiny, layout)["w13"]
    is_float = getattr(method, "uses_meta_device", False) or getattr(tiny, "quantizes_on_load", False)
    stored = adapter.in_checkpoint(method) if adapter.in_checkpoint else layout

    def projection(n: int, k: int, size: float) -> Projection:
        if is_float:
            matrix, weight = checkpoints.drawn_exactly(draws, like, n, k, size)
            tensors = {"weight": matrix.to(tiny.params_dtype)}
        else:
            tensors, weight = checkpoints.drawn(draws, stored, like, n, k, size)
        bias = {"bias": draws.normal(n).to(tiny.params_dtype)} if tiny.moe_config.has_bias else {}
        return tensors | bias, weight

    # The up rows are larger than the gate rows, so a swap shows.
    sizes = (1.0, 2.0)[: tiny.moe_config.w13_num_shards]
    return {
        "w13": [[projection(WIDTH, HIDDEN, size) for size in sizes] for _ in range(EXPERTS)],
        "w2": [[projection(HIDDEN, WIDTH, 1.0)] for _ in range(EXPERTS)],
    }


def _load(layer: Any, adapter: Adapter, checkpoint: dict[str, list[list[Projection]]]) -> None:
    tiny = layer.routed_experts
    if adapter.method == GPT_OSS:  # its checkpoints stack the experts, and its model hands those tensors over whole
        for half in HALVES:
            for ending, tensor in _stacked([[tensors for tensors, _ in each] for each in checkpoint[half]]).items():
                parameter = getattr(tiny, name := f"{half}_{ending}")
                parameter.weight_loader(parameter, tensor, weight_name=name, shard_id=None, expert_id=None)
        return
    names = {"w13": (tiny.ckpt_gate_proj_name, tiny.ckpt_up_proj_name), "w2": (tiny.ckpt_down_proj_name,)}
    named = [
        (f"{expert}.{name}.{ending}", tensor)
        for half in HALVES
        for expert, projections in enumerate(checkpoint[half])
        for name, (tensors, _) in zip(names[half], projections, strict=False)
        for ending, tensor in tensors.items()
    ]
    list(layer.load_weights(named))


def build(real: Any) -> Any:
    """A tiny MoERunner around experts like `real`. Call it under a throwaway configuration."""
    return FACTORY.find()(
        num_experts=EXPERTS,
        top_k=TOP_K,
        hidden_size=HIDDEN,
        intermediate_size=WIDTH,
        params_dtype=real.params_dtype,
        renormalize=True,
        activation=real.activation.value,
        swiglu_limit=real.swiglu_limit,
        swiglu_alpha=real.swiglu_alpha,
        swiglu_beta=real.swiglu_beta,
        has_bias=real.moe_config.has_bias,
        ckpt_names=(real.ckpt_gate_proj_name, real.ckpt_down_proj_name, real.ckpt_up_proj_name),
        routed_experts_cls=type(real),
        shared_experts=_SharedExpert(),
        quant_config=real.quant_config,
        prefix=real.layer_name,
        tp_size=1,
        dp_size=1,
        pcp_size=1,
    )


def run(
    model: Model, real: Any, adapter: Adapter, activation: str, quantize_input: Any, take: Callable[[Any], None]
) -> list[tuple[Tensor, Tensor]]:
    """A layer like `real`. `take` moves its routed experts onto this library."""
    draws, limit, device = throwaway.Draws(), real.swiglu_limit, runtime.current_device()
    with throwaway.configuration(model) as config:
        layer = build(real)
        throwaway.require_same_method(layer.routed_experts, real)
        with torch.device("cpu"):
            checkpoint = _checkpoint(draws, layer.routed_experts, adapter)
            # Any limit must cut some values off. Token t prefers experts t and t + 1, so that every expert is used.
            x = draws.tokens(min(limit or 1.0, 16.0)).to(model.dtype)
            logits = torch.stack([torch.tensor([2.0, 1.5, 0, -1]).roll(token) for token in range(len(x))]).to(x.dtype)
            weights, ids = logits.float().topk(TOP_K)
            w13, w2 = (_stacked([[weight for _, weight in each] for each in checkpoint[half]]) for half in HALVES)
            options = {"activation": activation, "swiglu_limit": limit, "quantize_input": quantize_input} | {
                f"{half}_bias": _stacked([[tensors.get("bias") for tensors, _ in each] for each in checkpoint[half]])
                for half in HALVES
            }
            routed = reference.moe(x, w13, w2, ids, weights.softmax(-1), **options)
        take(layer.routed_experts)
        _load(layer, adapter, checkpoint)
        throwaway.finish_loading(model, layer)
        with throwaway.forward_pass(config):
            return [(layer(x.to(device, copy=True), logits.to(device)), routed.float() + x.float() * SHARE)]
