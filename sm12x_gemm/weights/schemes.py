"""Schemes: a format with one choice of scales, as a kind of checkpoint stores and names it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.encoding import FP8
from ..base.formats import FLOAT32_BLOCKS, FLOAT_TYPES, MXFP4_SCALES, NVFP4_SCALES, ScaleFormat, WeightType
from ..base.integers import ceil_div
from .formats import Format, format_of_types
from .weight import Weight

_SCALE_DTYPES = {name: dtype for dtype, name in FLOAT_TYPES.items()} | {
    "packed": torch.int32,
    "e8m0": torch.uint8,
    "e4m3": FP8,
}
# What other checkpoints call the same tensors.
_OTHER_NAMES = {
    "weight": ("weight_packed",),
    "weight_scale": ("weight_scale_inv", "scale"),
    "weight_scale_inv": ("weight_scale", "scale"),
}
# These concern quantised activations alone, or repeat what the shapes tell.
_UNUSED_NAMES = ("input_scale", "input_global_scale", "weight_shape")


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True, slots=True)
class Scheme:
    """Quantised values with no `scales` have a scale for each row, or with `by_tensor` one for the weight."""

    type: WeightType
    scales: ScaleFormat | None = None
    by_tensor: bool = False
    zeros: bool = False  # integers have a zero point for each scale
    row_scale_dtype: torch.dtype = torch.float32

    @property
    def format(self) -> Format:
        return format_of_types(self.type, self.scales)

    @property
    def k_multiple(self) -> int:
        return self.scales.depth if self.scales and self.format.is_integer else self.format.k_multiple

    @property
    def block_rows(self) -> int:
        """How many rows share a block's scale."""
        return self.scales.rows if self.scales else 1

    @property
    def bytes_per_value(self) -> float:
        scale_bytes = (self.scales.bytes + self.zeros) / (self.scales.rows * self.scales.depth) if self.scales else 0
        return self.format.bits / 8 + scale_bytes

    def for_tokens(self, dtype: torch.dtype) -> "Scheme":
        """The scheme in a model of this type, which the scales of a group of integers share."""
        if not (self.format.is_integer and self.scales and dtype in FLOAT_TYPES):
            return self
        return replace(self, scales=replace(self.scales, type=FLOAT_TYPES[dtype]))

    def in_an_engine(self, dtype: torch.dtype) -> "Scheme":
        """As `for_tokens`, but engines hold the scale of a whole row of integers in the model's type too."""
        is_by_row = self.format.is_integer and not self.scales
        return replace(self, row_scale_dtype=dtype) if is_by_row else self.for_tokens(dtype)

    def tensors(self, n: int, k: int) -> dict[str, TensorSpec]:
        """By their names in a checkpoint: an N x K weight's values, any scales, and any global scale or zeros."""
        format, scales = self.format, self.scales
        found = {"weight": TensorSpec((n, k // max(1, 8 // format.bits)), format.value_dtypes[0])}
        if scales:
            shape = ceil_div(n, scales.rows), ceil_div(k, scales.depth * (4 if scales.type == "packed" else 1))
            found["weight_scale_inv" if scales.rows > 1 else "weight_scale"] = TensorSpec(
                shape, _SCALE_DTYPES[scales.type]
            )
        elif format.scale_dtypes:
            found["weight_scale"] = TensorSpec(() if self.by_tensor else (n, 1), self.row_scale_dtype)
        if format.has_global_scale:
            found["weight_scale_2"] = TensorSpec((), torch.float32)
        if self.zeros:
            found["weight_zero_point"] = TensorSpec(found["weight_scale"].shape, torch.uint8)
        return found

    def weight(self, tensors: Iterable[Tensor]) -> Weight:
        """The Weight of tensors in the order of `tensors()`."""
        names = "values", "scales", "zeros" if self.zeros else "global_scale"
        return Weight(self.format.name, **dict(zip(names, tensors, strict=False)))

    def on_meta(self, shape: Sequence[int]) -> Weight:
        """A weight of [N, K] or [experts, N, K] values with no memory, for a survey of the calls."""
        *experts, n, k = shape
        specs = self.tensors(n, k).values()
        return self.weight(torch.empty((*experts, *each.shape), dtype=each.dtype, device="meta") for each in specs)


_INTEGERS: tuple[WeightType, ...] = ("int4", "int8")
# By the names that the modules take as their `format`.
SCHEMES = {
    "fp8": Scheme("e4m3", FLOAT32_BLOCKS),
    "fp8-32": Scheme("e4m3", ScaleFormat("f32", 32, 32)),
    "fp8-rows": Scheme("e4m3"),
    "fp8-tensor": Scheme("e4m3", by_tensor=True),
    "mxfp4": Scheme("e2m1", MXFP4_SCALES),
    "nvfp4": Scheme("e2m1", NVFP4_SCALES),
    "bf16": Scheme("bf16"),
    "fp16": Scheme("f16"),
} | {
    f"{kind}{group}{'-zeros' * zeros}": Scheme(kind, ScaleFormat("bf16", 1, depth) if depth else None, zeros=zeros)
    for kind in _INTEGERS
    for group, depth in (("", 128), ("-64", 64), ("-32", 32), ("-rows", 0))
    for zeros in (False, True)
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
