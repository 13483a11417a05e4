"""Sparse MLA on Hopper: vLLM's FlashMLA backend keeps its cache and indices, and calls this library's kernel."""

from typing import Any

from torch import Tensor

from ..core import runtime
from ..ops.attention.problem import AttentionProblem
from . import parts, vllm_hooks
from .vllm_attention import attend
from .vllm_settings import first


def layers_of(modules: list[Any]) -> list[Any]:
    """V4's layers have no `impl`, and other sparse backends do not pad the heads."""
    return [module for module in modules if type(getattr(module, "impl", None)).__name__ == "FlashMLASparseImpl"]


def take(layer: Any) -> str | None:
    """FlashMLA pads a rank's heads to 64, so it is replaced only where there are few."""
    impl, most = layer.impl, parts.MOST_HEADS_BY_CHOICE
    flashmla = impl._fp8_flash_mla_kernel
    problem = AttentionProblem(1, impl.num_heads, "v32", impl.q_head_size)
    reason = first(
        {
            f"the cache is {impl.kv_cache_dtype}, not fp8_ds_mla": impl.kv_cache_dtype != "fp8_ds_mla",
            f"a rank has more than {most} heads": impl.num_heads > most,
        }
    ) or parts.load_problems([problem], runtime.current_device())

    def kernel(
        q: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        topk_indices: Tensor,
        kernel_metadata: Any,
        topk_length: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        # vLLM may share a long prefill out by tokens, and then sends the heads of every rank.
        if q.shape[2] != problem.heads:
            return flashmla(q, kv_c_and_k_pe_cache, topk_indices, kernel_metadata, topk_length)
        cache = kv_c_and_k_pe_cache[:, :, None]
        return attend(q, cache, indices=topk_indices, topk_length=topk_length, softmax_scale=impl.softmax_scale)

    if not reason:
        vllm_hooks.replace(impl, _fp8_flash_mla_kernel=kernel)
    return reason
