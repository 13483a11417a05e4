"""Sparse MLA on SM12x: vLLM's FlashInfer backends keep their caches and indices, and call this library's kernel."""

import importlib
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor

from ..core import runtime
from ..ops.attention.calls import flash_mla_with_kvcache
from ..ops.attention.problem import VALUE_DIM, AttentionProblem
from . import alias, parts
from .vllm_settings import first, why_context_is_split

FLASHINFER = "vllm.utils.flashinfer"
V32 = "vllm.v1.attention.backends.mla.flashinfer_mla_sparse_sm120"
V4 = "vllm.models.deepseek_v4.nvidia.flashinfer_sparse"
MODEL_TYPES = ("deepseek_v32", "glm_moe_dsa", "deepseek_v4")

attend = partial(
    flash_mla_with_kvcache,
    block_table=None,
    cache_seqlens=None,
    head_dim_v=VALUE_DIM,
    tile_scheduler_metadata=None,
    is_fp8_kvcache=True,
)


def _v32_kernel(impl: Any, q: Tensor, kv_cache: Tensor, indices: Tensor) -> Tensor:
    out, _ = attend(q[:, None], kv_cache[:, :, None], indices=indices[:, None], softmax_scale=impl.scale)
    return out[:, 0]


def _v4_kernel(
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


def _problem_and_rival(config: Any, fields: Any) -> tuple[AttentionProblem, bool]:
    """The layers' problem, and whether FlashInfer can run it here."""
    flashinfer = importlib.import_module(FLASHINFER)
    heads = fields.num_attention_heads // config.parallel_config.tensor_parallel_size
    if fields.model_type != "deepseek_v4":
        dim = fields.kv_lora_rank + fields.qk_rope_head_dim
        return AttentionProblem(1, heads, "v32", dim), flashinfer.has_flashinfer_sparse_mla_sm120()
    vllm = importlib.import_module(V4)
    heads, width = vllm.pad_to_supported_q_heads(heads), vllm.required_sm120_sparse_topk(config, fields.sliding_window)
    works = flashinfer.has_flashinfer_sparse_mla_sm120_config(heads, width)
    return AttentionProblem(1, heads, "v4", fields.head_dim), works


def _fields_of(config: Any) -> Any:
    """A draft model has a type of its own, but the attention layers of its target."""
    return getattr(config.speculative_config, "target_model_config", config.model_config).hf_text_config


def why_attention_stays(config: Any) -> str | None:
    """The reasons that hold on any GPU."""
    kind, backend = _fields_of(config).model_type, config.attention_config.backend
    return (
        parts.why_unwanted("attention", {"--attention-backend": getattr(backend, "name", backend)})
        or why_context_is_split(config)
        or first(
            {
                f"{kind} has not been tested": kind not in MODEL_TYPES,
                "HiSparse is on": config.attention_config.hisparse_config is not None,
            }
        )
    )


def take(config: Any, while_building: ExitStack) -> str | None:
    """Comes before the model is built, since on SM12x vLLM refuses to build it without FlashInfer."""
    if reason := why_attention_stays(config):
        return reason
    fields = _fields_of(config)
    problem, flashinfer_works = _problem_and_rival(config, fields)
    if flashinfer_works and not alias.user_asked_for_takeover():
        return "FlashInfer works here, and SM12X_GEMM_TAKEOVER is not 1"
    if flashinfer_works and problem.heads > parts.MOST_HEADS_BY_CHOICE:
        return f"FlashInfer works here, and a rank has more than {parts.MOST_HEADS_BY_CHOICE} heads"
    if reason := parts.load_problems([problem], runtime.current_device()):
        return reason

    # patch.object fails on a name that is gone. Nothing changes for good until all have been found.
    with ExitStack() as changes, ExitStack() as checks:
        if problem.layout == "v4":
            vllm = importlib.import_module(V4)
            changes.enter_context(patch.object(vllm, "flashinfer_trtllm_batch_decode_sparse_mla_dsv4", _v4_kernel))
            no_workspace = staticmethod(lambda device: None)
            changes.enter_context(patch.object(vllm.DeepseekV4FlashInferSM120Attention, "_get_workspace", no_workspace))
        else:
            impl = importlib.import_module(V32).FlashInferMLASparseSM120Impl
            changes.enter_context(patch.object(impl, "_run_mqa_kernel", _v32_kernel))
            # vLLM would send short prefills to FlashAttention 2, which its wheel has for SM12x only as PTX.
            never = property(lambda impl: False, lambda impl, value: None)
            changes.enter_context(patch.object(impl, "supports_dense_mha_prefill", never))
        for check in ("has_flashinfer_sparse_mla_sm120", "has_flashinfer_sparse_mla_sm120_config"):
            checks.enter_context(patch(f"{FLASHINFER}.{check}", lambda *sizes: True))
        while_building.enter_context(checks.pop_all())
        changes.pop_all()
    return None
