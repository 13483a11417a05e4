"""Layouts: the names and the order in which each kind of checkpoint holds a Weight's tensors.

Every engine's plugin reads this one table. A tensor may have leading dimensions, as experts do.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from .weight import Weight

AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of eight neighbouring columns lies in its word
STEP_BYTES = 1 << 26  # of experts that are reordered at a time. One matrix is never split


@dataclass(frozen=True, slots=True)
class Layout:
    """How one kind of checkpoint holds N x K values that have G groups of scales along K.

    Args:
        name: What a user is told.
        format: That of the Weight.
        values, scales, zeros, global_scale: The last part of each tensor's name, or None if there is no such tensor.
        order: "rows" is a Weight's own, except that zero points are packed along N. "gptq" has int32 values packed
            along K, as [K / 8, N] or [K / 4, N]. "awq" has int32 values [K, N / 8] and zero points [G, N / 8]. The last
            two have scales [G, N].
        global_scale_divides: Whether the global scale divides the weight, where a Weight's multiplies it.
    """

    name: str
    format: str
    values: str = "weight"
    scales: str | None = None
    zeros: str | None = None
    global_scale: str | None = None
    order: Literal["rows", "gptq", "awq"] = "rows"
    global_scale_divides: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        """Of all the tensors that make a Weight, the values first."""
        return tuple(filter(None, (self.values, self.scales, self.zeros, self.global_scale)))

    def reorder(self, tensors: Mapping[str, Tensor]) -> None:
        """Puts the bytes of the values and the scales into a Weight's order. Call it exactly once after each load.

        The tensors keep their shapes and addresses, so an engine can load them again, and there is no second copy.
        """
        if self.order != "rows" and self.scales:
            _rewrite(tensors[self.values], _awq_values if self.order == "awq" else _transposed)
            _rewrite(tensors[self.scales], _transposed)

    def weight(self, tensors: Mapping[str, Tensor]) -> Weight:
        """The Weight of tensors that `reorder` has seen. Before that it has the right shapes, which a survey needs.

        Its values and scales are views. Zero points and a global scale that divided are new, so keep the result.
        """
        values, scales, zeros, global_scale = (
            tensors[name].detach() if name else None
            for name in (self.values, self.scales, self.zeros, self.global_scale)
        )
        assert values is not None
        if self.format in ("int4", "int8"):
            assert scales is not None
            if self.order != "rows":
                scales = scales.view(scales.mT.shape)
            values = values.view(torch.uint8).view(*scales.shape[:-1], -1)
            if zeros is not None and self.order == "awq":
                zeros = _awq_columns(zeros).mT.contiguous()
            elif zeros is not None:
                zeros = unpacked_along_n(zeros, 4 if self.format == "int4" else 8, values.shape[-2])
        if global_scale is not None and self.global_scale_divides:
            global_scale = 1 / global_scale.float()
        return Weight(self.format, values, scales, zeros=zeros, global_scale=global_scale)


def _rewrite(tensor: Tensor, reordered: Callable[[Tensor], Tensor]) -> None:
    """`reordered` gives new contiguous matrices of as many bytes as those that it gets."""
    if tensor.is_meta or not tensor.numel():
        return
    matrices = tensor.detach().view(-1, *tensor.shape[-2:])
    for some in matrices.split(max(1, STEP_BYTES // matrices[0].nbytes)):
        some.view(-1).view(torch.uint8).copy_(reordered(some).view(-1).view(torch.uint8))


def _transposed(matrices: Tensor) -> Tensor:
    return matrices.mT.clone(memory_format=torch.contiguous_format)


def _awq_column(words: Tensor, column: int) -> Tensor:
    """Of each word's eight codes, the one of this column, as uint8."""
    byte, is_high = divmod(AWQ_NIBBLES[column], 2)
    pairs = words.view(torch.uint8)[..., byte::4]
    return pairs >> 4 if is_high else pairs & 15


def _awq_columns(words: Tensor) -> Tensor:
    return torch.stack([_awq_column(words, column) for column in range(8)], -1).flatten(-2)


def _awq_values(words: Tensor) -> Tensor:
    """One column of each eight at a time, so that no temporary tensor has a byte for each code."""
    experts, k, eights = words.shape
    values = words.new_empty((experts, eights, 8, k // 2), dtype=torch.uint8)
    for column in range(8):
        codes = _awq_column(words, column)
        values[:, :, column] = (codes[:, 0::2] | codes[:, 1::2] << 4).mT
    return values


def unpacked_along_n(words: Tensor, bits: int, n: int) -> Tensor:
    """uint8 [N, G] from words of any size that each hold neighbouring rows' codes, the first in the lowest bits."""
    shifts = range(0, 8 * words.element_size(), bits)
    codes = torch.stack([(words >> shift & (1 << bits) - 1).to(torch.uint8) for shift in shifts], -2)
    return codes.flatten(-3, -2)[..., :n, :].contiguous()


BF16 = Layout("bf16", "bf16")
FP16 = Layout("fp16", "fp16")
# Scales by tensor, row or block, whose shape tells which. MXFP8 is the block of 1 x 32.
FP8 = Layout("FP8", "fp8", scales="weight_scale")
FP8_BLOCKS = Layout("FP8", "fp8", scales="weight_scale_inv")
MXFP8 = Layout("MXFP8", "fp8", scales="weight_scale")
MXFP4 = Layout("MXFP4", "mxfp4", scales="weight_scale")
NVFP4 = Layout("NVFP4", "nvfp4", scales="weight_scale", global_scale="weight_scale_2")
PACKED_MXFP4 = Layout("MXFP4", "mxfp4", "weight_packed", "weight_scale")
PACKED_NVFP4 = Layout(
    "NVFP4", "nvfp4", "weight_packed", "weight_scale", global_scale="weight_global_scale", global_scale_divides=True
)
AWQ = Layout("AWQ INT4", "int4", "qweight", "scales", "qzeros", order="awq")


def packed_integers(bits: int, has_zeros: bool) -> Layout:
    """compressed-tensors' pack-quantized, of 4 or 8 bits."""
    return Layout(
        f"INT{bits}", f"int{bits}", "weight_packed", "weight_scale", "weight_zero_point" if has_zeros else None
    )


def gptq(bits: int) -> Layout:
    """Of 4 or 8 bits. It is symmetric and in the order of K, so `qzeros` and `g_idx` tell nothing."""
    return Layout(f"GPTQ INT{bits}", f"int{bits}", "qweight", "scales", order="gptq")
