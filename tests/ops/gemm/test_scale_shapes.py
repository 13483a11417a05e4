"""Scales that the recipe misnames, and scales at the ends of their range."""

from dataclasses import replace

import pytest
import torch
from calls import on_gpu

import sm12x_gemm
from sm12x_gemm import reference, testing
from sm12x_gemm.base.encoding import FP8, pack_bytes
from sm12x_gemm.testing import FORMATS

pytest_plugins = "call_fixtures"


def ones(rows, columns, device, value=1.0):
    return torch.full((rows, columns), value, device=device).to(FP8)


def product(a, b, library=sm12x_gemm, **recipe):
    d = torch.zeros(len(a[0]), len(b[0]), device=a[0].device)
    library.fp8_gemm_nt(a, b, d, **recipe)
    return d


@pytest.mark.parametrize("recipe", [None, (1, 1, 128), (1, 128, 128)])
@pytest.mark.parametrize("a_columns", [1, 4])
def test_blocks_of_32_by_32_are_told_by_their_shape(device, recipe, a_columns):
    a = ones(1, 128, device), torch.ones(1, a_columns, device=device)
    b = ones(128, 128, device), torch.arange(16.0, device=device).view(4, 4)
    expected = (32 * b[1].sum(1)).repeat_interleave(32)[None]
    assert torch.equal(product(a, b, recipe=recipe), expected)
    assert torch.equal(product(a, b, reference, recipe=recipe), expected)


def test_mxfp4_needs_no_recipe(device, verify):
    case = testing.dense(13, 200, 672, device, FORMATS["mxfp4"])
    case.options.clear()
    verify(case)


def test_mxfp4_needs_its_recipe_where_a_row_has_one_packed_word(device, verify, refuse):
    case = testing.dense(13, 200, 128, device, FORMATS["mxfp4"])
    refuse(replace(case, options={}), "b's scales may hold one scale for 128 FP4 values or one for each 32")
    verify(case)


def test_a_packed_word_whose_depth_is_in_doubt_is_refused(device):
    a = ones(1, 128, device), torch.full((1, 1), 0x7F7F7F7F, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match="one scale for 128 values or one for each 32"):
        product(a, (ones(128, 128, device), torch.ones(4, 4, device=device)))


@pytest.mark.parametrize("twins", [False, True])
@pytest.mark.parametrize("side", ["a", on_gpu("b")])
def test_scale_byte_0_is_two_to_the_minus_127(play, kernel, twins, side):
    device = play("rtx-pro-6000", twins)
    lowest = ones(128, 128, device), pack_bytes(torch.zeros(128, 1, dtype=torch.uint8, device=device))
    other = ones(128, 128, device), torch.full((128, 1), 2.0**120, device=device)
    a, b = (lowest, other) if side == "a" else (other, lowest)
    assert product((a[0][:3], a[1][:3]), b).unique().tolist() == [1]


@pytest.mark.parametrize("exponents", [(-60, 60), (60, -60), (-60, -60), (60, 40)])
def test_the_documented_range_of_scales_holds_with_two_depths(device, kernel, exponents):
    scale_a, scale_b = (2.0**exponent for exponent in exponents)
    a = ones(1, 256, device, 448), torch.full((1, 2), scale_a, device=device)
    values = torch.cat([ones(128, 128, device, 448), ones(128, 128, device, -224)], 1)
    b = values, torch.full((128, 8), scale_b, device=device)
    result = product(a, b, recipe_a=(1, 128), recipe_b=(1, 32))
    assert result.unique().tolist() == [128 * 448 * 224 * scale_a * scale_b]
