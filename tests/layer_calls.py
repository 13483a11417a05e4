"""What the tests of `linear` and `moe` share."""

import pytest
import torch
from calls import on_gpu

from sm12x_gemm import testing
from sm12x_gemm.base.encoding import FP8
from sm12x_gemm.base.formats import ScaleFormat
from sm12x_gemm.testing import WEIGHT_FORMATS
from sm12x_gemm.weights.schemes import SCHEMES, Scheme

# Up to 16 tokens and beyond them, the calls take different kernels.
FEW, MANY = 3, 21
both_paths = pytest.mark.parametrize("tokens", [FEW, MANY])

FORMS = WEIGHT_FORMATS | {
    f"{kind}-{scale}.{rows}x{depth}": Scheme(kind, ScaleFormat(scale, rows, depth))
    for kind, scale, rows, depth in (
        ("e4m3", "f32", 1, 128),
        ("e4m3", "f32", 32, 32),
        ("e4m3", "f32", 1, 32),
        ("e4m3", "bf16", 128, 128),
        ("e4m3", "bf16", 1, 32),
        ("e4m3", "e8m0", 128, 128),
        ("e4m3", "e8m0", 32, 32),
        ("e4m3", "e8m0", 1, 32),
        ("e4m3", "packed", 1, 128),
        ("e4m3", "packed", 1, 32),
        ("e2m1", "f32", 1, 32),
        ("e2m1", "packed", 1, 32),
    )
}
EXPERT_FORMS = FORMS | {"e4m3-f32.64x64": Scheme("e4m3", ScaleFormat("f32", 64, 64))}
INTEGER_FORMS = {name: scheme for name, scheme in SCHEMES.items() if scheme.format.is_integer}


def every_form(forms, *on_cpu):
    return pytest.mark.parametrize("name", [name if name in on_cpu else on_gpu(name) for name in forms])


def checked(case):
    case.run()
    case.check()
    return case.output.tensor


def full(shape, value, dtype, device):
    return torch.full(shape, float(value), device=device).to(dtype)


def fp8_ones(shape, device):
    """Values and 128 x 128 block scales."""
    blocks = (*shape[:-2], -(-shape[-2] // 128), -(-shape[-1] // 128))
    return full(shape, 1, FP8, device), torch.ones(blocks, device=device)


def fp4_ones(shape, device):
    return torch.full((*shape[:-1], shape[-1] // 2), 0x22, dtype=torch.uint8, device=device)


def nvfp4_ones(shape, device):
    scales = full((*shape[:-1], shape[-1] // 16), 1, FP8, device)
    return fp4_ones(shape, device), scales, torch.ones(shape[:-2], device=device)


def swizzled(scales):
    """NVFP4's scales as CUTLASS's kernels read them."""
    padded = torch.nn.functional.pad(scales.view(torch.uint8), (0, -scales.shape[1] % 4, 0, -len(scales) % 128))
    return padded.view(len(padded) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4).contiguous().view(FP8)


def experts(tokens, device, name="fp8", **options):
    """The shape that most tests share, so that they share kernels: top-2 of 4 experts of 128 x 128."""
    return testing.moe(tokens, 4, 2, 128, 128, device, EXPERT_FORMS[name], **options)
