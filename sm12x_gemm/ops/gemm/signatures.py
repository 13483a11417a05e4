"""The types of the GEMM calls that have several names, through which a type checker sees their arguments."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

Operand = tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Tensor]  # values and scales, and NVFP4's global scale
Recipe = Sequence[int] | None


class Dense(Protocol):
    def __call__(
        self,
        a: Operand,
        b: Operand,
        d: Tensor,
        c: Tensor | None = None,
        recipe: Recipe = None,
        recipe_a: Recipe = None,
        recipe_b: Recipe = None,
        compiled_dims: str = "nk",
        disable_ue8m0_cast: bool = False,
        alpha: None = None,
        epilogue: None = None,
    ) -> None: ...


class Masked(Protocol):
    def __call__(
        self,
        a: Operand,
        b: Operand,
        d: Tensor,
        masked_m: Tensor,
        expected_m: int,
        recipe: Recipe = None,
        recipe_a: Recipe = None,
        recipe_b: Recipe = None,
        compiled_dims: str = "nk",
        disable_ue8m0_cast: bool = False,
        epilogue: None = None,
        *,
        enable_overlap: bool = False,
        max_block_n: None = None,
        signal: None = None,
    ) -> None: ...


class Contiguous(Protocol):
    def __call__(
        self,
        a: Operand,
        b: Operand,
        d: Tensor,
        grouped_layout: Tensor,
        recipe: Recipe = None,
        recipe_a: Recipe = None,
        recipe_b: Recipe = None,
        compiled_dims: str = "nk",
        disable_ue8m0_cast: bool = False,
        use_psum_layout: bool = False,
        ensure_zero_padding: bool = ...,
        expected_m_for_psum_layout: int | None = None,
        epilogue: None = None,
    ) -> None: ...


class Bf16Dense(Protocol):
    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        d: Tensor,
        c: Tensor | None = None,
        compiled_dims: str = "nk",
        alpha: None = None,
        epilogue: None = None,
    ) -> None: ...


class Bf16Masked(Protocol):
    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        d: Tensor,
        masked_m: Tensor,
        expected_m: int,
        compiled_dims: str = "nk",
        epilogue: None = None,
    ) -> None: ...


class Bf16Contiguous(Protocol):
    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        d: Tensor,
        grouped_layout: Tensor,
        compiled_dims: str = "nk",
        use_psum_layout: bool = False,
        ensure_zero_padding: bool = ...,
        expected_m_for_psum_layout: int | None = None,
        epilogue: None = None,
    ) -> None: ...
