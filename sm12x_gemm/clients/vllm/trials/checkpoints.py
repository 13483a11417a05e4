"""Random weights as each layout's checkpoint holds them. They are packed here, so that a layout's reading is tested."""

from dataclasses import replace

import torch
from torch import Tensor

from .... import reference
from ....base.encoding import FP8
from ....base.integers import ceil_div
from ....weights.formats import FORMATS
from ....weights.layouts import Layout
from ....weights.weight import Weight
from .throwaway import Draws

AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)  # of a word's nibbles, from the lowest
# The root mean square of each format's random values, less any zero point.
SIZES = {"fp8": 1.0, "mxfp4": 3.0, "nvfp4": 3.0, "int4": 5.0, "int8": 75.0}


def _codes(draws: Draws, bits: int, *shape: int) -> Tensor:
    return torch.randint(1 << bits, shape, generator=draws.generator, dtype=torch.uint8, device="cpu")


def _bytes(codes: Tensor, bits: int) -> Tensor:
    """Packs along the last dimension, with the first code in the lowest bits."""
    return (codes if bits == 8 else codes[:, 0::2] | codes[:, 1::2] << 4).contiguous()


def _words(codes: Tensor, bits: int) -> Tensor:
    return _bytes(codes, bits).flatten().view(torch.int32).view(len(codes), -1)


def _scale_shape(like: Weight, n: int, k: int) -> tuple[int, ...]:
    """For an N x K weight with the blocks of `like`."""
    assert like.scales is not None
    format = FORMATS[like.format]
    if like.scales.dim() < like.values.dim():
        return ()
    if like.scales.shape[-2:] == (format.size(like.values)[0], 1):
        return n, 1
    found = format.block_scales(like.scales, like.values)
    assert found
    return ceil_div(n, found[1][0]), ceil_div(k, found[1][1])


def _scales(draws: Draws, like: Weight, n: int, k: int, size: float, exact: bool = False) -> Tensor:
    """They differ from block to block, so a misplaced one shows."""
    assert like.scales is not None
    scales = (draws.normal(*_scale_shape(like, n, k)) / 2).exp2() * size
    if like.scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
        return scales.to(torch.float8_e8m0fnu).view(like.scales.dtype)
    return (scales.log2().round().exp2() if exact else scales).to(like.scales.dtype)


def _integers(draws: Draws, layout: Layout, n: int, k: int, scales: Tensor) -> tuple[list[Tensor], Weight]:
    bits = FORMATS[layout.format].bits
    codes, zeros = _codes(draws, bits, n, k), _codes(draws, 3, *scales.shape) + ((1 << bits - 1) - 4)
    weight = Weight(layout.format, _bytes(codes, bits), scales, zeros=zeros if layout.zeros else None)
    if layout.order == "awq":
        values, points = (each.T.unflatten(1, (-1, 8))[..., AWQ_COLUMNS].flatten(1) for each in (codes, zeros))
        return [_words(values, bits), scales.T, _words(points, bits)], weight
    if layout.order == "gptq":
        return [_words(codes, bits).T, scales.T, _words(zeros.T - 1, bits)], weight
    # Bytes that are not called packed are signed.
    values = (codes ^ 128).view(torch.int8) if layout.values == "weight" else _words(codes, bits)
    return [values, scales, _words(zeros.T, bits).T], weight


def drawn(draws: Draws, layout: Layout, like: Weight, n: int, k: int, size: float) -> tuple[dict[str, Tensor], Weight]:
    """A checkpoint's tensors by the layout's names, and the N x K Weight that they stand for.

    `like` has the blocks and types, and a K of over one block if this has. A product with normal tokens is near `size`.
    """
    size /= k**0.5 * SIZES.get(layout.format, 1.0)
    if layout.scales is None:
        weight = Weight(layout.format, (draws.normal(n, k) * size).to(like.values.dtype))
        tensors = [weight.values]
    elif FORMATS[layout.format].is_integer:
        tensors, weight = _integers(draws, layout, n, k, _scales(draws, like, n, k, size))
    else:
        values = draws.normal(n, k).to(FP8) if layout.format == "fp8" else _codes(draws, 8, n, k // 2)
        tensors = [values, _scales(draws, like, n, k, 1.0 if layout.global_scale else size)]
        weight = Weight(layout.format, *tensors)
        if layout.global_scale:
            weight = replace(weight, global_scale=(whole := (draws.normal() / 2).exp2() * size))
            tensors.append(1 / whole if layout.global_scale_divides else whole)
    return {name: each.contiguous() for name, each in zip(layout.names, tensors, strict=False)}, weight


def drawn_exactly(draws: Draws, like: Weight, n: int, k: int, size: float) -> tuple[Tensor, Weight]:
    """A float32 matrix of powers of two, which any quantiser to the format of `like` holds exactly, and its Weight."""
    signs = _codes(draws, 1, n, k)
    values = (1.0 - 2.0 * signs).to(FP8) if like.format == "fp8" else _bytes(signs << 3 | 2, 4)
    weight = Weight(like.format, values, _scales(draws, like, n, k, size / k**0.5, exact=True))
    return reference.dequantise_weight(weight).float(), weight
