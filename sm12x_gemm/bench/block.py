"""The benchmarks of the expert block, as the models have it on one rank."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from torch.utils._pytree import tree_map

from .. import testing
from ..weights.schemes import SCHEMES
from .benchmark import Benchmark

TOKENS = (1, 4, 16, 64, 2048)
_SIGMOID = {"biases": ("choice_bias",), "routing": {"scoring": "sigmoid", "scale": 2.5}}
_GROUPED = _SIGMOID | {"routing": {"scoring": "sigmoid", "scale": 2.5, "groups": 8, "top_groups": 4}}
# Experts, top-k, hidden size and width; the formats of the routed experts and of the shared one; and all else.
MODELS: dict[str, tuple[tuple[int, int, int, int], str, str, dict[str, Any]]] = {
    "qwen3.6-fp8": ((256, 8, 2048, 512), "fp8", "fp8", {"gated": True}),
    "qwen3.6-nvfp4": ((256, 8, 2048, 512), "nvfp4", "nvfp4", {"gated": True}),
    "v3.2": ((256, 8, 7168, 256), "fp8", "fp8", _GROUPED),
    "glm-5.1-nvfp4": ((256, 8, 6144, 256), "nvfp4", "bf16", _SIGMOID),
    "v4-flash": ((256, 6, 4096, 1024), "mxfp4", "fp8", _SIGMOID | {"routing": {"scoring": "sqrtsoftplus"}}),
}


@dataclass(frozen=True)
class Block(Benchmark):
    """With a residual and a norm, and a shared expert as wide as the others."""

    runs_on_deep_gemm: ClassVar[bool] = False

    tokens: int
    model: str

    @property
    def label(self) -> str:
        return f"{self.tokens} x {self.model}"

    @property
    def flops(self) -> int:
        experts, top_k, hidden, width = MODELS[self.model][0]
        return 2 * self.tokens * hidden * (experts + 3 * width * (top_k + 1))

    @cached_property
    def moved_bytes(self) -> int:
        (experts, top_k, hidden, width), routed, shared, _ = MODELS[self.model]
        used = experts * (1 - (1 - top_k / experts) ** self.tokens)
        each_value = used * SCHEMES[routed].bytes_per_value + SCHEMES[shared].bytes_per_value
        return round(3 * hidden * width * each_value) + 2 * hidden * (experts + 4 * self.tokens)

    def make(self) -> testing.BlockCase:
        sizes, routed, shared, options = MODELS[self.model]
        options = options | {"shared_width": sizes[3], "shared_form": SCHEMES[shared], "norm": True}
        case = testing.expert_block(self.tokens, *sizes, self.device, SCHEMES[routed], **options)
        if case.router.choice_bias is not None:
            case.router.choice_bias.mul_(0.01)  # a trained bias evens the load, where a random one would skew it
        return case

    def copy(self, index: int) -> testing.BlockCase:
        """The routed experts already take gigabytes, so another router that chooses others stands in for a copy."""
        case: testing.BlockCase = self.original
        shared = tree_map(lambda tensor: None if tensor is None else tensor.clone(), case.options["shared"])
        router = replace(case.router, weight=case.router.weight.roll(index, 1))
        return replace(case, router=router, options=case.options | {"shared": shared})


def _all() -> list[Benchmark]:
    return [Block(tokens, model) for model in MODELS for tokens in TOKENS]


FAMILIES = {"expert-block": _all}
