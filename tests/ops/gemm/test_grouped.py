"""The masked and contiguous grouped GEMMs, and the einsum."""

import re

import pytest
import torch
from calls import INT_MAX, INT_MIN, ROWS, K, N, far, fill, formats, int32, on_gpu, padded, unguarded, with_part

import sm12x_gemm
from sm12x_gemm import reference, testing
from sm12x_gemm.base.encoding import FP8
from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.core import planner
from sm12x_gemm.ops.gemm.calls import CALLS_THAT_LEAVE_PADDING
from sm12x_gemm.ops.gemm.problem import GemmProblem
from sm12x_gemm.testing import FORMATS, same_bits
from sm12x_gemm.testing.checker import is_poison
from sm12x_gemm.testing.inputs import poison

pytest_plugins = "call_fixtures"

COUNTS = [0, 1, 70, 17, 0]
layouts = pytest.mark.parametrize("psum", [False, True], ids=["index", "psum"])


def masked(device, kernel, counts=COUNTS, *more, **options):
    return testing.masked(counts, 70, N, K, device, *more, expected_m=ROWS[kernel], **options)


@formats("float32", "mxfp4", "bf16")
def test_masked(device, verify, kernel, name):
    for layout in ("usual", "strided"):
        verify(masked(device, kernel, COUNTS, FORMATS[name], layout=layout, gap=8))


@pytest.mark.parametrize("expected_m", [0, 10**6])
def test_expected_m_is_only_a_hint(device, verify, expected_m):
    verify(testing.masked(COUNTS, 70, N, K, device, expected_m=expected_m))


@pytest.mark.parametrize("grouping", ["masked", "index", on_gpu("psum"), on_gpu("einsum")])
def test_groups_with_k_split_across_a_cluster(device, verify, kernel, setenv, grouping):
    setenv(SPLIT=2, NUM_SMS=4)
    if grouping == "masked":
        case = masked(device, kernel)
    elif grouping == "einsum":
        case = testing.einsum(ROWS[kernel], 3, N, K, device)
    else:
        case = testing.contiguous(COUNTS, N, K, device, psum=grouping == "psum", spare_rows=128)
    assert verify(case).split == 2


def test_masked_m_is_clamped(device, verify, kernel):
    verify(masked(device, kernel, [-1, 71, INT_MIN, INT_MAX, 2]))


@pytest.mark.parametrize("m", [1, 3])
def test_masked_groups_smaller_than_a_tile(device, verify, kernel, m):
    verify(testing.masked([m, 0, 1, m, m], m, N, K, device, layout="row"))


def test_masked_with_many_groups_on_few_sms(device, verify, kernel, setenv):
    setenv(NUM_SMS=2)
    counts = [{0: 2, 31: 1, 32: 3, 255: 4, 299: 1}.get(group, 0) for group in range(300)]
    verify(testing.masked(counts, 4, 8, 128, device))


@pytest.mark.parametrize("grouping", ["masked", "index", "psum"])
def test_only_live_experts_weights_are_read(simulated, watching, kernel, grouping):
    counts = [0, 1, 0, 2, 0]
    if grouping == "masked":
        case = masked(simulated, kernel, counts)
    else:
        case = testing.contiguous(counts, N, K, simulated, psum=grouping == "psum", spare_rows=384)
    with watching(case.b[0]) as reads:
        case.run()
    assert reads[0].sum((1, 2)).tolist() == [N * K * bool(count) for count in counts]


def test_masked_views(device, verify, kernel):
    case = masked(device, kernel)
    case.a, case.b = (with_part(pair, 0, lambda x: padded(padded(x, 1, 16), 0, 32)) for pair in (case.a, case.b))
    verify(case)


@pytest.mark.parametrize("part", ["a", "b", "a's scales", "b's scales", "d"])
def test_group_offsets_past_32_bits(device, verify, kernel, part):
    case = masked(device, kernel, [1, 0, 0, 0, 9])
    if part == "d":
        case.output = unguarded(far(case.d))
    else:
        setattr(case, part[0], with_part(getattr(case, part[0]), int("scales" in part), far))
    verify(case)


