"""indexer_topk: its checks and its launch."""

import torch
from torch import Tensor

from ...base.encoding import require
from ...base.scalars import at_most, whole
from ...core.arguments import Arguments
from ...core.launch import Launch, choose
from ...core.operation import operation
from .plan import TopkPlan
from .problem import MAX_K, MAX_ROWS, MAX_WIDTH, TopkProblem


@operation("topk", inputs=("scores", "lengths", "starts"), outputs=("out",))
def _topk(arguments: Arguments, k: int) -> list[Launch]:
    scores, has_starts = arguments.tensors["scores"], arguments.tensors["starts"] is not None
    rows, width = scores.shape
    arguments.rows_contiguous("scores")
    for name in ("lengths", "starts")[: 1 + has_starts]:
        arguments.tensor(name, [torch.int32])
        arguments.shape(name, (rows,), "(one for each row of scores)")
    out = arguments.tensor("out", [torch.int32])
    arguments.shape("out", (rows, k), "(k indices for each row of scores)")
    arguments.writable("out")
    arguments.check_device()
    if not rows or not k:
        return []

    plan: TopkPlan = choose(TopkProblem(rows, width), arguments)
    sms = arguments.sms
    clusters = min(rows, max(1, sms // plan.cluster)) if arguments.is_capped else rows
    fields = {
        "scores": "scores",
        "lengths": "lengths",
        "starts": "starts" if has_starts else None,
        "out": "out",
        "scores_stride": scores.stride(0),
        "lengths_stride": arguments.tensors["lengths"].stride(0),
        "starts_stride": arguments.tensors["starts"].stride(0) if has_starts else 0,
        "out_stride": out.stride(0),
        "rows": rows,
        "width": width,
        "k": k,
    }
    return [Launch(plan, clusters * plan.cluster, fields)]


def indexer_topk(
    scores: Tensor, lengths: Tensor, k: int, *, starts: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """The indices of each row's k largest scores, exactly, in ascending order and padded with -1.

    The lower index wins a tie, -0.0 ties with 0.0, and NaN ranks below -inf.

    Args:
        scores: float32 [M, N]. Rows may have any stride and alignment.
        lengths: int32 [M]. Row r ranks this many scores. A range that leaves the row at either end is cut to it.
        k: Up to 65536.
        starts: int32 [M]. The column at which each row's range begins, 0 by default. Indices count from the first
            column of the range as it is cut.
        out: int32 [M, k] to write into, with any row stride.

    Returns:
        int32 [M, k]. A row of n <= k scores gives 0 to n - 1 and then -1, without being read.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape or device, or `out` overlaps one.
    """
    call = "indexer_topk"
    require(call, "scores", scores, (torch.float32,), (2,))
    k = whole(call, "k", k, 0, MAX_K)
    at_most(call, "the number of rows in scores", scores.shape[0], MAX_ROWS)
    at_most(call, "the number of columns in scores", scores.shape[1], MAX_WIDTH)
    if out is None:
        out = scores.new_empty((scores.shape[0], k), dtype=torch.int32)
    _topk(call, [scores, lengths, starts], [out], (k,))
    return out
