"""The part `fusion`: finds the gates, norms and projections that can share a call of `linear`.

It joins only layers that `linear` or `bf16_linear` has taken, and only in code whose very text has been read.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from ...base.formats import FEW_TOKENS
from ...core import runtime
from ...ops.matmul.activation import Activation
from ...ops.matmul.norm import Norm
from ...reference import stages
from ...weights.crossing import most_exact_rows
from ...weights.formats import FORMATS
from .. import kernels, seams
from ..parts import Part, Trial, first
from ..seams import Seam
from . import bf16_linear
from .fused_layers import Mlp, NormBefore, Product, Projections
from .linear import LINEAR
from .linear_kernels import kernel_of
from .model import LAYERS, Model, is_batch_invariant
from .trials import throwaway

UNREAD = "the code around its layers has not been read"
LINEARS = (
    Seam(f"{LINEAR}:ColumnParallelLinear.forward", sources=("4a9527741c2a",)),
    Seam(f"{LINEAR}:RowParallelLinear.forward", sources=("fdd0bdadb8cf",)),
    Seam(f"{LINEAR}:ReplicatedLinear.forward", sources=("b122924af1ad",)),
    Seam(f"{LAYERS}.fusion.fused_act_quant:maybe_fused_act_quant", "act_fn, x, linear"),
)
# The forward passes of the MLPs: DeepSeek's and Qwen3's, Qwen3 MoE's, Gemma 3's, Gemma 4's and Llama's.
MLP_SOURCES = ("ab63fe100a57", "5913a180a3d5", "7e00f1ca2e23", "eef02ca0413d", "e6a68f19bb91")
# That of Llama and Qwen2 in transformers, and what rewrites it for vLLM.
REWRITTEN_SOURCE = "03df2d7685cf"
REWRITER = Seam("vllm.model_executor.models.transformers.fusers.glu:GLUFuser", sources=("3903255ab91c",))

QWEN = Seam("vllm.models.qwen3_5.nvidia.model:Qwen3_5DecoderLayer")
QWEN_READ = (
    Seam(f"{QWEN.target}.forward", sources=("556b1e1d96d9",)),
    Seam("vllm.models.qwen3_5.nvidia.model:Qwen3_5RMSNorm.forward_fused", sources=("7fa1fe4c2675", "02f072dca7ab")),
    Seam("vllm.model_executor.models.qwen3_next:Qwen3NextAttention.forward", sources=("a4a05c37d86a", "7b552a262776")),
    Seam(f"{LAYERS}.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention.forward_cuda", sources=("b5802c96e4fd",)),
)
V32 = Seam("vllm.models.deepseek_v32.nvidia.model:DeepseekV32DecoderLayer")
V32_READ = (
    Seam(f"{V32.target}.forward", sources=("daeaa9c730d7",)),
    Seam("vllm.models.deepseek_v32.attention:DeepseekV32Attention.forward", sources=("a5373face78c", "ceb653a07b5d")),
)

Fusion = Mlp | Projections | NormBefore


def product_of(layer: Any) -> Product | None:
    """None unless a part has taken the layer, and its forward pass is the product alone."""
    if layer is None or getattr(layer, "gather_output", False) or layer.skip_bias_add:
        return None
    if kernel := kernel_of(layer):
        gpu, quantises = (
            runtime.runtime_for(runtime.current_device()).gpu,
            kernel.quantize_input and not kernel.most_rows,
        )
        crossing = most_exact_rows(FORMATS[kernel.layout.format], 128, gpu) if quantises else None
        return Product(layer, kernel, kernel.described, crossing or inf)
    return Product(layer, None, bf16_linear.described(layer), inf) if bf16_linear.is_taken(layer) else None


def gate_of(act: Any) -> tuple[Activation, float | None] | None:
    kind = type(act).__name__
    if kind == "SiluAndMulWithClamp":
        return ("silu", act.swiglu_limit) if (act.alpha, act.beta) == (1, 0) else None
    if kind == "GeluAndMul":
        return "gelu_tanh" if act.approximate == "tanh" else "gelu", None
    return ("silu", None) if kind == "SiluAndMul" else None


def _mlp(module: Any) -> Mlp | None:
    children = dict(module.named_children())
    gate_up, down, act = map(children.get, ("gate_up_proj", "down_proj", "act_fn"))
    act = getattr(act, "act", act)  # the backend for transformers wraps it
    kinds = type(gate_up).__name__, type(down).__name__
    if kinds != ("MergedColumnParallelLinear", "RowParallelLinear") or not (gate := gate_of(act)):
        return None
    assert gate_up is not None and down is not None
    is_plain = down.bias is None and down.input_is_parallel and gate_up.input_size == down.output_size
    products = product_of(gate_up), product_of(down)
    is_halved = gate_up.output_partition_sizes == [down.input_size_per_partition] * 2
    return (
        Mlp(module, products[0], products[1], act, *gate)
        if is_plain and is_halved and products[0] and products[1]
        else None
    )


def _is_read(module: Any) -> bool:
    if QWEN.is_class_of(module) or V32.is_class_of(module):
        return all(map(Seam.exists, (*LINEARS, *(QWEN_READ if QWEN.is_class_of(module) else V32_READ))))
    source, is_rewritten = seams.digest(type(module).forward), "forward" in vars(module)
    is_known = source == REWRITTEN_SOURCE and REWRITER.exists() if is_rewritten else source in MLP_SOURCES
    return is_known and all(map(Seam.exists, LINEARS))


def _projections(*layers: Any, wants_all: Callable[[], bool] = lambda: True) -> Projections | None:
    products = [product_of(each) for each in layers]
    return Projections([each for each in products if each], wants_all) if products[0] else None


def _in_decoder_layer(layer: Any) -> Iterator[Fusion]:
    """An expert block's norm is left, as the part `expert_block` may want it."""
    offset, queries = 1.0 * QWEN.is_class_of(layer), None
    if hasattr(layer, "linear_attn"):
        inputs = _projections(layer.linear_attn.in_proj_qkvz, layer.linear_attn.in_proj_ba)
    elif offset:
        inputs = _projections(layer.self_attn.qkv_proj)
    else:
        attention = layer.self_attn
        of_indexer = partial(getattr, attention.indexer)
        joined = partial(_projections, wants_all=lambda: not attention.skip_topk)
        inputs = joined(attention.fused_qkv_a_proj, of_indexer("wk_weights_proj", None))
        queries = joined(attention.q_b_proj, of_indexer("wq_b", None))
    if queries and len(queries.products) > 1:
        yield queries
    if inputs:
        yield from (inputs, NormBefore(layer.input_layernorm, offset, inputs))
    if mlp := getattr(layer.mlp, "sm12x_mlp", None):
        yield NormBefore(layer.post_attention_layernorm, offset, mlp)


