"""The layer of routed experts. Nothing is rounded before the result, unless the caller asks for quantising."""

import torch
from torch import Tensor

from ..base.encoding import matrix_to_nvfp4
from ..weights.weight import Weight
from .linear_layer import dequantise_weight, tensors_of
from .operands import dequantise

ExpertWeight = Weight | Tensor | tuple[Tensor, ...]


def _one_expert(weight: ExpertWeight, expert: int, interleaved: bool = False) -> Tensor:
    values, *scales = (part[expert] for part in tensors_of(weight))
    if scales and scales[-1].shape == (2,):  # one for the gate's rows and one for the up rows
        half = len(values) // 2
        scales[-1] = scales[-1].repeat(half) if interleaved else scales[-1].repeat_interleave(half)
    return dequantise_weight(values, *scales)


def _activate(both: Tensor, activation: str, limit: float | None) -> Tensor:
    gate, up = (both[:, 0::2], both[:, 1::2]) if activation == "swigluoai" else both.chunk(2, dim=1)
    if (limit := 7.0 if limit is None and activation == "swigluoai" else limit) is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "swigluoai":
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    if activation == "gelu_tanh":
        return torch.nn.functional.gelu(gate, approximate="tanh") * up
    if activation == "silu":
        return torch.nn.functional.silu(gate) * up
    raise ValueError(f"moe: activation is {activation!r}, but must be 'silu', 'swigluoai' or 'gelu_tanh'.")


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
    quantize_input: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Each token's weighted sum of its experts' results. A slot whose id is out of range adds nothing."""

    def as_input(rows: Tensor) -> Tensor:
        return dequantise(matrix_to_nvfp4(rows, by_row=True)) if quantize_input else rows.double()

    experts = len(tensors_of(w13)[0])
    local = list(range(experts)) if expert_map is None else expert_map.tolist()
    total = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for chosen in topk_ids.unique().tolist():
        if not (0 <= chosen < len(local) and 0 <= (expert := local[chosen]) < experts):
            continue
        tokens, choices = (topk_ids == chosen).nonzero(as_tuple=True)
        both = as_input(x[tokens]) @ _one_expert(w13, expert, activation == "swigluoai").T
        hidden = _activate(both if w13_bias is None else both + w13_bias[expert], activation, swiglu_limit)
        result = as_input(hidden) @ _one_expert(w2, expert).T
        result = result if w2_bias is None else result + w2_bias[expert]
        total.index_add_(0, tokens, result * topk_weights[tokens, choices, None])
    return (torch.empty_like(x) if out is None else out).copy_(total * output_scale)
