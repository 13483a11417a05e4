"""SGLang's sparse attention. SGLang keeps its caches, their metadata and the indexer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...ops.attention.calls import flash_mla_with_kvcache
from ...ops.attention.problem import VALUE_DIM, AttentionProblem, Layout
from .. import alias, kernels
from ..parts import Part, first
from ..report import Flag
from ..seams import Seam
from .hooks import hook
from .model import SRT, Model, module, setting, typed_backend, variable, why_untested

SM120 = "sglang.kernels.ops.attention.flash_mla_sm120"
# Under this name SGLang keeps the cache in FlashMLA's layout, and sends prefill and decode to one method, unpadded.
BACKEND = "flashinfer_sparse_mla"
ROPE_DIM, PADDED_HEADS = 64, 64
LAYOUTS: dict[str, Layout] = {"fp8_e4m3": "v32", "bfloat16": "bf16"}
# Other values split the rows or the keys, or lay the cache out for the backend that SGLang chose.
TESTED: dict[str, tuple[object, ...]] = {
    "speculative_algorithm": (),
    "disaggregation_mode": ("null",),
    "dcp_size": (1,),
    "attn_cp_size": (1,),
    "enable_prefill_cp": (),
    "enable_hisparse": (),
    "enable_unified_memory": (),
}
NOT_ASKED_FOR = "SGLang has a kernel for it here, and SM12X_GEMM_TAKEOVER is not 1"


def _attend_v32(
    theirs: Callable[..., Tensor],
    backend: Any,
    q_all: Tensor,
    kv_cache: Tensor,
    page_table_1: Tensor,
    seq_lens: Tensor,
    sm_scale: float,
    skip_softmax_threshold_scale_factor: float | None,
) -> Tensor:
    """The threshold only allows a kernel to leave out keys of little weight. This one reads them all."""
    out, _ = flash_mla_with_kvcache(
        q_all.unsqueeze(1),
        kv_cache.view(-1, backend.physical_page_size, 1, backend.kv_cache_dim),
        None,
        None,
        VALUE_DIM,
        None,
        softmax_scale=sm_scale,
        is_fp8_kvcache=kv_cache.element_size() == 1,
        indices=page_table_1.unsqueeze(1),
        # Padding rows may have no length. Their indices, like those past any row's end, are -1.
        topk_length=seq_lens if len(seq_lens) == len(q_all) else None,
    )
    return out.squeeze(1)


def _needs_no_flashinfer(theirs: Callable[..., bool], **choices: Any) -> bool:
    """SGLang would refuse the backend for all but GLM on SM12x, and give it a workspace."""
    return False


def _attend_v4(theirs: Callable[..., Any], **arguments: Any) -> tuple[Tensor, Tensor]:
    return flash_mla_with_kvcache(
        block_table=None, cache_seqlens=None, tile_scheduler_metadata=None, is_fp8_kvcache=True, **arguments
    )


V32_HOOKS = (
    Seam(
        f"{SRT}.layers.attention.dsa_backend:DeepseekSparseAttnBackend._forward_{BACKEND}",
        "self, q_all, kv_cache, page_table_1, seq_lens, sm_scale, skip_softmax_threshold_scale_factor",
        _attend_v32,
    ),
    Seam(
        f"{SM120}:_validate_{BACKEND}_backend",
        "model_arch, device_sm_major, kv_cache_dtype, prefill_impl, decode_impl",
        _needs_no_flashinfer,
    ),
)
V4_HOOK = Seam(f"{SM120}:flash_mla_with_kvcache_sm120", "kwargs", _attend_v4)


def is_sparse(model: Model) -> bool:
    return hasattr(model.config.hf_config, "index_topk")


def is_v4(model: Model) -> bool:
    return type(model.root).__name__ == "DeepseekV4ForCausalLM"


def _why_not_v32(model: Model, heads: int) -> str | None:
    config, cache, backend = model.config, setting("kv_cache_dtype"), setting("attention_backend")
    if flag := typed_backend("dsa_prefill_backend", "dsa_decode_backend"):
        return flag
    if backend != "dsa":
        return typed_backend("attention_backend") or f"the attention backend is {backend}"
    if (config.kv_lora_rank, config.qk_rope_head_dim) != (VALUE_DIM, ROPE_DIM) or cache not in LAYOUTS:
        return f"not tested with keys of {config.kv_lora_rank} + {config.qk_rope_head_dim} in {cache}"
    has_more = getattr(config.hf_config, "learnable_sink", False) or getattr(config.hf_config, "index_kpool", 1) != 1
    # On SM12x, SGLang falls back on kernels for SM100 unless it picks this backend itself.
    has_none = model.is_sm12x and setting("dsa_decode_backend") != BACKEND
    return first(
        {
            "not tested with sinks or pooled keys": has_more,
            NOT_ASKED_FOR: not has_none and not alias.user_asked_for_takeover(),
            f"FlashMLA is faster with {heads} heads": not model.is_sm12x and heads > kernels.MOST_HEADS_BY_CHOICE,
        }
    ) or kernels.load_problems([AttentionProblem(1, heads, LAYOUTS[cache], VALUE_DIM + ROPE_DIM)])


def _why_not_v4(model: Model, heads: int) -> str | None:
    if (named := variable("SGLANG_SM120_FLASHMLA_BACKEND")).is_set():
        return Flag(f"SGLANG_SM120_FLASHMLA_BACKEND is {named.get()}")
    # SGLang pads the heads of a decode step unless FlashInfer has a kernel for their number.
    problems = [AttentionProblem(1, each, "v4", VALUE_DIM) for each in {heads, max(heads, PADDED_HEADS)}]
    return (
        typed_backend("dsv4_attn_backend")
        or first(
            {
                "V4's attention is taken only on SM12x": not model.is_sm12x,
                NOT_ASKED_FOR: not alias.user_asked_for_takeover(),
            }
        )
        or kernels.load_problems(problems)
    )


def _why_not(model: Model, layer: None) -> str | None:
    parallel, dtype = module("runtime_context").get_parallel(), model.config.dtype
    why_not = _why_not_v4 if is_v4(model) else _why_not_v32
    return (
        model.why_unread
        or first(
            {
                f"the model is {dtype}": dtype != torch.bfloat16,
                "not tested with data-parallel attention": parallel.attn_dp_size > 1,
            }
        )
        or why_untested(TESTED)
        or why_not(model, model.config.num_attention_heads // parallel.attn_tp_size)
    )


def _take(model: Model, layer: None) -> None:
    if is_v4(model):
        hook(V4_HOOK)
        return
    hook(*V32_HOOKS)
    # The cache and the attention backend are made after the model is loaded, from these.
    context = module("runtime_context").get_context()
    context.override("sm12x_gemm", dsa_prefill_backend=BACKEND, dsa_decode_backend=BACKEND)


def _layers(model: Model) -> dict[str, None]:
    """One entry stands for them all, since they share one backend."""
    return {"sparse attention": None} if is_sparse(model) else {}


PART = Part("attention", _layers, _why_not, _take)
