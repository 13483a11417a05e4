"""The einsum calls."""

import re
from typing import Any

import torch
from torch import Tensor

from .operands import Operand, dequantise, store

_EXPRESSIONS = ("bhr,hdr->bhd", "bhd,hdr->bhr", "bhd,bhr->hdr")


def fp8_einsum(
    expr: str, a: Operand, b: Operand, d: Tensor, c: Tensor | None = None, recipe: tuple[int, int, int] = (1, 128, 128)
) -> None:
    """d = c + einsum(expr, a, b)"""
    if expr not in _EXPRESSIONS:
        raise ValueError(f"fp8_einsum: expr is {expr!r}, but must be one of {', '.join(map(repr, _EXPRESSIONS))}.")
    (letters_a, letters_b, letters_d), (rows_a, rows_b, depth) = re.split(",|->", expr), recipe

    def real(operand: Any, letters: str, rows: int) -> Tensor:
        # Blocks are defined on a matrix for each h, whose K is the letter that d lacks.
        order = sorted(range(3), key=lambda dim: (letters[dim] != "h", letters[dim] not in letters_d))
        matrices = dequantise((*(part.permute(order) for part in operand[:2]), *operand[2:]), (rows, depth))
        return matrices.movedim((0, 1, 2), tuple(order))

    store(d, torch.einsum(expr, real(a, letters_a, rows_a), real(b, letters_b, rows_b)), c)


def einsum(expr: str, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, use_cublaslt: bool = False) -> None:
    """d = c + einsum(expr, a, b)"""
    store(d, torch.einsum(expr, a.double(), b.double()), c)
