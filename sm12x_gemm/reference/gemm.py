"""The GEMMs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base import settings
from ..base.integers import align
from .operands import Block, Operand, dequantise, store


def _blocks(recipe: Any, recipe_a: Block | None, recipe_b: Block | None) -> tuple[Block, Block]:
    if recipe_a and recipe_b:
        return recipe_a, recipe_b
    rows_a, rows_b, depth = recipe or (1, 128, 128)
    return (rows_a, depth), (rows_b, depth)


def _group(operand: Operand | Tensor, group: int) -> Operand | Tensor:
    if isinstance(operand, Tensor):
        return operand[group]
    # One global scale may serve all groups.
    return tuple(part if part.shape in ((), (1,)) else part[group] for part in operand)


def fp8_gemm_nt(
    a: Operand | Tensor,
    b: Operand | Tensor,
    d: Tensor,
    c: Tensor | None = None,
    recipe: tuple[int, int, int] | None = None,
    recipe_a: Block | None = None,
    recipe_b: Block | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """d = c + a @ b.T"""
    block_a, block_b = _blocks(recipe, recipe_a, recipe_b)
    store(d, dequantise(a, block_a) @ dequantise(b, block_b).mT, c)


def m_grouped_gemm_masked(
    a: Operand | Tensor,
    b: Operand | Tensor,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: tuple[int, int, int] | None = None,
    recipe_a: Block | None = None,
    recipe_b: Block | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """d[g] = a[g] @ b[g].T in the first masked_m[g] rows. The others stay as they are."""
    block_a, block_b = _blocks(recipe, recipe_a, recipe_b)
    for group, rows in enumerate(masked_m.tolist()):
        if rows > 0:
            d[group, :rows] = dequantise(_group(a, group), block_a)[:rows] @ dequantise(_group(b, group), block_b).T


def expert_rows(layout: Tensor, groups: int, m: int, use_psum_layout: bool) -> Iterator[tuple[int, Tensor | slice]]:
    """Each expert of a contiguous layout that has rows, and a mask or a slice that selects them."""
    if not use_psum_layout:
        yield from ((group, layout == group) for group in layout.unique().tolist() if 0 <= group < groups)
        return
    start = 0
    for group, end in enumerate(layout.clamp(0, m).tolist()):
        if end > start:
            yield group, slice(start, end)
        start = align(end, settings.get_mk_alignment_for_contiguous_layout())


def m_grouped_fp8_gemm_nt_contiguous(
    a: Operand | Tensor,
    b: Operand | Tensor,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: tuple[int, int, int] | None = None,
    recipe_a: Block | None = None,
    recipe_b: Block | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """Each row of a times its expert's weights. Padding rows of d become 0, unless they are to be left."""
    block_a, block_b = _blocks(recipe, recipe_a, recipe_b)
    groups = len(b if isinstance(b, Tensor) else b[0])
    activations = dequantise(a, block_a)
    if ensure_zero_padding:
        d.zero_()
    for group, rows in expert_rows(grouped_layout, groups, len(d), use_psum_layout):
        d[rows] = (activations[rows] @ dequantise(_group(b, group), block_b).T).to(d.dtype)


def columns_written(n: int, head_splits: Sequence[int], device: torch.device) -> Tensor:
    """Where each of the product's columns lies in a d that has a gap in each head."""
    (left, middle, right), columns = head_splits, torch.arange(n, device=device)
    return columns + (columns // (left + right) + (columns % (left + right) >= left)) * middle


def fp8_gemm_nt_skip_head_mid(
    a: Operand,
    b: Operand,
    d: Tensor,
    head_splits: Sequence[int],
    recipe: tuple[int, int, int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """a @ b.T around the middle of each head of d, which stays as it is."""
    block_a, block_b = _blocks(recipe, None, None)
    product = dequantise(a, block_a) @ dequantise(b, block_b).T
    d[:, columns_written(product.shape[1], head_splits, d.device)] = product.to(d.dtype)


def bf16_gemm_nt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk") -> None:
    fp8_gemm_nt(a, b, d, c)


def bf16_gemm_nn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk") -> None:
    fp8_gemm_nt(a, b.T, d, c)


def m_grouped_bf16_gemm_nt_masked(
    a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, expected_m: int, compiled_dims: str = "nk"
) -> None:
    m_grouped_gemm_masked(a, b, d, masked_m, expected_m)


def m_grouped_bf16_gemm_nt_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    grouped_layout: Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    m_grouped_fp8_gemm_nt_contiguous(
        a, b, d, grouped_layout, use_psum_layout=use_psum_layout, ensure_zero_padding=ensure_zero_padding
    )


def _transposed(operand: Operand | Tensor) -> Any:
    return operand.mT if isinstance(operand, Tensor) else (operand[0].mT, operand[1].mT, *operand[2:])


def _in_order(order: str, call: Callable[..., None]) -> Callable[..., None]:
    """A call with nt in its name, for operands in another order."""

    def reordered(a: Any, b: Any, *others: Any, **options: Any) -> None:
        call(_transposed(a) if order[0] == "t" else a, _transposed(b) if order[1] == "n" else b, *others, **options)

    return reordered


fp8_fp4_gemm_nt = fp8_gemm_nt
fp8_gemm_nn = fp8_fp4_gemm_nn = _in_order("nn", fp8_gemm_nt)
fp8_gemm_tn = fp8_fp4_gemm_tn = _in_order("tn", fp8_gemm_nt)
fp8_gemm_tt = fp8_fp4_gemm_tt = _in_order("tt", fp8_gemm_nt)
bf16_gemm_tn, bf16_gemm_tt = _in_order("tn", bf16_gemm_nt), _in_order("tt", bf16_gemm_nt)
m_grouped_fp8_gemm_nt_masked = m_grouped_fp8_fp4_gemm_nt_masked = fp8_m_grouped_gemm_nt_masked = m_grouped_gemm_masked
bf16_m_grouped_gemm_nt_masked = m_grouped_bf16_gemm_nt_masked
m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_gemm_nn_contiguous = _in_order("nn", m_grouped_fp8_gemm_nt_contiguous)
m_grouped_fp8_fp4_gemm_nn_contiguous = m_grouped_fp8_gemm_nn_contiguous
m_grouped_bf16_gemm_nn_contiguous = _in_order("nn", m_grouped_bf16_gemm_nt_contiguous)
