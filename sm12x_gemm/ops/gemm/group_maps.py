"""The launch that makes tensor maps for FP8 groups along K, where each is stored whole before the next."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from ...base.gpus import Gpu
from ...core import planner
from ...core.arguments import Arguments
from ...core.launch import Launch, choose
from ...core.parameters import I32, POINTER, TENSOR_MAP, Struct
from ...core.plan import Plan
from ...core.problem import Problem

MAPS, MAP_BYTES = "group maps", 128


@dataclass(frozen=True, slots=True)
class GroupMapsProblem(Problem):
    """One kernel serves every call."""

    kind: ClassVar[str] = "group_maps"

    def describe(self) -> str:
        return "tensor maps of groups along K"


@dataclass(frozen=True, kw_only=True)
class GroupMapsPlan(Plan):
    template: ClassVar[str] = "gemm/group_maps.cu"
    parameters: ClassVar[Struct] = Struct(
        **dict.fromkeys(("a", "b"), TENSOR_MAP),
        **dict.fromkeys(("a_values", "b_values", "depths", "maps"), POINTER),
        **dict.fromkeys(("groups", "m", "n", "k_blocks"), I32),
    )

    @property
    def threads(self) -> int:
        return 32

    @property
    def smem_bytes(self) -> int:
        return 2 * MAP_BYTES


@planner.plan.register
def _plan(problem: GroupMapsProblem, gpu: Gpu) -> GroupMapsPlan:
    return GroupMapsPlan()


def group_maps_launch(arguments: Arguments, gemm: Launch, k_blocks: int) -> Launch:
    """It fills MAPS, from the maps that the `gemm` after it has of each operand's first K block."""
    groups, m, n = arguments.tensors["d"].shape
    arguments.scratch(MAPS, (groups, 2, MAP_BYTES), torch.uint8)
    fields = {"a": gemm.fields["a"], "b": gemm.fields["b"], "a_values": "a", "b_values": "b", "depths": "ks_tensor"}
    fields |= {"maps": MAPS, "groups": groups, "m": m, "n": n, "k_blocks": k_blocks}
    return Launch(choose(GroupMapsProblem(), arguments), min(groups, arguments.sms), fields)
