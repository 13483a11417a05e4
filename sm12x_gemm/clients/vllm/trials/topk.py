"""The trial of the indexer's top-k, against the choices of vLLM's own selectors."""

from typing import Any

import torch
from torch import Tensor

from ....core import runtime
from ... import seams
from ...seams import Seam
from ..model import Model
from . import throwaway

EXTRA = 64  # how many more scores a row has than are chosen


def run(model: Model, selector: type, hooks: tuple[Seam, ...], k: int) -> list[tuple[Tensor, Tensor]]:
    device, width = runtime.current_device(), k + EXTRA
    logits = throwaway.Draws().normal(4, width).to(device)
    starts, ends = torch.tensor([[0, 8, 40, 9], [width, 20, width - 8, 9]], dtype=torch.int32, device=device)

    def choices(select: Any) -> Tensor:
        """Of a prefill and of a decode step in which each request has a draft token. Their order is free."""
        chosen = torch.full((2, len(logits), k), -2, dtype=torch.int32, device=device)
        select.forward_prefill(logits, starts, ends, chosen[0], k)
        select(logits, ends[:2], 2, chosen[1], k, width)
        return chosen.sort().values

    with throwaway.configuration(model), seams.hooked(*hooks):
        ours, theirs = choices(selector("auto")), choices(selector("torch"))
    # A trial compares sizes, and here every row must be the same.
    agrees = (ours == theirs).all(-1)
    return [(agrees, torch.ones_like(agrees))]
