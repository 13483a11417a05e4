"""What sets one GEMM call apart from another, beside its tensors."""

from typing import Literal, NamedTuple

from .problem import Grouping

# The kind of values in both operands. Under "fp8", each may also be FP4.
Values = Literal["fp8", "nvfp4", "bf16"]


class Variant(NamedTuple):
    """A variant is an option of the operation, so it holds only literals and reaches the checks as a plain tuple."""

    grouping: Grouping
    order: str  # the operands' Axes
    invariant: bool = False  # a row's bits must not depend on M
    zeroes_padding: bool = False  # the rows of a contiguous layout that belong to no expert become 0
    skips_heads: bool = False  # d has a gap in each head, as the call's head_splits say
