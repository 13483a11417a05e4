"""The GEMMs whose groups lie along K, and the layout of their scales."""

from dataclasses import replace

import pytest
import torch
from calls import INT_MAX, INT_MIN, int32, on_gpu, twin, with_part

import sm12x_gemm
from sm12x_gemm import reference, testing
from sm12x_gemm.base import encoding
from sm12x_gemm.testing import FORMATS, Random, same_bits

pytest_plugins = "call_fixtures"

KS = [640, 0, 128, 1152, 0]  # groups start inside a packed word's worth of blocks, and the last is empty
M, N = 40, 72
pack = sm12x_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor


def run_and_check(case):
    case.run()
    case.check()
    return case


@pytest.mark.parametrize(
    ("order", "name"),
    [("tn", "bf16"), ("tn", "mxfp8"), on_gpu("nt", "mxfp8")]
    + [(order, name) for order in ("tn", "nt") for name in ("float32-rows", "packed")],
)
def test_formats(device, order, name):
    run_and_check(testing.k_grouped(order, KS, M, N, device, FORMATS[name]))


def test_more_groups_than_lanes_and_more_tiles_than_blocks(device, setenv):
    setenv(NUM_SMS=2)
    run_and_check(testing.k_grouped("nt", [128, 0, 256] * 12, M, N, device, FORMATS["packed"]))


def test_stacked_groups_get_new_maps_at_each_call(device):
    """The maps of the call before lie at the same address."""
    for ks in (KS, KS[::-1], [128, 1792, 0, 0, 0]):
        run_and_check(testing.k_grouped("nt", ks, M, N, device))


def test_c_may_be_d_or_absent(device):
    case = run_and_check(testing.k_grouped("tn", KS, M, N, device))
    d = case.options["c"].clone()
    sm12x_gemm.k_grouped_fp8_gemm_tn_contiguous(case.a, case.b, d, *case.after, d)
    assert same_bits(d, case.d)
    run_and_check(testing.k_grouped("tn", KS, M, N, device, dtype=torch.bfloat16, accumulate=False))


@pytest.mark.parametrize(("order", "name"), [("nt", "float32-rows"), on_gpu("tn", "bf16")])
def test_a_block_takes_tiles_of_several_depths(device, setenv, order, name):
    """The last tiles lack rows and columns."""
    setenv(NUM_SMS=2)
    case = run_and_check(testing.k_grouped(order, [256, 0, 128], 136, 200, device, FORMATS[name]))
    apart = case.d.clone()
    case.d.copy_(case.options["c"])
    replace(case, options=case.options | {"c": case.d}).run()
    assert same_bits(case.d, apart)


def test_scales_either_way_round(device):
    case = run_and_check(testing.k_grouped("tn", KS, M, N, device))
    for change in (torch.t, sm12x_gemm.get_mn_major_tma_aligned_tensor):
        other = twin(case)
        other.a, other.b = (with_part(operand, 1, change) for operand in (case.a, case.b))
        other.run()
        assert same_bits(other.d, case.d)


@pytest.mark.parametrize("library", [sm12x_gemm, reference], ids=["kernel", "reference"])
def test_square_scales_have_k_first_or_are_refused(device, library):
    def product(scales):
        d = torch.empty(1, 16, 16, device=device)
        a, b = (ones, scales), (ones, torch.ones(16, 16, device=device))
        library.k_grouped_fp8_gemm_tn_contiguous(a, b, d, [2048], int32([2048], device))
        return d[0, :, 0].tolist()

    ones = torch.ones(2048, 16, device=device).to(encoding.FP8)
    by_column = torch.arange(16.0, device=device).repeat(16, 1)
    assert product(by_column) == product(by_column[:1].expand(16, 16)) == [2048 * m for m in range(16)]
    with pytest.raises(ValueError, match="not tell which"):
        product(sm12x_gemm.get_mn_major_tma_aligned_tensor(by_column))


@pytest.mark.parametrize(("order", "name"), [("tn", "float32-rows"), ("tn", "packed"), ("nt", "packed")])
def test_a_layout_that_a_square_shape_would_misread_is_refused(device, refuse, order, name):
    case = testing.k_grouped(order, [512] * 16, 16 if name == "packed" else 64, N, device, FORMATS[name])
    refuse(replace(case, a=with_part(case.a, 1, torch.t)), "a's scales have the square shape")
    refuse(replace(case, b=with_part(case.b, 1, lambda x: x.T.contiguous())), "b's scales .* Pass their .T")


@pytest.mark.parametrize("ks", [[0, 0], []])
def test_nothing_to_multiply(device, ks):
    case = testing.k_grouped("tn", ks, M, N, device, FORMATS["bf16"])
    case.run()
    assert torch.equal(case.d, case.options["c"])


@pytest.mark.parametrize("garbage", [[INT_MAX] * 5, [INT_MIN, -128, 1, 1920, 128], [0] * 5, [1, 200, 700, 900, 4000]])
def test_depths_on_the_device_are_clamped(device, garbage):
    """The simulator also stops at any stray access."""
    case = testing.k_grouped("nt", KS, M, N, device, FORMATS["packed"])
    case.after = KS, int32(garbage, device)
    case.run()
    case.output.check()


@pytest.mark.parametrize("order", ["tn", "nt"])
@pytest.mark.parametrize(
    ("ks", "pattern"),
    [
        ([640, 0, 64, 1216, 0], r"ks\[2\] is 64.*128"),
        ([640, -128, 256, 1152, 0], r"ks\[1\] is -128"),
        ([640, 0, 128, 1024, 0], r"\ba\b.*adds up to 1792"),
        ([640, 128, 1152], r"\bd\b.*\(3, 40, 72\)"),
        ([640.5], "list of ints"),
        (torch.tensor(KS), "list of ints"),
    ],
)
def test_bad_depths(device, refuse, order, ks, pattern):
    case = testing.k_grouped(order, KS, M, N, device)
    case.after = ks, case.after[1]
    refuse(case, pattern)


def test_bad_scales_and_recipes(device, refuse):
    case = testing.k_grouped("tn", KS, M, N, device, FORMATS["packed"])
    case.b = with_part(case.b, 1, lambda x: x[:4])  # as if the groups shared words
    refuse(case, r"b's scales.*\(4, 72\).*\(6, 72\)")
    case.options["recipe"] = (1, 128, 128)
    refuse(case, r"recipe.*\(1, 1, 128\)")


@pytest.mark.parametrize(("depth", "ks"), [(128, KS), (32, [0, 96, 32, 160]), (128, [0]), (128, [])])
def test_packing_starts_a_word_for_each_group(device, depth, ks):
    _, scales = sm12x_gemm.per_channel_cast_to_fp8(Random(device).normal((sum(ks), M)).exp(), True, depth)
    groups = scales.split([k // depth for k in ks]) if ks else [scales]
    expected = torch.cat([encoding.pack_bytes(encoding.ue8m0_bytes(group.T)).T for group in groups])
    packed = pack(scales, int32(ks, device), ks, depth)
    assert torch.equal(packed, expected) and packed.is_contiguous()


def test_packing_refuses_scales_of_other_groups(device):
    with pytest.raises(ValueError, match=r"sf has 3 rows.*15"):
        pack(torch.ones(3, M, device=device), int32(KS, device), KS, 128)