def _fusions(module: Any) -> list[Fusion]:
    if QWEN.is_class_of(module) or V32.is_class_of(module):
        return list(_in_decoder_layer(module))
    return [mlp] if (mlp := _mlp(module)) else []


def _layers(model: Model) -> dict[str, Any]:
    """An MLP comes before its decoder layer, whose norm may then join it."""
    return {name: module for name, module in reversed(model.modules.items()) if _fusions(module)}


def _survey(model: Model, module: Any) -> None:
    """Makes each call that the module's fusions may make, on the meta device."""
    for fusion in _fusions(module):
        readers = fusion.readers if isinstance(fusion, NormBefore) else fusion
        x = torch.empty((1, readers.first.layer.input_size), dtype=model.dtype, device="meta")
        readers.survey(x, fusion.stage(x, x) if isinstance(fusion, NormBefore) else None)


def _why_not(model: Model, module: Any) -> str | None:
    is_split = getattr(module, "use_sequence_parallel", False) or getattr(
        module, "use_attn_reduce_scatter_for_moe", False
    )
    return (
        model.why_unread
        or model.why_weights_stay
        or first(
            {
                # What is fused depends on the number of rows.
                "batch invariance is on": is_batch_invariant(),
                "sequence parallelism is on": is_split,
                "micro-batching is on": model.config.parallel_config.use_ubatching,
                UNREAD: not _is_read(module),
            }
        )
        or kernels.load_call(partial(_survey, model, module))
    )


def _on_one_stream(net: Any, theirs: Callable[..., Tensor], stream: Any, x: Tensor, **options: Any) -> Tensor:
    """The delta net would fork a stream for a projection that has been made already."""
    net._ba_stream = stream if len(x) > FEW_TOKENS else None
    return theirs(x, **options)


def _take(model: Model, module: Any) -> None:
    for fusion in _fusions(module):
        fusion.attach()
        if isinstance(fusion, Projections) and len(fusion.products) > 1 and hasattr(module, "linear_attn"):
            net = module.linear_attn
            fusion.is_overlapped = net._ba_stream is not None
            net.forward_cuda = partial(_on_one_stream, net, net.forward_cuda, net._ba_stream)


def try_norm(model: Model, fusion: NormBefore) -> list[tuple[Tensor, Tensor]]:
    """What a copy of vLLM's norm gives, beside what ours would."""
    draws, device = throwaway.Draws(), runtime.current_device()
    x, residual, weight = (draws.normal(rows, len(fusion.module.weight)).to(model.dtype) for rows in (3, 3, 1))
    norm = copy.copy(fusion.module)
    norm._parameters = {"weight": torch.nn.Parameter(weight[0].to(device), requires_grad=False)}
    run = norm.forward_cuda if hasattr(norm, "forward_cuda") else norm.forward
    normed, total = run(x.to(device, copy=True), residual.to(device, copy=True))
    stage = Norm(weight[0], norm.variance_epsilon, offset=fusion.offset, residual=residual)
    return [(normed, stages.normed(x, stage)), (total, x + residual)]


def _try(model: Model, module: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """The products have had their trials, and the code between them is known. What remains is vLLM's gate or norm."""
    for fusion in _fusions(module):
        if isinstance(fusion, Mlp):
            x = throwaway.Draws().tokens(2.0 * (fusion.limit or 1)).to(model.dtype)
            gated = fusion.act.forward_cuda(x.to(runtime.current_device()))
            yield gated, stages.activated(x.double(), fusion.activation, fusion.limit)
        elif isinstance(fusion, NormBefore):
            yield from try_norm(model, fusion)


def _trial(model: Model, module: Any) -> Trial:
    variant = tuple(getattr(each, "activation", type(each).__name__) for each in _fusions(module))
    return Trial(Seam.class_of(module), partial(_try, model, module), variant)


PART = Part("fusion", _layers, _why_not, _take, trial=_trial)
