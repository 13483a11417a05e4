"""Sparse MLA on SM12x: vLLM's FlashInfer backends keep their caches and indices, and call this library's kernel.

vLLM refuses to build such a model on SM12x without FlashInfer, so this part is offered before the model is built.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ...ops.attention.calls import flash_mla_with_kvcache
from ...ops.attention.problem import VALUE_DIM, AttentionProblem, format_name
from .. import alias, kernels, seams
from ..parts import Part, Trial, first, named_backend
from ..seams import Seam
from .model import Model, capability
from .trials import attention as trial

V32_TYPES = ("deepseek_v32", "glm_moe_dsa", "glm5_next_text")
V4_TYPES = ("deepseek_v4", "deepseek_v41")  # each has a package of that name, with its own copy of the layer
V32 = Seam("vllm.v1.attention.backends.mla.flashinfer_mla_sparse_sm120:FlashInferMLASparseSM120Impl")
V32_BACKEND = Seam("vllm.v1.attention.backends.mla.flashinfer_mla_sparse:FlashInferMLASparseSM120Backend")
V4_MODULES = {kind: f"vllm.models.{kind}.nvidia.flashinfer_sparse" for kind in V4_TYPES}
V4_LAYERS = {kind: Seam(f"{module}:DeepseekV4FlashInferSM120Attention") for kind, module in V4_MODULES.items()}
# vLLM chooses by the GPU between V4.1's own keys and V4's.
HAS_V41_KEYS = Seam("vllm.models.deepseek_v41.attention:_use_v41_mxfp8_kv_record", "")
# The pattern for the names of vLLM's options that concern sparse attention.
SETTINGS = "mla|sparse(?!.*indexer)"

attend = partial(
    flash_mla_with_kvcache,
    block_table=None,
    cache_seqlens=None,
    head_dim_v=VALUE_DIM,
    tile_scheduler_metadata=None,
    is_fp8_kvcache=True,
)


def _v32_kernel(theirs: object, impl: Any, q: Tensor, kv_cache: Tensor, topk_indices_physical: Tensor) -> Tensor:
    out, _ = attend(
        q[:, None],
        kv_cache[:, :, None],
        indices=topk_indices_physical[:, None],
        softmax_scale=impl.scale,
        kv_format=format_name("v32", q.shape[-1]),
    )
    return out[:, 0]


def _without_dense_prefill(construct: Callable[..., None], impl: Any, *arguments: Any, **options: Any) -> None:
    """vLLM would send short prefills to FlashAttention 2, which its wheel has for SM12x only as PTX."""
    construct(impl, *arguments, **options)
    seams.replace(impl, supports_dense_mha_prefill=False)


def _v4_kernel(
    theirs: object,
    *,
    query: Tensor,
    swa_kv_cache: Tensor,
    workspace_buffer: None,
    sparse_indices: Tensor,
    compressed_kv_cache: Tensor | None,
    out: Tensor,
    bmm1_scale: float,
    sinks: Tensor,
    kv_layout: str,
    swa_topk_lens: Tensor,
    extra_sparse_indices: Tensor | None,
    extra_sparse_topk_lens: Tensor | None,
) -> None:
    """FlashInfer's keywords. A prefill's extra indices come as [T, K], and a decode step's as [T, 1, K]."""
    attend(
        query[:, None],
        swa_kv_cache,
        softmax_scale=bmm1_scale,
        indices=sparse_indices,
        topk_length=swa_topk_lens,
        attn_sink=sinks,
        extra_k_cache=compressed_kv_cache,
        extra_indices_in_kvcache=None if extra_sparse_indices is None else extra_sparse_indices.flatten(1)[:, None],
        extra_topk_length=extra_sparse_topk_lens,
        out=out[:, None],
        kv_format="V41" if swa_kv_cache.shape[-1] == 528 else "V4",
    )