@pytest.mark.parametrize("call", ["m_grouped_gemm_masked", "fp8_m_grouped_gemm_nt_masked"])
def test_masked_names_and_keywords(device, call):
    case = masked(device, "stream")
    returned = getattr(sm12x_gemm, call)(case.a, case.b, case.d, masked_m=case.after[0], expected_m=4)
    assert returned is None
    case.check()


@formats("float32", "mxfp4", "bf16")
def test_index_layout(device, verify, kernel, name):
    verify(testing.contiguous(COUNTS, N, K, device, FORMATS[name], spare_rows=256, gap=8))


@pytest.mark.parametrize("name", ["float32", on_gpu("packed-float32"), on_gpu("mxfp4"), on_gpu("bf16")])
def test_psum_layout(device, verify, kernel, name):
    case = testing.contiguous([0, 128, 0, 150, 1], N, K, device, FORMATS[name], psum=True, spare_rows=128)
    case.options |= {"expected_m_for_psum_layout": 50, "ensure_zero_padding": False}
    verify(case)


@pytest.mark.parametrize(
    ("alignment", "psum"), [(16, False), (64, True), on_gpu(32, True), on_gpu(48, False), on_gpu(256, False)]
)
def test_the_alignment_in_force_is_used(device, verify, kernel, settings, alignment, psum):
    settings.set_mk_alignment_for_contiguous_layout(alignment)
    verify(testing.contiguous([3, 16, 0, 70, 1], N, K, device, psum=psum))


def test_the_same_tensors_follow_a_changed_alignment(device, verify, settings):
    case = testing.contiguous([128] * 3, N, K, device, psum=True)
    case.after = (int32([3, 130, 300], device),)
    for alignment in (128, 64, 128):
        settings.set_mk_alignment_for_contiguous_layout(alignment)
        case.output.poison()
        verify(case)


@layouts
def test_the_last_block_may_be_short(device, verify, kernel, psum):
    case = testing.contiguous([5, 0, 0, 0, 133], N, K, device, psum=psum)
    case.a = tuple(part[:261] for part in case.a)
    case.after = case.after if psum else (case.after[0][:261],)
    case.output = testing.Guarded((261, N), torch.bfloat16, device)
    verify(case)


def test_experts_in_any_order_and_unknown_ones_as_padding(device, verify, kernel, setenv):
    setenv(NUM_SMS=3)
    case = testing.contiguous([128, 3, 128, 2, 256], N, K, device)
    index = case.after[0].view(-1, 128)
    for block, expert in enumerate([4, 0, 5, INT_MAX, -7, 4]):
        index[block][index[block] >= 0] = expert
    index[1, 3:] = 5
    verify(case)


@pytest.mark.parametrize("ends", [[-5, 3, 130, INT_MAX, INT_MAX], [INT_MIN, 0, 641, 700, 9999]])
def test_prefix_sums_are_clamped(device, verify, kernel, ends):
    case = testing.contiguous([128] * 5, N, K, device, psum=True)
    case.after = (int32(ends, device),)
    verify(case)


def test_prefix_sums_that_fall_stay_inside_the_output(device, kernel):
    case = testing.contiguous([128] * 5, N, K, device, psum=True)
    for part in (*case.a, *case.b):
        fill(part)
    case.after = (int32([600, 3, INT_MAX, -1, 200], device),)
    case.run()
    case.output.check()
    assert (is_poison(case.d) | (case.d == 0) | (case.d == K)).all()


@layouts
def test_contiguous_with_many_experts_and_few_live(device, verify, kernel, settings, psum):
    counts = [{0: 2, 31: 1, 32: 1, 255: 2, 299: 1}.get(group, 0) for group in range(300)]
    verify(testing.contiguous(counts, 8, 128, device, psum=psum, spare_rows=40 * 128))


