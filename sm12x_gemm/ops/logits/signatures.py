"""The types of the logits calls that have two names, through which a type checker sees their arguments."""

from typing import Any, Protocol

import torch
from torch import Tensor

Queries = Tensor | tuple[Tensor, Tensor | None]


class Ragged(Protocol):
    def __call__(
        self,
        q: Queries,
        kv: tuple[Tensor, Tensor],
        weights: Tensor,
        cu_seq_len_k_start: Tensor,
        cu_seq_len_k_end: Tensor,
        *extras: Any,
        clean_logits: bool | None = None,
        max_seqlen_k: int | None = None,
        logits_dtype: torch.dtype | None = None,
        schedule_meta: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor: ...


class Paged(Protocol):
    def __call__(
        self,
        q: Queries,
        kv_cache: Tensor,
        weights: Tensor,
        context_lens: Tensor,
        block_table: Tensor,
        schedule_meta: Tensor,
        max_context_len: int,
        *extras: Any,
        clean_logits: bool | None = None,
        logits_dtype: torch.dtype | None = None,
        indices: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor: ...