V32_HOOKS = (
    Seam(f"{V32.target}._run_mqa_kernel", "self, q, kv_cache, topk_indices_physical", _v32_kernel),
    Seam(f"{V32.target}.__init__", hook=_without_dense_prefill),
)
V4_HOOKS = {
    kind: (
        Seam(f"{V4_MODULES[kind]}:flashinfer_trtllm_batch_decode_sparse_mla_dsv4", hook=_v4_kernel),
        Seam(f"{layer.target}._get_workspace", "device", lambda theirs, device: None),
    )
    for kind, layer in V4_LAYERS.items()
}
# While the model is built these say that FlashInfer can run it. Later they tell the truth again.
PROBES = tuple(
    Seam(f"vllm.utils.flashinfer:has_flashinfer_sparse_mla_sm120{ending}", hook=lambda theirs, *sizes, **named: True)
    for ending in ("", "_config")
)


def _kind(model: Model) -> str:
    return str(model.target_config.hf_text_config.model_type)


def _hooks(model: Model) -> tuple[Seam, ...]:
    return V4_HOOKS.get(_kind(model), V32_HOOKS)


def _problem_and_rival(model: Model) -> tuple[AttentionProblem, bool]:
    """The layers' problem, and whether FlashInfer can run it here."""
    fields, (has_v32, has_v4) = model.target_config.hf_text_config, (probe.find() for probe in PROBES)
    heads = fields.num_attention_heads // model.config.parallel_config.tensor_parallel_size
    if (kind := _kind(model)) not in V4_TYPES:
        return AttentionProblem(1, heads, "v32", fields.kv_lora_rank + fields.qk_rope_head_dim), has_v32()
    vllm = importlib.import_module(V4_MODULES[kind])
    heads = vllm.pad_to_supported_q_heads(heads)
    width = vllm.required_sm120_sparse_topk(model.config, fields.sliding_window)
    has_own_keys = kind == "deepseek_v41" and HAS_V41_KEYS.find()()
    return AttentionProblem(1, heads, "v41" if has_own_keys else "v4", fields.head_dim), has_v4(heads, width)


def is_sparse(model: Model) -> bool:
    return getattr(model.model_config.hf_text_config, "index_topk", None) is not None


def has_taken(layer: Any) -> bool:
    """Whether this layer of V3.2's kind calls this library."""
    return V32.is_class_of(layer.impl) and V32_HOOKS[0].target in seams.live


def why_attention_stays(model: Model) -> str | None:
    """The reasons that hold on any GPU."""
    kind, chosen = _kind(model), model.config.attention_config
    return (
        model.why_context_is_split
        or model.why_not_bfloat16
        or first(
            {
                f"{kind} has not been tested": kind not in V32_TYPES + V4_TYPES,
                "HiSparse is on": chosen.hisparse_config is not None,
            }
        )
        or named_backend({"--attention-backend": getattr(chosen.backend, "name", chosen.backend)})
    )


def _layers(model: Model) -> dict[str, Any]:
    """One entry stands for them all, since none exists yet."""
    return {"sparse attention": None} if is_sparse(model) and capability()[0] == 12 else {}


def _why_not(model: Model, layer: None) -> str | None:
    if reason := why_attention_stays(model):
        return reason
    seams.require(*_hooks(model))
    problem, flashinfer_works = _problem_and_rival(model)
    if flashinfer_works and not alias.user_asked_for_takeover():
        return "FlashInfer works here, and SM12X_GEMM_TAKEOVER is not 1"
    if flashinfer_works and problem.heads > kernels.MOST_HEADS_BY_CHOICE:
        return f"FlashInfer works here, and a rank has more than {kernels.MOST_HEADS_BY_CHOICE} heads"
    return kernels.load_problems([problem])


def _trial(model: Model, layer: None) -> Trial:
    model.require_known_settings(SETTINGS)
    v4 = V4_LAYERS.get(_kind(model))

    def run() -> list[tuple[Tensor, Tensor]]:
        with seams.hooked(*_hooks(model), *PROBES):
            return trial.run_v4(model, v4.find()) if v4 else trial.run_v32(model, V32_BACKEND.find())

    return Trial(v4 or V32, run)


PART = Part("attention", _layers, _why_not, lambda model, layer: seams.hook(*_hooks(model)), trial=_trial)
