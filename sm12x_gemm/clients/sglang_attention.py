"""SGLang's sparse attention and its indexer's top-k. SGLang keeps its caches, their metadata and the indexer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops.attention.calls import flash_mla_with_kvcache
from ..ops.attention.problem import VALUE_DIM, AttentionProblem, Layout
from ..ops.topk.calls import indexer_topk
from ..ops.topk.problem import TopkProblem
from . import alias
from . import sglang_seams as seams
from .parts import MOST_HEADS_BY_CHOICE, load_problems, why_unwanted

V4 = "DeepseekV4ForCausalLM"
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


def _take_v32(model: seams.Model, heads: int) -> str | None:
    config, cache = model.config, seams.setting("kv_cache_dtype")
    if reason := why_unwanted("attention", seams.typed("dsa_prefill_backend", "dsa_decode_backend")):
        return reason
    if seams.setting("attention_backend") != "dsa":
        return f"the attention backend is {seams.setting('attention_backend')}"
    if (config.kv_lora_rank, config.qk_rope_head_dim) != (VALUE_DIM, ROPE_DIM) or cache not in LAYOUTS:
        return f"not tested with keys of {config.kv_lora_rank} + {config.qk_rope_head_dim} in {cache}"
    if getattr(config.hf_config, "learnable_sink", False) or getattr(config.hf_config, "index_kpool", 1) != 1:
        return "not tested with sinks or pooled keys"
    # On SM12x, SGLang falls back on kernels for SM100 unless it picks this backend itself.
    has_none = model.card.is_sm12x and seams.setting("dsa_decode_backend") != BACKEND
    if not has_none and not alias.user_asked_for_takeover():
        return NOT_ASKED_FOR
    if model.card.is_hopper and heads > MOST_HEADS_BY_CHOICE:
        return f"FlashMLA is faster with {heads} heads"
    if reason := load_problems([AttentionProblem(1, heads, LAYOUTS[cache], VALUE_DIM + ROPE_DIM)], model.device):
        return reason
    seams.hook(
        seams.Seam(
            f"sglang.srt.layers.attention.dsa_backend.DeepseekSparseAttnBackend._forward_{BACKEND}",
            "self, q_all, kv_cache, page_table_1, seq_lens, sm_scale, skip_softmax_threshold_scale_factor",
            _attend_v32,
        ),
        seams.Seam(
            f"{SM120}._validate_{BACKEND}_backend",
            "model_arch, device_sm_major, kv_cache_dtype, prefill_impl, decode_impl",
            _needs_no_flashinfer,
        ),
    )
    # The cache and the attention backend are made after the model is loaded, from these.
    context = seams.module("runtime_context").get_context()
    context.override("sm12x_gemm", dsa_prefill_backend=BACKEND, dsa_decode_backend=BACKEND)
    return None


def _attend_v4(theirs: Callable[..., Any], **arguments: Any) -> tuple[Tensor, Tensor]:
    return flash_mla_with_kvcache(
        block_table=None, cache_seqlens=None, tile_scheduler_metadata=None, is_fp8_kvcache=True, **arguments
    )


def _take_v4(model: seams.Model, heads: int) -> str | None:
    if (named := seams.variable("SGLANG_SM120_FLASHMLA_BACKEND")).is_set():
        return f"SGLANG_SM120_FLASHMLA_BACKEND is {named.get()}"
    if reason := why_unwanted("attention", seams.typed("dsv4_attn_backend")):
        return reason
    if not model.card.is_sm12x:
        return "V4's attention is taken only on SM12x"
    if not alias.user_asked_for_takeover():
        return NOT_ASKED_FOR
    # SGLang pads the heads of a decode step unless FlashInfer has a kernel for their number.
    problems = [AttentionProblem(1, each, "v4", VALUE_DIM) for each in {heads, max(heads, PADDED_HEADS)}]
    if reason := load_problems(problems, model.device):
        return reason
    seams.hook(seams.Seam(f"{SM120}.flash_mla_with_kvcache_sm120", "kwargs", _attend_v4))
    return None


def take_attention(model: seams.Model) -> str | None:
    if model.config.dtype != torch.bfloat16:
        return f"the model is {model.config.dtype}"
    parallel = seams.module("runtime_context").get_parallel()
    if parallel.attn_dp_size > 1:
        return "not tested with data-parallel attention"
    take = _take_v4 if type(model.root).__name__ == V4 else _take_v32
    return seams.why_untested(TESTED) or take(model, model.config.num_attention_heads // parallel.attn_tp_size)


def _topk(
    theirs: Callable[..., Tensor],
    backend: Any,
    score: Tensor,
    lengths: Tensor,
    topk: int,
    row_starts: Tensor | None = None,
) -> Tensor:
    # A draft model may have been given another backend.
    if not backend.is_sgl_kernel():
        return theirs(backend, score, lengths, topk, row_starts)
    return indexer_topk(score, lengths, topk, starts=row_starts)


def take_topk(model: seams.Model) -> str | None:
    """SGLang's fused form also looks the indices up in the page table, which here would take further launches."""
    if (backend := seams.setting("dsa_topk_backend")) != "sgl-kernel":
        return f"--dsa-topk-backend is {backend}"
    if type(model.root).__name__ == V4:
        return "SGLang fuses it with the page look-up"
    if seams.variable("SGLANG_DSA_FUSE_TOPK").get():
        return "SGLang fuses it with the page look-up, unless SGLANG_DSA_FUSE_TOPK=0"
    if reason := load_problems([TopkProblem()], model.device):
        return reason
    target = "sglang.srt.layers.attention.dsa.dsa_topk_backend.DSATopKBackend.topk_func"
    seams.hook(seams.Seam(target, "self, score, lengths, topk, row_starts", _topk))
    return None
