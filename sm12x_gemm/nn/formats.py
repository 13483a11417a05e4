"""What the modules share: their sizes' checks, the reading of a checkpoint's tensor, and casts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..base import encoding
from ..base.encoding import FLOATS, FP4_STORAGE, FP8
from ..base.integers import ceil_div
from ..weights.layouts import unpacked_along_n
from ..weights.schemes import SCHEMES, Scheme


def scheme_named(module: str, format: str) -> Scheme:
    if not isinstance(format, str) or format not in SCHEMES:
        raise ValueError(f"{module}: format is {format!r}, but must be one of {', '.join(map(repr, SCHEMES))}.")
    return SCHEMES[format]


def check_sizes(module: str, sizes: dict[str, tuple[int, int]]) -> None:
    """`sizes` has each size by name, and what it must be a multiple of."""
    for name, (size, multiple) in sizes.items():
        if not isinstance(size, int) or size < 1 or size % multiple:
            raise ValueError(f"{module}: {name} is {size!r}, but must be a positive multiple of {multiple}.")


def _spellings(shape: torch.Size, is_by_row: bool) -> list[tuple[int, ...]]:
    """The shapes in which checkpoints store a tensor. A row of scales is never taken for a column, or the reverse."""
    if shape.numel() == 1:
        return [(1,) * count for count in range(5)]
    if len(shape) != 2:
        return [shape]
    # ModelOpt gives each block two dimensions of its own.
    return [shape, (shape[0], 1, shape[1], 1), *[shape[:1]] * (is_by_row and shape[1] == 1)]


def _from_words(key: str, words: Tensor, part: Tensor) -> Tensor:
    """compressed-tensors packs integers into int32: the values along K, and the zero points along N."""
    if not key.endswith("zero_point"):
        return words.contiguous().view(torch.uint8) if key.endswith("weight") else words
    bits = next((bits for bits in (4, 8) if len(words) == ceil_div(len(part) * bits, 32)), None)
    return unpacked_along_n(words, bits, len(part)) if bits else words


def converted(key: str, given: Any, part: Tensor, is_by_row: bool = False) -> Tensor:
    """A checkpoint's tensor in the type and shape of `part`. A plain copy would take bytes for numbers."""
    accepted: tuple[torch.dtype, ...] = (part.dtype,)
    if getattr(given, "dtype", None) == torch.int32 and part.dtype == torch.uint8 and given.dim() == 2:
        given = _from_words(key, given, part)
    is_scale = "scale" in key.rpartition(".")[2]
    if is_scale and part.dtype != FP8:
        accepted = (*FLOATS, torch.uint8, torch.float8_e8m0fnu)
    elif part.dtype in (torch.uint8, *FLOATS):
        accepted = FLOATS if part.dtype in FLOATS else FP4_STORAGE
    encoding.require("load_state_dict", key, given, accepted)
    if given.shape not in _spellings(part.shape, is_by_row):
        raise ValueError(
            f"load_state_dict: {key} has shape {tuple(given.shape)}, but must have shape {tuple(part.shape)}."
        )
    tensor: Tensor = given.detach().reshape(part.shape)
    if part.dtype != torch.uint8:
        return (tensor.view(torch.float8_e8m0fnu) if tensor.dtype == torch.uint8 else tensor).to(part.dtype)
    if tensor.dtype not in FLOATS:
        return tensor.view(torch.uint8)
    exponents = encoding.ue8m0_bytes(tensor.float())
    if not tensor.is_meta and ((exponents == encoding.UE8M0_NAN) & tensor.isfinite()).any():
        raise ValueError(
            f"load_state_dict: {key} holds other numbers than powers of two, which MXFP4's scales must be."
        )
    return exponents


class KeepsItsFormat(torch.nn.Module):
    """Casts such as `.half()` reach only the biases. The other tensors move between devices bit for bit."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        named = (*self.named_parameters(recurse=False), *self.named_buffers(recurse=False))
        kept = [each for name, tensor in named if not name.endswith("bias") for each in (tensor, tensor.grad)]

        def keeping_bits(tensor: Tensor) -> Tensor:
            if not any(tensor is each for each in kept):
                return fn(tensor)
            bits = tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])
            moved = fn(bits)
            # Only `.type()` casts integers too.
            return (moved if moved.dtype == bits.dtype else bits.to(moved.device)).view(tensor.dtype)

        return super()._apply(keeping_bits, recurse)
