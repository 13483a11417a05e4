"""The GEMMs whose groups lie along K."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..base.integers import ceil_div
from .operands import Operand, dequantise, store


def _dequantised(groups: Sequence[Tensor], scales: Tensor, depth: int, either_way: bool) -> list[Tensor]:
    """Each group's values [MN, K] times its share of the scales."""
    packed, mn = scales.dtype == torch.int32, len(groups[0])
    counts = [ceil_div(group.shape[1], depth * (4 if packed else 1)) for group in groups]
    if either_way or packed:
        if scales.shape == (mn, mn) and mn > 1 and scales.stride(0) == 1:
            raise ValueError(f"scales of shape {(mn, mn)} and strides {scales.stride()} do not tell which side is K")
        scales = scales.T if scales.shape == (sum(counts), mn) else scales
    return [dequantise(pair, (1, depth)) for pair in zip(groups, scales.split(counts, dim=1), strict=True)]


def _multiply(a: Sequence[Tensor], b: Sequence[Tensor], d: Tensor, c: Tensor | None) -> None:
    store(d, torch.stack([left.double() @ right.double().T for left, right in zip(a, b, strict=True)]), c)


def k_grouped_fp8_gemm_tn_contiguous(
    a: Operand,
    b: Operand,
    d: Tensor,
    ks: Sequence[int],
    ks_tensor: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] = (1, 1, 128),
    compiled_dims: str = "mn",
) -> None:
    """d[g] = c[g] + a[rows of g].T @ b[rows of g]"""
    if ks:
        left, right = (_dequantised(x[0].T.split(list(ks), dim=1), x[1], recipe[2], True) for x in (a, b))
        _multiply(left, right, d, c)


def k_grouped_fp8_gemm_nt_contiguous(
    a: Operand,
    b: Operand,
    d: Tensor,
    ks: Sequence[int],
    ks_tensor: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] = (1, 1, 128),
    compiled_dims: str = "mn",
) -> None:
    """The same for flat values: each group's [M or N, ks[g]] whole, and then the next's."""

    def real(operand: Operand, mn: int) -> list[Tensor]:
        parts = operand[0].flatten().split([mn * k for k in ks])
        return _dequantised([part.view(mn, k) for part, k in zip(parts, ks, strict=True)], operand[1], recipe[2], False)

    if ks:
        _multiply(real(a, d.shape[1]), real(b, d.shape[2]), d, c)


def k_grouped_bf16_gemm_tn_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    ks: Sequence[int],
    ks_tensor: Tensor,
    c: Tensor | None = None,
    compiled_dims: str = "mn",
) -> None:
    if ks:
        _multiply(a.T.split(list(ks), dim=1), b.T.split(list(ks), dim=1), d, c)
