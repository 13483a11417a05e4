"""DeepGEMM's einsum calls. All their expressions but one are a batch of GEMMs."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from ...core.arguments import refuse_unsupported
from .arguments import bf16_gemm, scaled_gemm
from .axes import EXPRESSIONS, SUM_OF_PRODUCTS
from .signatures import Operand, Recipe
from .slices import sum_of_products
from .variant import Variant

_VARIANTS = {expr: Variant("batched", order) for expr, order in EXPRESSIONS.items()}


def _known(call: str, expr: Any, known: Collection[str]) -> str:
    if not isinstance(expr, str) or (plain := "".join(expr.split())) not in known:
        raise NotImplementedError(f"{call}: expr is {expr!r}, but only {', '.join(map(repr, known))} are supported.")
    return plain


def fp8_einsum(
    expr: str,
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = (1, 128, 128),
    epilogue: None = None,
    use_128x4_sfd_layout: bool = False,
) -> None:
    """Writes d = c + einsum(expr, a, b) for quantised operands: a GEMM for each h.

    Args:
        expr: "bhr,hdr->bhd", "bhd,hdr->bhr" or "bhd,bhr->hdr". The letter that d lacks is K.
        a, b: FP8 or FP4 values, and scales whose dimensions are in the same order.
        d: The output, in bfloat16, float16 or float32.
        c: Added to the product. It has the shape and dtype of d, and may be d.

    Scales, `recipe` and errors are as in fp8_gemm_nt. The last two arguments must keep their defaults.
    """
    variant = _VARIANTS[_known("fp8_einsum", expr, EXPRESSIONS)]
    refuse_unsupported("fp8_einsum", epilogue=epilogue, use_128x4_sfd_layout=use_128x4_sfd_layout)
    scaled_gemm("fp8_einsum", variant, a, b, c, d, recipe)


def einsum(expr: str, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, use_cublaslt: bool = False) -> None:
    """As fp8_einsum, for plain bfloat16 tensors. `expr` may also be "bmk,bnk->mn". `use_cublaslt` has no effect."""
    expr = _known("einsum", expr, (*EXPRESSIONS, SUM_OF_PRODUCTS))
    if expr == SUM_OF_PRODUCTS:
        sum_of_products("einsum", [a, b, c], [d])
    else:
        bf16_gemm("einsum", _VARIANTS[expr], a, b, c, d)
