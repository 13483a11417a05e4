"""The indexer's top-k."""

import torch
from torch import Tensor


def indexer_topk(
    scores: Tensor, lengths: Tensor, k: int, *, starts: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """The indices of each row's k largest scores, ascending, then -1. The lower index wins a tie, and NaN loses."""
    if out is None:
        out = scores.new_empty((len(scores), k), dtype=torch.int32)
    out.fill_(-1)
    for row, length in enumerate(lengths.tolist()):
        start = 0 if starts is None else int(starts[row])
        # A stable ascending sort of the negated scores puts NaN last. Adding zero makes both zeros one value.
        negated = 0.0 - scores[row, max(0, start) : max(0, start + max(0, length))]
        chosen = negated.masked_fill(negated.isnan(), torch.nan).argsort(stable=True)[:k]
        out[row, : len(chosen)] = chosen.sort().values
    return out
