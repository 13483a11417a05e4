"""Schemes: a format with one choice of scales, as a kind of checkpoint stores and names it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.encoding import FP8
from ..base.formats import FLOAT32_BLOCKS, MXFP4_SCALES, NVFP4_SCALES, ScaleFormat, ValueType
from ..base.integers import ceil_div
from .formats import Format, format_of_types
from .weight import Weight

_SCALE_DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "packed": torch.int32, "e8m0": torch.uint8, "e4m3": FP8}
# What other checkpoints call the same tensors.
_OTHER_NAMES = {
    "weight": ("weight_packed",),
    "weight_scale": ("weight_scale_inv", "scale"),
    "weight_scale_inv": ("weight_scale", "scale"),
}
# These concern quantised activations alone.
_UNUSED_NAMES = ("input_scale", "input_global_scale")


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True, slots=True)
class Scheme:
    """FP8 or FP4 with no `scales` has one float32 scale for each row, or with `by_tensor` one for the whole weight."""

    type: ValueType
    scales: ScaleFormat | None = None
    by_tensor: bool = False

    @property
    def format(self) -> Format:
        return format_of_types(self.type, self.scales)

    @property
    def block_rows(self) -> int:
        """How many rows share a block's scale."""
        return self.scales.rows if self.scales else 1

    @property
    def bytes_per_value(self) -> float:
        scale_bytes = self.scales.bytes / (self.scales.rows * self.scales.depth) if self.scales else 0
        return self.format.bits / 8 + scale_bytes

    def tensors(self, n: int, k: int) -> dict[str, TensorSpec]:
        """By their names in a checkpoint: the values of an N x K weight, and then any scales and global scale."""
        format, scales = self.format, self.scales
        found = {"weight": TensorSpec((n, k // max(1, 8 // format.bits)), format.value_dtypes[0])}
        if scales:
            shape = ceil_div(n, scales.rows), ceil_div(k, scales.depth * (4 if scales.type == "packed" else 1))
            found["weight_scale_inv" if scales.rows > 1 else "weight_scale"] = TensorSpec(
                shape, _SCALE_DTYPES[scales.type]
            )
        elif format.scale_dtypes:
            found["weight_scale"] = TensorSpec(() if self.by_tensor else (n, 1), torch.float32)
        if format.has_global_scale:
            found["weight_scale_2"] = TensorSpec((), torch.float32)
        return found

    def weight(self, tensors: Iterable[Tensor]) -> Weight:
        """The Weight of tensors in the order of `tensors()`."""
        return Weight(self.format.name, **dict(zip(("values", "scales", "global_scale"), tensors, strict=False)))

    def on_meta(self, shape: Sequence[int]) -> Weight:
        """A weight of [N, K] or [experts, N, K] values with no memory, for a survey of the calls."""
        *experts, n, k = shape
        specs = self.tensors(n, k).values()
        return self.weight(torch.empty((*experts, *each.shape), dtype=each.dtype, device="meta") for each in specs)


# By the names that the modules take as their `format`.
SCHEMES = {
    "fp8": Scheme("e4m3", FLOAT32_BLOCKS),
    "fp8-32": Scheme("e4m3", ScaleFormat("f32", 32, 32)),
    "fp8-rows": Scheme("e4m3"),
    "fp8-tensor": Scheme("e4m3", by_tensor=True),
    "mxfp4": Scheme("e2m1", MXFP4_SCALES),
    "nvfp4": Scheme("e2m1", NVFP4_SCALES),
    "bf16": Scheme("bf16"),
}


def use_own_names(state: dict[str, Any], prefix: str, names: Iterable[str]) -> None:
    """Renames one weight's entries in a state dict to `names`, and drops those that no call takes."""
    for name in _UNUSED_NAMES:
        state.pop(prefix + name, None)
    for name in names:
        if prefix + name in state:
            continue
        if other := next((each for each in _OTHER_NAMES.get(name, ()) if prefix + each in state), None):
            state[prefix + name] = state.pop(prefix + other)
        elif name == "weight_scale_2" and prefix + "weight_global_scale" in state:
            state[prefix + name] = 1 / state.pop(prefix + "weight_global_scale").float()  # compressed-tensors divides
