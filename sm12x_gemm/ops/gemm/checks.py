"""The checks that the GEMMs' operations share. Each gives views of its arguments as (group, row, column)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...base.encoding import FP8
from ...base.formats import FLOAT_TYPES, ValueType
from ...core.arguments import Arguments, byte_strides
from .axes import arranged
from .problem import MAX_GROUPS, MAX_M, MAX_N

MAX_OUTPUTS = 1 << 37
MAX_SCALE_STRIDE = (1 << 32) - 1  # in bytes


def view(arguments: Arguments, name: str, dtypes: Sequence[torch.dtype], axes: str, order: str) -> Tensor:
    return arranged(arguments.tensor(name, dtypes, len(axes)), axes, order)


def value_type(values: Tensor) -> ValueType:
    return "e4m3" if values.dtype == FP8 else "bf16" if values.dtype == torch.bfloat16 else "e2m1"


def check_outputs(arguments: Arguments, axes: str, groups: int, m: int, n: int) -> tuple[Tensor | None, Tensor]:
    """c, if it is given, and d."""
    d = view(arguments, "d", list(FLOAT_TYPES), axes, "gmn")
    given_a, given_b = (tuple(arguments.tensors[name].shape) for name in "ab")
    shape = [{"g": groups, "m": m, "n": n}[axis] for axis in axes]
    arguments.shape("d", shape, f"for a of {given_a} and b of {given_b}")
    arguments.limit("M (the rows of a)", m, MAX_M)
    arguments.limit("N (the rows of b)", n, MAX_N)
    arguments.limit("the number of groups in d", len(d), MAX_GROUPS)
    arguments.limit("the number of elements in d", d.numel(), MAX_OUTPUTS)
    arguments.writable("d")
    if arguments.tensors["c"] is None:
        return None, d
    c = view(arguments, "c", [d.dtype], axes, "gmn")
    arguments.shape("c", shape, "as d has")
    arguments.rows_contiguous("c")
    arguments.may_be_output.add("c")
    return c, d


def check_scale_strides(arguments: Arguments, name: str, scales: Tensor) -> None:
    arguments.limit(f"a stride of {name} in bytes", max(byte_strides(scales)[1:]), MAX_SCALE_STRIDE)


def is_whole_number(value: Any) -> bool:
    """NumPy's integers count. A tensor does not, because reading it would wait for the GPU."""
    return isinstance(value, (int, torch.SymInt)) or (not isinstance(value, Tensor) and hasattr(value, "__index__"))
