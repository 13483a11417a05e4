"""Sparse MLA on Hopper: vLLM's FlashMLA backend keeps its cache and indices, and calls this library's kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ...ops.attention.problem import AttentionProblem
from .. import kernels, seams
from ..parts import Part, Trial, first
from ..seams import Seam
from .attention import SETTINGS, attend, is_sparse, why_attention_stays
from .model import Model, capability
from .trials import attention as trial

IMPL = Seam("vllm.v1.attention.backends.mla.flashmla_sparse:FlashMLASparseImpl")
KERNEL = IMPL.member(
    "_fp8_flash_mla_kernel", "self, q, kv_c_and_k_pe_cache, topk_indices, kernel_metadata, topk_length"
)


def _kernel(
    impl: Any,
    flashmla: Callable[..., tuple[Tensor, Tensor]],
    q: Tensor,
    kv_c_and_k_pe_cache: Tensor,
    topk_indices: Tensor,
    kernel_metadata: Any,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    # vLLM may share a long prefill out by tokens, and then sends the heads of every rank.
    if q.shape[2] != impl.num_heads:
        return flashmla(q, kv_c_and_k_pe_cache, topk_indices, kernel_metadata, topk_length)
    cache = kv_c_and_k_pe_cache[:, :, None]
    return attend(q, cache, indices=topk_indices, topk_length=topk_length, softmax_scale=impl.softmax_scale)


def _layers(model: Model) -> dict[str, Any]:
    """V4's layers have no `impl`, and other sparse backends do not pad the heads. None stands for all of those."""
    if capability()[0] == 12 or not is_sparse(model):
        return {}
    found = {name: each for name, each in model.modules.items() if IMPL.is_class_of(getattr(each, "impl", None))}
    return found or {"sparse attention": None}


def _why_not(model: Model, layer: Any) -> str | None:
    """FlashMLA pads a rank's heads to 64, so it is replaced only where there are few."""
    if reason := why_attention_stays(model) or model.why_unread:
        return reason
    KERNEL.find()
    if layer is None or not layer.qk_rope_head_dim:
        return "on this GPU only the FlashMLA backend of V3.2 and GLM-5 is replaced"
    impl, most = layer.impl, kernels.MOST_HEADS_BY_CHOICE
    return first(
        {
            f"the cache is {impl.kv_cache_dtype}, not fp8_ds_mla": impl.kv_cache_dtype != "fp8_ds_mla",
            f"a rank has more than {most} heads": impl.num_heads > most,
        }
    ) or kernels.load_problems([AttentionProblem(1, impl.num_heads, "v32", impl.q_head_size)])


def _move(layer: Any) -> None:
    seams.replace(layer.impl, _fp8_flash_mla_kernel=partial(_kernel, layer.impl, layer.impl._fp8_flash_mla_kernel))


def has_taken(layer: Any) -> bool:
    return "_fp8_flash_mla_kernel" in vars(layer.impl)


def _trial(model: Model, layer: Any) -> Trial:
    model.require_known_settings(SETTINGS)
    return Trial(IMPL, partial(trial.run_v32, model, layer.get_attn_backend(), _move))


PART = Part("attention", _layers, _why_not, lambda model, layer: _move(layer), trial=_trial)
