"""The top-k of vLLM's sparse-attention indexer on `indexer_topk`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.topk.calls import indexer_topk
from ...ops.topk.problem import TopkProblem
from .. import kernels, seams
from ..parts import Part, Trial, first, named_backend
from ..seams import Options, Seam
from .attention import is_sparse
from .model import LAYERS, Model
from .trials import topk as trial

INDEXER = Seam(f"{LAYERS}.sparse_attn_indexer:SparseAttnIndexer")
SELECTOR = Seam(f"{LAYERS}.indexer_topk:SparseIndexerTopk")
OPTIONS = Options(
    INDEXER,
    "k_cache quant_block_size scale_fmt topk_tokens head_dim max_model_len max_total_seq_len topk_indices_buffer "
    "skip_k_cache_insert use_fp4_cache compress_ratio candidate_blocks candidate_block_size candidate_write "
    "cache_layout skip_topk_buffer_clear",
)
# GLM-5.3-Flash ranks pools of keys, with a layer of its own and the same selector.
POOLED_INDEXER = Seam("vllm.models.glm5next.nvidia.sparse_indexer:SparseAttnIndexerKpool")
POOLED_OPTIONS = Options(POOLED_INDEXER, f"{OPTIONS.known} max_pool_len tail_cache")


def _if_unchosen(
    ours: Callable[..., None], theirs: Callable[..., None], selector: Any, *given: Any, **named: Any
) -> None:
    """vLLM keeps a selector for each backend, and a draft model may have been given another."""
    (ours if selector._backend == "auto" else theirs)(selector, *given, **named)


def _decode(
    selector: Any,
    logits: Tensor,
    seq_lens: Tensor,
    next_n: int,
    topk_indices: Tensor,
    topk_tokens: int,
    max_seq_len: int,
) -> None:
    indexer_topk(logits, selector._row_ends(seq_lens, next_n, len(logits)), topk_tokens, out=topk_indices)


def _prefill(
    selector: Any, logits: Tensor, row_starts: Tensor | None, row_ends: Tensor, topk_indices: Tensor, topk_tokens: int
) -> None:
    lengths = row_ends if row_starts is None else row_ends - row_starts
    indexer_topk(logits, lengths, topk_tokens, starts=row_starts, out=topk_indices)


HOOKS = (
    Seam(
        f"{SELECTOR.target}.forward",
        "self, logits, seq_lens, next_n, topk_indices, topk_tokens, max_seq_len",
        partial(_if_unchosen, _decode),
    ),
    Seam(
        f"{SELECTOR.target}.forward_prefill",
        "self, logits, row_starts, row_ends, topk_indices, topk_tokens",
        partial(_if_unchosen, _prefill),
    ),
)


def _layers(model: Model) -> dict[str, Any]:
    if not is_sparse(model):
        return {}
    pooled = {name: each for name, each in model.modules.items() if POOLED_INDEXER.is_class_of(each)}
    return model.layers_of(INDEXER) | pooled


def _why_not(model: Model, layer: Any) -> str | None:
    return (
        model.why_unread
        or model.why_context_is_split
        or first({f"the indexer's logits are {layer.logits_dtype}": layer.logits_dtype != torch.float32})
        or named_backend({"sparse_indexer_topk_backend": layer.topk_backend})
        or kernels.load_problems([TopkProblem()])
    )


def _trial(model: Model, layer: Any) -> Trial:
    model.require_known_settings("indexer|topk")
    (POOLED_OPTIONS if POOLED_INDEXER.is_class_of(layer) else OPTIONS).require_known(layer)
    return Trial(SELECTOR, partial(trial.run, model, SELECTOR.find(), HOOKS, layer.topk_tokens))


SEAMS = *HOOKS, SELECTOR.member("_row_ends", "seq_lens, next_n, num_rows")
PART = Part("topk", _layers, _why_not, lambda model, layer: seams.hook(*HOOKS), SEAMS, trial=_trial)
