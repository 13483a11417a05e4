"""The top-k of SGLang's sparse-attention indexer on `indexer_topk`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...ops.topk.calls import indexer_topk
from ...ops.topk.problem import TopkProblem
from .. import kernels
from ..parts import Part
from ..report import Flag
from ..seams import Seam
from .attention import is_sparse, is_v4
from .hooks import hook
from .model import SRT, Model, setting, variable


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


HOOK = Seam(
    f"{SRT}.layers.attention.dsa.dsa_topk_backend:DSATopKBackend.topk_func",
    "self, score, lengths, topk, row_starts",
    _topk,
)


def _why_not(model: Model, layer: None) -> str | None:
    """SGLang's fused form also looks the indices up in the page table, which here would take further launches."""
    if reason := model.why_unread:
        return reason
    if (backend := setting("dsa_topk_backend")) != "sgl-kernel":
        return Flag(f"--dsa-topk-backend is {backend}")
    if is_v4(model):
        return "SGLang fuses it with the page look-up"
    if variable("SGLANG_DSA_FUSE_TOPK").get():
        return "SGLang fuses it with the page look-up, unless SGLANG_DSA_FUSE_TOPK=0"
    return kernels.load_problems([TopkProblem()])


PART = Part(
    "topk", lambda model: {"indexer": None} if is_sparse(model) else {}, _why_not, lambda model, layer: hook(HOOK)
)