@layouts
def test_nothing_but_padding(device, verify, kernel, psum):
    verify(testing.contiguous([0] * 5, N, K, device, psum=psum, spare_rows=640))


def test_no_rows_launch_nothing(device, launches):
    for case in (
        testing.contiguous([0, 0], N, K, device),
        testing.masked([0, 0], 0, N, K, device),
        testing.masked([], 4, N, K, device),
        testing.einsum(0, 2, N, K, device),
    ):
        assert case.run() is None
    assert not launches


def test_contiguous_names(device):
    case = testing.contiguous(COUNTS, N, K, device)
    case.run()
    d = poison(torch.empty_like(case.d))
    assert sm12x_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous(case.a, case.b, d, *case.after, **case.options) is None
    assert same_bits(d, case.d)


@pytest.mark.parametrize("name", ["float32", "packed", on_gpu("mxfp8")])
def test_einsum(device, verify, kernel, name):
    for token_major in (False, True):
        verify(testing.einsum(5 if token_major else 70, 3, N, K, device, FORMATS[name], token_major=token_major))


def test_einsum_as_vllm_calls_it_without_ue8m0(device):
    case = testing.einsum(ROWS["stream"], 3, N, K, device)
    sm12x_gemm.fp8_einsum("bhr,hdr->bhd", case.a, case.b, case.d, recipe=(1, 1, 128), use_128x4_sfd_layout=False)
    case.check()


def test_einsum_accumulates(device, verify):
    case = testing.einsum(ROWS["stream"], 3, N, K, device)
    case.options["c"] = testing.Random(device).normal(case.d.shape, case.d.dtype) * 8
    verify(case)


@pytest.mark.parametrize("psum", [False, True])
@pytest.mark.parametrize(("name", "gap"), [("float32", 0), on_gpu("bf16", 0), ("float32", 3)])
def test_padding_is_zeroed_unless_the_caller_declines(device, psum, name, gap):
    options = {"psum": psum, "spare_rows": 130, "gap": gap}
    for zero_padding in (False, True):
        case = testing.contiguous([3, 0, 128, 1], N, K, device, FORMATS[name], zero_padding=zero_padding, **options)
        case.run()
        case.check()
        padding = case.d[~case.live_rows()]
        assert len(padding) == 125 + 127 + 130 and ((padding == 0) if zero_padding else padding.isnan()).all()


@pytest.mark.parametrize("name", [name for name in sm12x_gemm.__all__ if re.match("m_grouped.*contiguous", name)])
def test_every_contiguous_call_zeroes_padding_by_default_but_not_under_the_plugins(device, name):
    def results(call, **options):
        d = torch.full((128, 128), torch.nan, dtype=torch.bfloat16, device=device)
        call(a, b, d, int32([3], device), use_psum_layout=True, **options)
        assert (d[:3] == 128).all()
        return d[3:]

    a, b = (torch.ones(shape, dtype=torch.bfloat16, device=device) for shape in ((128, 128), (1, 128, 128)))
    if "bf16" not in name:
        a, b = (a.to(FP8), a[:, :1].float()), (b.to(FP8), b[:, :1, :1].float())
    for library in (sm12x_gemm, reference):
        assert not results(getattr(library, name)).any()
    if "_nt_" in name:  # the engines call no other
        assert results(CALLS_THAT_LEAVE_PADDING[name]).isnan().all()
        assert not results(CALLS_THAT_LEAVE_PADDING[name], ensure_zero_padding=True).any()


@pytest.mark.parametrize("grouping", ["indexed", "psum"])
def test_prewarming_a_contiguous_gemm_builds_the_zeroing_that_an_older_manifest_lacks(grouping):
    problem = GemmProblem(1, N, K, grouping=grouping, groups=4)
    assert "zero_padding" in [plan.kernel for plan in planner.all_plans(problem, GPUS["gb10"])]
