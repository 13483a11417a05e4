"""The expert layer on tokens that are quantised to NVFP4: two grouped GEMMs, each after a quantising launch."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from ...base.formats import FloatType
from ...base.gpus import Gpu
from ...base.integers import ceil_div
from ...core import planner
from ...core.arguments import Arguments, byte_strides
from ...core.launch import Launch, choose
from ...core.parameters import F32, I32, I64, POINTER, Struct
from ...core.plan import Plan
from ...core.problem import Problem
from ..matmul.nvfp4 import nvfp4_product
from ..quantise.nvfp4 import NVFP4_ROWS_FIELDS, ROWS_A_BLOCK, Nvfp4Rows
from .layer import W2, W13, Layer
from .plan import ROUTING_FIELDS, CombinePlan, SortPlan
from .problem import MAX_TOP_K, Activation

_STRIDES = ("global_expert_stride", "global_part_stride", "global_row_stride", "bias_expert_stride", "bias_row_stride")


@dataclass(frozen=True, slots=True)
class SlotQuantiseProblem(Problem):
    kind: ClassVar[str] = "moe_quantise"

    top_k: int
    x_type: FloatType = "bf16"
    activation: Activation | None = None  # None for the tokens themselves

    def describe(self) -> str:
        return f"NVFP4 quantiser of experts' {self.activation or 'tokens'}"

    def requirements(self) -> dict[str, bool]:
        return {
            f"a token has 1 to {MAX_TOP_K} experts": 1 <= self.top_k <= MAX_TOP_K,
            "tokens have 16 bits": self.x_type != "f32",
        }


@dataclass(frozen=True)
class SlotQuantisePlan(Plan):
    template: ClassVar[str] = "moe/moe_quantise.cu"
    parameters: ClassVar[Struct] = Struct(
        routing=ROUTING_FIELDS,
        to=NVFP4_ROWS_FIELDS,
        **dict.fromkeys(("row_of_slot", "source", "globals", "bias"), POINTER),
        **dict.fromkeys(("source_stride", *_STRIDES), I64),
        bias_type=I32,
        slots=I32,
        limit=F32,
    )

    top_k: int
    x_type: FloatType
    activation: Activation | None

    @property
    def threads(self) -> int:
        return 32 * ROWS_A_BLOCK


@planner.plan.register
def _plan(problem: SlotQuantiseProblem, gpu: Gpu) -> SlotQuantisePlan:
    return SlotQuantisePlan(problem.top_k, problem.x_type, problem.activation)


@planner.all_plans.register
def _all_plans(problem: SlotQuantiseProblem, gpu: Gpu) -> tuple[Plan, ...]:
    """The sort and the sum have no problem of their own."""
    return _plan(problem, gpu), SortPlan(problem.top_k), CombinePlan(problem.top_k, problem.x_type)


@planner.possible.register
def _possible(problem: SlotQuantiseProblem, gpu: Gpu) -> tuple[Plan, ...]:
    return (_plan(problem, gpu),)


def quantised_launches(arguments: Arguments, layer: Layer, activation: Activation) -> list[Launch]:
    slots, hidden_size, width = layer.slots, layer.w13.matrix.k, layer.w2.matrix.k

    def quantise(source: str, stride: int, to: Nvfp4Rows, kind: Activation | None) -> Launch:
        plan = choose(SlotQuantiseProblem(layer.top_k, layer.w13.matrix.x_type, kind), arguments)
        fields = {name: layer.w13.fields[name] for name in ("globals", "bias", "bias_type", *_STRIDES)}
        fields |= {"routing": layer.routing, "to": to.fields, "row_of_slot": "row_of_slot", "slots": slots}
        fields |= {"source": source, "source_stride": stride, "limit": layer.limit}
        return Launch(plan, ceil_div(slots, ROWS_A_BLOCK), fields)

    tokens = Nvfp4Rows.in_scratch(arguments, "tokens", slots, hidden_size)
    hidden = Nvfp4Rows.in_scratch(arguments, "hidden", slots, width)
    products = arguments.scratch("products", (1, slots, 2 * width), torch.float32)
    rows = torch.empty((1, slots, hidden_size), dtype=layer.x.dtype, device="meta")
    return [
        layer.sort(arguments, slots, "ends"),
        quantise("x", byte_strides(layer.x)[0], tokens, None),
        # The GEMM has no global scale for each of gate and up, so the launch after it applies them.
        nvfp4_product(arguments, tokens, W13, layer.w13, ("products", products), "ends", finishes=False),
        quantise("products", byte_strides(products)[1], hidden, activation),
        nvfp4_product(arguments, hidden, W2, layer.w2, ("rows", rows), "ends"),
        layer.combine(),
    ]
