"""Stops a load that leaves a taken layer's tensor unwritten, where the engines would use whatever was in memory.

Engines fill one parameter from many of a checkpoint's tensors, by loaders that differ from model to model. So no loader
is observed: the start of each tensor's place is marked before the load, and a mark that survives names what is missing.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from math import gcd
from typing import Any

import torch
from torch import Tensor

from .layers import MHC_PARAMETERS

# A scale of one, two or four bytes gets NaN in its type. Every FP4 code is a number, so longer rows get a longer mark.
MARK = bytes.fromhex("ffffffff 5ac3198e 70b42de6 913cd847")


@dataclass(frozen=True, slots=True)
class Expected:
    """The checkpoint's tensors that make up one parameter.

    Args:
        layer: The module that holds the parameter.
        parameter: Its name there.
        rows: The parameter is seen as this many rows of equal size.
        starts: The row at which each of the tensors starts.
        name: Gives a tensor's name from its place in `starts`.
    """

    layer: Any
    parameter: str
    rows: int
    starts: Sequence[int]
    name: Callable[[int], str]

    def heads(self) -> Tensor:
        """A view of the first bytes of each row."""
        return getattr(self.layer, self.parameter).data.view(self.rows, -1).view(torch.uint8)[:, : len(MARK)]


def of_mhc(name: str, layer: Any) -> Iterator[Expected]:
    """For a decoder layer's hyper-connections, whose parameters are each one tensor of the checkpoint."""
    for parameter in chain(*MHC_PARAMETERS.values()):
        yield Expected(layer, parameter, 1, [0], [f"{name}.{parameter}"].__getitem__)


def of_linear(
    root: Any,
    name: str,
    layer: Any,
    parameters: Iterable[str],
    widths: Sequence[int],
    padding: int = 0,
    by_column: bool = False,
) -> Iterator[Expected]:
    """For a linear layer of the model `root` that may be fused from several, with `widths` rows each.

    `padding` rows follow them. With `by_column`, the parts lie side by side in each parameter's last dimension.
    """
    parent, dot, last = name.rpartition(".")
    modules = [parent + dot + each for each in getattr(root, "packed_modules_mapping", {}).get(last, [last])]
    offsets, n = [0, *accumulate(widths)], sum(widths) + padding
    parts = [part for part, width in enumerate(widths) if width]
    for parameter in parameters:
        tensor = getattr(layer, parameter)
        if len(modules) == len(widths):
            names = [f"{module}.{parameter}" for module in modules]
        else:
            names = [f"{name}.{parameter} from row {offset}" for offset in offsets]
        # Along N, a parameter has a place for each part, or for each run of as many of the weight's rows.
        rows = tensor.shape[-1] if by_column else len(tensor)
        starts = [part if rows == len(widths) + bool(padding) else offsets[part] * rows // n for part in parts]
        if by_column:
            run = gcd(rows, *starts)
            rows, starts = tensor.numel() // run, [start // run for start in starts]
        yield Expected(layer, parameter, rows, starts, [names[part] for part in parts].__getitem__)


def _mark_for(heads: Tensor) -> Tensor:
    return torch.tensor(list(MARK[: heads.shape[1]]), dtype=torch.uint8, device=heads.device)


def lacking(part: str, names: Sequence[str]) -> ValueError:
    some = ", ".join(names[:3]) + (f" and {len(names) - 3} more" * (len(names) > 3))
    return ValueError(
        f"sm12x_gemm: the checkpoint lacks {some}, so the model would compute with whatever was in memory. "
        f"Repair the checkpoint. SM12X_GEMM_DISABLE={part} loads it unchecked."
    )


class Watch:
    """The tensors that one model's first load must write."""

    def __init__(self) -> None:
        self._marked: list[tuple[str, Expected, torch.Size]] = []

    def add(self, part: str, expected: Iterable[Expected]) -> None:
        for each in expected:
            heads = each.heads()
            heads[list(each.starts)] = _mark_for(heads)
            self._marked.append((part, each, getattr(each.layer, each.parameter).shape))

    def check(self) -> None:
        """Call this once the weights are read. It raises ValueError with the names of those that were not."""
        marked, self._marked, absent = self._marked, [], []
        for part, each, shape in marked:
            now = getattr(each.layer, each.parameter, None)
            if now is None or now.shape != shape or not now.is_contiguous():
                continue  # the model's loader has put a tensor of its own there
            heads = each.heads()[list(each.starts)]
            absent += [
                (part, each.name(place)) for place in (heads == _mark_for(heads)).all(1).nonzero()[:, 0].tolist()
            ]
        if absent:
            raise lacking(absent[0][0], [name for _, name in absent])
