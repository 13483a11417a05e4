"""The layer of routed experts. Nothing is rounded before the result, unless the caller asks for quantising."""

import torch
from torch import Tensor

from ..base.encoding import FP8
from ..base.formats import FEW_TOKENS, Quantising
from ..weights.formats import format_of_tensors
from ..weights.weight import Weight
from .linear_layer import (
    as_quantised,
    dequantise_weight,
    integers_of,
    is_by_row,
    is_integer,
    most_exact_rows_on,
    tensors_of,
)
from .stages import activated

ExpertWeight = Weight | Tensor | tuple[Tensor, ...]


def one_expert(weight: ExpertWeight, expert: int, interleaved: bool = False) -> Tensor:
    if isinstance(weight, Weight) and is_integer(weight):
        return integers_of(weight, expert)
    values, *scales = (part[expert] for part in tensors_of(weight))
    if scales and scales[0].dim() == 3:  # the gate's rows and the up rows each have blocks of their own
        return torch.cat([dequantise_weight(*part) for part in zip(values.chunk(2), scales[0], strict=True)])
    if scales and scales[-1].shape == (2,):  # one for the gate's rows and one for the up rows
        half = len(values) // 2
        scales[-1] = scales[-1].repeat(half) if interleaved else scales[-1].repeat_interleave(half)
    return dequantise_weight(values, *scales)


def quantises_slots(
    topk_ids: Tensor, w13: ExpertWeight, w2: ExpertWeight, expert_map: Tensor | None, wish: Quantising
) -> bool:
    """What `quantize_input` means for a call of `moe`."""
    if wish != "prefill":
        return bool(wish)
    halves = tensors_of(w13), tensors_of(w2)
    most = [most_exact_rows_on(topk_ids.device, half) for half in (w13, w2)]
    if most[0] is None or most[1] is None or format_of_tensors(*halves[0][:2]) != format_of_tensors(*halves[1][:2]):
        return False
    ids = len(halves[0][0] if expert_map is None else expert_map)
    return not most[0] or (topk_ids.numel() > most[0] * ids and len(topk_ids) > FEW_TOKENS)


def moe(
    x: Tensor,
    w13: ExpertWeight,
    w2: ExpertWeight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    activation: str = "silu",
    swiglu_limit: float | None = None,
    expert_map: Tensor | None = None,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    output_scale: float = 1.0,
    quantize_input: Quantising = False,
    out: Tensor | None = None,
) -> Tensor:
    """Each token's weighted sum of its experts' results. A slot whose id is out of range adds nothing."""

    first, quantises = tensors_of(w13), quantises_slots(topk_ids, w13, w2, expert_map, quantize_input)

    def as_input(rows: Tensor, are_tokens: bool) -> Tensor:
        """Only the tokens can have a scale for each row. The activations have one for each 128."""
        if not quantises:
            return rows.double()
        to_nvfp4 = first[1].dtype == FP8
        return as_quantised(rows, to_nvfp4, are_tokens and (to_nvfp4 or is_by_row(first)))

    experts = len(first[0])
    local = list(range(experts)) if expert_map is None else expert_map.tolist()
    total = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for chosen in topk_ids.unique().tolist():
        if not (0 <= chosen < len(local) and 0 <= (expert := local[chosen]) < experts):
            continue
        tokens, choices = (topk_ids == chosen).nonzero(as_tuple=True)
        both = as_input(x[tokens], True) @ one_expert(w13, expert, activation == "swigluoai").T
        hidden = activated(both if w13_bias is None else both + w13_bias[expert], activation, swiglu_limit)
        result = as_input(hidden, False) @ one_expert(w2, expert).T
        result = result if w2_bias is None else result + w2_bias[expert]
        total.index_add_(0, tokens, result * topk_weights[tokens, choices, None])
    return (torch.empty_like(x) if out is None else out).copy_(total * output_scale)
