"""The expert block. Only the normed tokens and the result are rounded, unless the caller asks for quantising."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..base.formats import Quantising
from .expert_layer import ExpertWeight, moe, one_expert
from .linear_layer import multiplied_tokens, quantises_at, tensors_of
from .stages import activated, normed

_SCORINGS = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}


def _best(keys: Tensor, count: int) -> Tensor:
    """Of equal keys the first wins, and a NaN beats all."""
    return keys.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def router_logits(tokens: Tensor, router: Any) -> Tensor:
    logits = tokens.double() @ router.weight.double().T
    return logits if router.bias is None else logits + router.bias


def chosen_experts(logits: Tensor, router: Any, token_ids: Tensor | None = None) -> Tensor:
    """int64 [T, top_k], best first. A token that the table lacks gets -1."""
    if router.table is not None and token_ids is not None:
        is_listed = (token_ids >= 0) & (token_ids < len(router.table))
        ids = router.table[token_ids * is_listed].long()
        return ids.where(is_listed[:, None] & (ids >= 0) & (ids < logits.shape[1]), -1)
    keys = logits if router.choice_bias is None else _SCORINGS[router.scoring](logits) + router.choice_bias
    if router.top_groups == router.groups:
        return _best(keys, router.top_k)
    size = keys.shape[1] // router.groups
    worth = keys.unflatten(1, (router.groups, size)).topk(1 if router.choice_bias is None else 2).values.sum(-1)
    groups = _best(worth, router.top_groups).sort().values
    allowed = (groups[:, :, None] * size + torch.arange(size, device=keys.device)).flatten(1)
    return allowed.gather(1, _best(keys.gather(1, allowed), router.top_k))


def chosen_weights(logits: Tensor, router: Any, ids: Tensor) -> Tensor:
    weights = _SCORINGS[router.scoring](logits).gather(1, ids.long().clamp(min=0)).where(ids >= 0, 0)
    return router.scale * (weights / (weights.sum(1, keepdim=True) + 1e-20) if router.renormalize else weights)


def _shared_product(tokens: Tensor, weight: ExpertWeight, wish: Quantising, interleaved: bool = False) -> Tensor:
    """A weight with a scale for its gate rows and one for its up rows takes no quantised tokens.

    On quantised tokens it is a linear layer, whose input and result have 16 bits. That decides many of the next codes.
    """
    real = one_expert(tree_map_only(Tensor, lambda part: part[None], weight), 0, interleaved)
    if not (wish and tensors_of(weight)[-1].shape != (2,) and quantises_at(tokens, weight, "prefill")):
        return tokens.double() @ real.T
    rounded = tokens.bfloat16() if tokens.dtype == torch.float64 else tokens
    return (multiplied_tokens(rounded, weight, True) @ real.T).bfloat16().double()


def sum_of_experts(
    tokens: Tensor,
    w13: ExpertWeight,
    w2: ExpertWeight,
    ids: Tensor,
    weights: Tensor,
    shared: Any = None,
    padding: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """In float64, for choices that have been made. `options` are those of `moe`."""
    total = moe(tokens, w13, w2, ids, weights, **options, out=tokens.double())
    if shared is not None:
        wish, activation = options.get("quantize_input", False), options.get("activation", "silu")
        both = _shared_product(tokens, shared.w13, wish, activation == "swigluoai")
        result = _shared_product(activated(both, activation, options.get("swiglu_limit")), shared.w2, wish)
        if shared.gate is not None:
            result *= torch.sigmoid(tokens.double() @ shared.gate.double().view(-1, 1))
        total += result
    return total if padding is None else total.masked_fill(padding[:, None], 0)


def expert_block(
    x: Tensor,
    router: Any,
    w13: ExpertWeight,
    w2: ExpertWeight,
    *,
    shared: Any = None,
    norm: Any = None,
    activation: str = "silu",
    swiglu_limit: float | None = None,
    expert_map: Tensor | None = None,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    quantize_input: Quantising = False,
    padding: Tensor | None = None,
    token_ids: Tensor | None = None,
    topk_ids: Tensor | None = None,
    topk_weights: Tensor | None = None,
    decode_only: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The weighted sum of each token's best experts, and of the shared one."""
    tokens = x if norm is None else normed(x, norm)
    ids = chosen_experts(logits := router_logits(tokens, router), router, token_ids)
    ids = ids if padding is None else ids.masked_fill(padding[:, None], -1)
    weights = chosen_weights(logits, router, ids)
    options = {"activation": activation, "swiglu_limit": swiglu_limit, "expert_map": expert_map}
    options |= {"w13_bias": w13_bias, "w2_bias": w2_bias, "quantize_input": quantize_input}
    total = sum_of_experts(tokens, w13, w2, ids, weights, shared, padding, **options)
    for place, value in ((topk_ids, ids), (topk_weights, weights)):
        if place is not None:
            place.copy_(value)
    return (torch.empty_like(x) if out is None else out).copy_(total)
