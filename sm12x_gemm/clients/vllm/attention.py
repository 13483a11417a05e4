"""Sparse MLA on SM12x: vLLM's FlashInfer backends keep their caches and indices, and call this library's kernel.

vLLM refuses to build such a model on SM12x without FlashInfer, so this part is offered before the model is built.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ...ops.attention.calls import flash_mla_with_kvcache
from ...ops.attention.problem import VALUE_DIM, AttentionProblem
from .. import alias, kernels, seams
from ..parts import Part, Trial, first, named_backend
from ..seams import Seam
from .model import Model, capability
from .trials import attention as trial

MODEL_TYPES = ("deepseek_v32", "glm_moe_dsa", "deepseek_v4")
V32 = Seam("vllm.v1.attention.backends.mla.flashinfer_mla_sparse_sm120:FlashInferMLASparseSM120Impl")
V32_BACKEND = Seam("vllm.v1.attention.backends.mla.flashinfer_mla_sparse:FlashInferMLASparseSM120Backend")
V4_MODULE = "vllm.models.deepseek_v4.nvidia.flashinfer_sparse"
V4 = Seam(f"{V4_MODULE}:DeepseekV4FlashInferSM120Attention")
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
    out, _ = attend(q[:, None], kv_cache[:, :, None], indices=topk_indices_physical[:, None], softmax_scale=impl.scale)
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
    )


V32_HOOKS = (
    Seam(f"{V32.target}._run_mqa_kernel", "self, q, kv_cache, topk_indices_physical", _v32_kernel),
    Seam(f"{V32.target}.__init__", hook=_without_dense_prefill),
)
V4_HOOKS = (
    Seam(f"{V4_MODULE}:flashinfer_trtllm_batch_decode_sparse_mla_dsv4", hook=_v4_kernel),
    Seam(f"{V4.target}._get_workspace", "device", lambda theirs, device: None),
)
# While the model is built these say that FlashInfer can run it. Later they tell the truth again.
PROBES = tuple(
    Seam(f"vllm.utils.flashinfer:has_flashinfer_sparse_mla_sm120{ending}", hook=lambda theirs, *sizes, **named: True)
    for ending in ("", "_config")
)


def _is_v4(model: Model) -> bool:
    return bool(model.target_config.hf_text_config.model_type == "deepseek_v4")


def _hooks(model: Model) -> tuple[Seam, ...]:
    return V4_HOOKS if _is_v4(model) else V32_HOOKS


def _problem_and_rival(model: Model) -> tuple[AttentionProblem, bool]:
    """The layers' problem, and whether FlashInfer can run it here."""
    fields, (has_v32, has_v4) = model.target_config.hf_text_config, (probe.find() for probe in PROBES)
    heads = fields.num_attention_heads // model.config.parallel_config.tensor_parallel_size
    if not _is_v4(model):
        return AttentionProblem(1, heads, "v32", fields.kv_lora_rank + fields.qk_rope_head_dim), has_v32()
    vllm = importlib.import_module(V4_MODULE)
    heads = vllm.pad_to_supported_q_heads(heads)
    width = vllm.required_sm120_sparse_topk(model.config, fields.sliding_window)
    return AttentionProblem(1, heads, "v4", fields.head_dim), has_v4(heads, width)


def is_sparse(model: Model) -> bool:
    return hasattr(model.model_config.hf_text_config, "index_topk")


def why_attention_stays(model: Model) -> str | None:
    """The reasons that hold on any GPU."""
    kind, chosen = model.target_config.hf_text_config.model_type, model.config.attention_config
    return (
        model.why_context_is_split
        or first(
            {
                f"{kind} has not been tested": kind not in MODEL_TYPES,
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

    def run() -> list[tuple[Tensor, Tensor]]:
        with seams.hooked(*_hooks(model), *PROBES):
            return trial.run_v4(model, V4.find()) if _is_v4(model) else trial.run_v32(model, V32_BACKEND.find())

    return Trial(V4 if _is_v4(model) else V32, run)


PART = Part("attention", _layers, _why_not, lambda model, layer: seams.hook(*_hooks(model)), trial=_trial)
