"""The tokens of a layer, as its kernels read them."""

import torch
from torch import Tensor


def with_aligned_rows(x: Tensor) -> Tensor:
    """16-bit [rows, K] whose rows are aligned to 16 bytes: x itself, or else a copy."""
    has_good_strides = x.is_contiguous() or (x.stride(1) == 1 and x.stride(0) > 0 and x.stride(0) % 8 == 0)
    if has_good_strides and x.storage_offset() % 8 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)
