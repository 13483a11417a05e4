"""expert_block: from a layer's tokens to the sum of all their experts."""

from typing import Literal

import torch
from torch import Tensor

from ...base.encoding import require
from ...base.formats import FEW_TOKENS
from ...base.scalars import at_most
from ...weights.weight import unpacked
from ..matmul.activation import checked_limit
from ..matmul.norm import Norm, norm_parts
from ..moe.calls import ExpertWeight, check_quantising
from ..moe.problem import MAX_TOKENS
from . import launch
from .arguments import CALL, Router, SharedExpert, router_parts, shared_parts
from .problem import MAX_HIDDEN


def expert_block(
    x: Tensor,
    router: Router,
    w13: ExpertWeight,
    w2: ExpertWeight,
    *,
    shared: SharedExpert | None = None,
    norm: Norm | None = None,
    activation: str = "silu",
    swiglu_limit: float | None = None,
    expert_map: Tensor | None = None,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    quantize_input: bool | Literal["prefill"] = False,
    padding: Tensor | None = None,
    token_ids: Tensor | None = None,
    topk_ids: Tensor | None = None,
    topk_weights: Tensor | None = None,
    decode_only: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """A norm, a router with its top-k, the routed experts, a shared expert and their sum: three launches to 16 tokens.

        h = norm(x)
        out = moe(h, w13, w2, *router(h)) + shared(h)

    The top-k is exact on float32 logits, and the lower expert wins a tie.

    Args:
        x: bfloat16 or float16 [T, H].
        router: A `Router`.
        w13, w2, activation, swiglu_limit, w13_bias, w2_bias: As in `moe`.
        shared: A `SharedExpert`.
        norm: A `Norm`, with any residual.
        expert_map: int32, with an entry for each of the router's experts: its place in w13 and w2, or -1 to skip it.
        quantize_input: As in `moe`. Unless it is False, the shared expert has `linear`'s "prefill".
        padding: bool [T]. A row that is True reads no expert, and gets zeros and the ids -1.
        token_ids: int32 or int64 [T], for a router with a table. A token outside the table gets the ids -1.
        topk_ids, topk_weights: Where to write the choices, best first: contiguous int32 and float32 [T, top_k].
        decode_only: Refuses more than 16 tokens, so that warm-ups and manifests leave out the kernels for those.
        out: Where to write the result. It may be x.

    Returns:
        [T, H] in the type of x.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape, value, alignment or device.
    """
    require(CALL, "x", x, (torch.bfloat16, torch.float16), (2,))
    limit = checked_limit(CALL, activation, swiglu_limit)
    check_quantising(CALL, quantize_input)
    at_most(CALL, "the number of tokens in x", len(x), FEW_TOKENS if decode_only else MAX_TOKENS)
    at_most(CALL, "the hidden size (the columns of x)", x.shape[1], MAX_HIDDEN)
    (first_format, *first), (second_format, *second) = unpacked(CALL, "w13", w13), unpacked(CALL, "w2", w2)
    (routing, choosing), (sharing, shared_formats) = router_parts(router), shared_parts(shared)
    norming, normed, norm_numbers = norm_parts(CALL, norm)
    out = x.new_empty(x.shape) if out is None else out
    inputs = [x, *first, w13_bias, *second, w2_bias, expert_map, *routing, *sharing, *norming, padding, token_ids]
    options = (first_format, second_format), choosing, shared_formats, norm_numbers, activation, limit
    launch.expert_block(
        CALL, inputs, [*normed, topk_ids, topk_weights, out], (*options, quantize_input, bool(decode_only))
    )
    return out
