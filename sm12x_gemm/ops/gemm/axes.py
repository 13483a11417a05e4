"""The order of a GEMM's dimensions, in einsum's notation. The letters are g for the group, m, n and k."""

from typing import NamedTuple

from torch import Tensor

from ...base.encoding import FP4_STORAGE

# DeepGEMM's einsum expressions in these letters.
EXPRESSIONS = {"bhr,hdr->bhd": "mgk,gnk->mgn", "bhd,hdr->bhr": "mgk,gkn->mgn", "bhd,bhr->hdr": "kgm,kgn->gmn"}
SUM_OF_PRODUCTS = "bmk,bnk->mn"


class Axes(NamedTuple):
    a: str
    b: str
    d: str

    @staticmethod
    def parse(text: str) -> "Axes":
        return Axes(*text.replace("->", ",").split(","))


def arranged(tensor: Tensor, axes: str, order: str) -> Tensor:
    """A view of a tensor with these axes in another order, with one group if it had none."""
    if "g" not in axes:
        tensor, axes = tensor[None], f"g{axes}"
    return tensor.permute([axes.index(axis) for axis in order])


def is_mn_major(values: Tensor) -> bool:
    """Whether K is not the contiguous dimension of a (group, M or N, K) view."""
    return values.numel() > 0 and values.shape[2] > 1 and values.stride(2) != 1


def matrix_size(values: Tensor) -> tuple[int, int]:
    """The M or N, and the K, of a (group, M or N, K) view. FP4 values share bytes along its contiguous dimension."""
    _, rows, columns = values.shape
    if values.dtype not in FP4_STORAGE:
        return rows, columns
    return (2 * rows, columns) if is_mn_major(values) else (rows, 2 * columns)
