"""How near a loaded Qwen3 MoE model's layers are to its checkpoint, and which of them the plugin has taken."""

import torch
from vllm_host import error
from vllm_layers import tokens

# isort: split
from vllm.forward_context import set_forward_context

from sm12x_gemm import reference
from sm12x_gemm.clients.vllm import bf16_linear, linear_kernels


def routed(loaded, x, ids, weights):
    """The whole MoE block, with this routing in place of vLLM's compiled top-k."""
    block = loaded.model.model.layers[0].mlp
    block.experts.router._compute_routing = lambda *args, **kwargs: (weights.to(x.device), ids.to(x.device))
    with set_forward_context(None, loaded.config, num_tokens=len(x)):
        return block(x).cpu()


def routing(count):
    """The last token is padding, if there are several."""
    weights, ids = torch.rand(count, 4, generator=torch.manual_seed(count)).topk(2)
    ids[max(1, count - 1) :] = -1
    return ids.int(), weights


def exact_experts(exact, x, ids, weights, experts=range(4), columns=slice(None), limit=torch.inf):
    x, total = x.cpu().double(), 0
    for expert in experts:
        gate, up, down = (exact[f"mlp.experts.{expert}.{part}_proj"] for part in ("gate", "up", "down"))
        hidden = torch.nn.functional.silu((x @ gate.T).clamp(max=limit)) * (x @ up.T).clamp(-limit, limit)
        total += (weights * (ids == expert)).sum(-1, keepdim=True) * (hidden[:, columns] @ down[:, columns].T)
    return total


def experts_error(loaded, exact, count, **share):
    x, choice = tokens(count, 256, loaded.device), routing(count)
    return error(routed(loaded, x, *choice), exact_experts(exact, x, *choice, **share))


def exact_qkv(exact, x, form):
    x = reference.linear_input(x.cpu(), torch.ones(1), form == "fp8" and len(x) > 16)
    return x @ torch.cat([exact[f"self_attn.{part}_proj"] for part in "qkv"]).T


def qkv_error(loaded, exact):
    """With few tokens, which this library keeps in 16 bits."""
    result, _ = loaded.model.model.layers[0].self_attn.qkv_proj(x := tokens(3, 256, loaded.device))
    return error(result.cpu(), exact_qkv(exact, x, None))


def owners(loaded):
    layer = loaded.model.model.layers[0]
    ours = {
        "moe": "sm12x_gemm" in layer.mlp.experts.routed_experts.quant_method.apply.__module__,
        "linear": linear_kernels.kernel_of(layer.self_attn.qkv_proj),
        "bf16_linear": bf16_linear.is_taken(layer.mlp.gate),
    }
    return " ".join(part for part, is_ours in ours.items() if is_ours)
