"""The trial of the hyper-connections: the forward pass of V4's layer, against vLLM's PyTorch form of its kernels."""

import copy
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ....core import runtime
from ....ops.mhc.problem import STREAMS
from ... import seams
from ...layers import MHC_PARAMETERS
from ...seams import Seam
from . import throwaway

PRE, POST = (Seam(f"vllm.model_executor.kernels.mhc.torch:mhc_{step}_torch") for step in ("pre", "post"))


def _stand_in(real: Any, draws: throwaway.Draws) -> Any:
    """A copy of the layer with random gates and norms, whose attention and experts only reverse their input."""
    layer, device = copy.copy(real), runtime.current_device()
    own: dict[str, Any] = {"_modules": {}, "_parameters": {}, "use_sequence_parallel": False}
    own |= {"attn": lambda positions, x, *more: x.flip(1), "ffn": lambda x, *more: x.flip(1)}
    for name in chain(*MHC_PARAMETERS.values()):
        shape = getattr(real, name).shape
        own[name] = (draws.normal(*shape) / (shape[1] ** 0.5 if len(shape) > 1 else 1)).to(device)
    for name in (f"{sublayer}_norm" for sublayer in MHC_PARAMETERS):
        weight = (1 + draws.normal(real.hidden_size) / 4).bfloat16().to(device)
        own[name] = SimpleNamespace(weight=weight, variance_epsilon=getattr(real, name).variance_epsilon)
    own["hc_attn_fn_broadcast"] = own["hc_attn_fn"].unflatten(1, (STREAMS, -1)).sum(1)
    vars(layer).update(own)
    return layer


def _expected(layer: Any, residual: Tensor) -> Tensor:
    constants = layer.rms_norm_eps, layer.hc_eps, layer.hc_eps, layer.hc_post_alpha, layer.hc_sinkhorn_iters
    for sublayer, names in MHC_PARAMETERS.items():
        gates = (getattr(layer, name) for name in names)
        post, comb, x = PRE.find()(residual, *gates, *constants)
        norm = getattr(layer, f"{sublayer}_norm")
        x = torch.rms_norm(x.float(), x.shape[1:], norm.weight.float(), norm.variance_epsilon)
        residual = POST.find()(x.bfloat16().flip(1), residual, post, comb)
    return residual


@torch.no_grad()
def run(real: Any, hooks: tuple[Seam, ...]) -> list[tuple[Tensor, Tensor]]:
    """As the first layer, which gets one stream, and as a later one."""
    draws, device = throwaway.Draws(), runtime.current_device()
    layer, positions = _stand_in(real, draws), torch.arange(throwaway.TOKENS, device=device)
    embedded = draws.normal(throwaway.TOKENS, real.hidden_size).bfloat16().to(device)
    # Streams that are alike would hide a change in how they are mixed.
    streams = (draws.normal(throwaway.TOKENS, STREAMS, real.hidden_size) * 4).bfloat16().to(device)
    with seams.hooked(*hooks):
        first = x, _, post, comb = layer.forward(embedded, positions, None)
        given = embedded[:, None].repeat(1, STREAMS, 1), POST.find()(x, streams, post, comb)
        later = layer.forward(x, positions, None, post_mix=post, res_mix=comb, residual=streams)
        return [
            (POST.find()(*state), _expected(layer, each)) for state, each in zip((first, later), given, strict=True)
        ]
