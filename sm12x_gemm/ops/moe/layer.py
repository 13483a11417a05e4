"""A checked call of `moe`, and the first and last launch of the routes that sort its slots."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...base.integers import align, ceil_div
from ...core.arguments import Arguments, byte_strides
from ...core.launch import Launch
from ..matmul.operand import Operand, WeightNames
from .plan import CombinePlan, SortPlan

W13, W2 = (WeightNames(name, f"{name}'s scales", f"{name}'s global scales", f"{name}_bias") for name in ("w13", "w2"))
MAX_SORT_BLOCKS = 32


@dataclass(frozen=True)
class Layer:
    """A call's checked arguments."""

    x: Tensor
    out: Tensor
    w13: Operand
    w2: Operand
    routing: dict[str, Any]
    top_k: int
    limit: float
    output_scale: float

    @property
    def slots(self) -> int:
        return len(self.x) * self.top_k

    def most_batches(self, batch_rows: int) -> int:
        return min(self.slots, len(self.w13.values) + self.slots // batch_rows)

    def sort(self, arguments: Arguments, batch_rows: int, expert_ends: str | None = None) -> Launch:
        """It asks for the scratch that it fills, and for the "rows" that `combine` adds up."""
        slots, plan = self.slots, SortPlan(self.top_k)
        counts = {
            "row_of_slot": slots,
            "token_of_row": slots,
            "batches": 4 * self.most_batches(batch_rows),
            "batch_count": 1,
        }
        for name, count in (counts | ({expert_ends: len(self.w13.values)} if expert_ends else {})).items():
            arguments.scratch(name, (count,), torch.int32)
        arguments.scratch("rows", (slots, self.x.shape[1]), self.x.dtype)
        slots_each = align(ceil_div(slots, MAX_SORT_BLOCKS), plan.threads)
        fields = {name: name for name in counts} | {"routing": self.routing, "expert_ends": expert_ends}
        sizes = {"slots": slots, "slots_each": slots_each, "batch_rows": batch_rows}
        return Launch(plan, ceil_div(slots, slots_each), fields | sizes)

    def combine(self) -> Launch:
        plan, pieces = CombinePlan(self.top_k, self.w2.matrix.x_type), self.x.shape[1] // 8
        token_blocks = ceil_div(pieces, plan.threads)
        fields = {"routing": self.routing, "row_of_slot": "row_of_slot", "rows": "rows", "out": "out"}
        sizes = {"out_stride": byte_strides(self.out)[0], "pieces": pieces, "token_blocks": token_blocks}
        return Launch(plan, len(self.x) * token_blocks, {**fields, **sizes, "output_scale": self.output_scale})
