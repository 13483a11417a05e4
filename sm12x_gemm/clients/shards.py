"""Where a rank's share of a weight cuts through blocks of scales, which the engines refuse.

Such a layer is built with smaller blocks, and each of the checkpoint's scales is repeated as it loads.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ..base.integers import ceil_div
from .layers import BLOCK

SIDES = BLOCK, 64, 32


def experts_side(side: int, width: int, ranks: int) -> int | None:
    """A smaller side, if each rank's `width` cuts through blocks or groups of this one."""
    finer = math.gcd(side, width)
    return finer if SIDES[-1] <= finer < side and width * ranks % side == 0 else None


def linear_side(sizes: Mapping[str, Any]) -> int:
    """That of the largest block in which no rank's share and no part starts, or the checkpoint's if there is none.

    `sizes` are the arguments of a linear method's `create_weights`.
    """
    widths, k = sizes["output_partition_sizes"], sizes["input_size_per_partition"]
    cuts = [*(widths if sum(widths) < sizes["output_size"] else widths[:-1]), *[k] * (k < sizes["input_size"])]
    return next((side for side in SIDES if not any(each % side for each in cuts)), BLOCK)


def linear_loader(load: Callable[..., Any], sizes: Mapping[str, Any], side: int) -> Callable[..., Any]:
    """A linear layer's `weight_loader`, for blocks of this side."""
    times, rows, columns = BLOCK // side, ceil_div(sizes["output_size"], side), ceil_div(sizes["input_size"], side)

    def load_finer(param: Any, loaded_weight: Tensor, *part: Any, **named: Any) -> Any:
        if type(param).__name__ == "BlockQuantScaleParameter":
            loaded_weight = loaded_weight.repeat_interleave(times, 0).repeat_interleave(times, 1)[:rows, :columns]
        return load(param, loaded_weight, *part, **named)

    return load_finer
