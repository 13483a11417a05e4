"""Seeded random weights as checkpoints hold them, for `linear` and `moe`."""

from collections.abc import Sequence
from typing import Any

import torch

from ..base.encoding import FP8
from ..base.formats import NVFP4_SCALES, ScaleFormat, ValueType
from ..weights.schemes import SCHEMES, Scheme
from ..weights.weight import Weight
from .inputs import Random

WEIGHT_FORMATS = {name: SCHEMES[name] for name in ("fp8", "fp8-rows", "mxfp4", "nvfp4", "bf16")}
INTEGER_FORMATS = {name: SCHEMES[name] for name in ("int4", "int4-32-zeros", "int8-rows")}


def _draw_integers(random: Random, shape: Sequence[int], form: Scheme, shrink: int) -> Weight:
    """The scales have either sign, and so few bits that their products with the codes are exact in 16 bits."""
    *experts, n, k = shape
    values, scales, *zeros = (((*experts, *each.shape), each.dtype) for each in form.tensors(n, k).values())
    bits = form.format.bits
    sizes = random.integers(8, 16, scales[0]) if bits == 4 else 4 << random.integers(0, 3, scales[0])
    factors = sizes * random.normal(scales[0]).sign() * 2.0 ** -(shrink + bits + 2)
    offsets = [random.integers(0, 1 << bits, *each) for each in zeros]
    return form.weight((random.integers(0, 256, *values), factors.to(scales[1]), *offsets))


def draw_weight(random: Random, shape: Sequence[int], form: Scheme, parts: int = 1) -> Any:
    """Values [..., N, K], then any scales and global scales, such that a product with normal values is near 1 in size.

    NVFP4 gets a global scale for each of `parts`. Integers come as a Weight, since no tuple can name them.
    """
    *experts, n, k = shape
    shrink = (max(k, 1).bit_length() + 1) // 2
    if form.format.is_integer:
        return _draw_integers(random, shape, form, shrink)
    if form.format.bits == 16:
        return (random.values(shape, "bf16").mul_(2.0**-shrink).to(form.format.value_dtypes[0]),)
    kind: ValueType = "e2m1" if form.type == "e2m1" else "e4m3"
    values = random.values(shape, kind)
    values = values.view(torch.uint8) if kind == "e2m1" else values
    if form.scales == NVFP4_SCALES:
        scales = random.integers(48, 72, (*experts, n, k // 16), torch.uint8).view(FP8)  # 0.5 to 3.75
        return values, scales, (random.normal((*experts, *[parts] * (parts > 1))).abs() + 1) * 2.0 ** -(shrink + 3)
    if form.scales is None:
        return values, random.scales((*experts, n, 1), ScaleFormat("f32", 1, 128), kind) * 2.0**-shrink
    scales = random.scales(shape, form.scales, kind)
    if not form.scales.is_ue8m0:
        return values, scales * 2.0**-shrink
    exponents = scales.view(torch.uint8)
    exponents.sub_(shrink).masked_fill_(exponents > 200, 255)  # a packed row's padding stays NaN
    return values, exponents if form.scales.type == "e8m0" else scales
