"""Sparse attention's results."""

import math
from dataclasses import replace

import pytest
import torch
from calls import INT_MAX, INT_MIN, far, int32, on_gpu, padded, same_outputs, shifted, twin, unguarded

import sm12x_gemm
from sm12x_gemm import reference, testing
from sm12x_gemm.base.encoding import FP8
from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.core import planner, runtime
from sm12x_gemm.ops.attention.plan import splits_for
from sm12x_gemm.ops.attention.problem import AttentionProblem
from sm12x_gemm.reference.attention import cache_parts
from sm12x_gemm.testing import AttentionCase, Guarded, Random, same_bits
from sm12x_gemm.testing.attention_cases import Keys, empty_cache

pytest_plugins = "call_fixtures"

KINDS = [("v32", 576), ("v4", 512), ("v32", 512), ("v41", 512), ("bf16", 576), ("bf16", 512)]
fp8_layouts = pytest.mark.parametrize("layout", ["v32", "v4", on_gpu("v41")])
all_fp8_layouts = pytest.mark.parametrize("layout", ["v32", "v4", "v41"])
few_or_many = pytest.mark.parametrize("heads", [13, on_gpu(32), on_gpu(70)])
split_or_not = pytest.mark.parametrize("invariant", [False, True], ids=["split", "whole"])


def checked(case, **changes):
    case = replace(case, **changes)
    case.run()
    case.check()
    return case


def relative_error(case):
    exact = replace(case, output=unguarded(torch.empty_like(case.output.tensor, dtype=torch.float64)))
    return ((case.output.tensor - exact.run(reference)[0]).norm() / exact.output.tensor.norm()).item()


@split_or_not
@pytest.mark.parametrize(("layout", "dim"), [*KINDS[:-1], on_gpu(*KINDS[-1])])
@few_or_many
def test_two_caches_with_lengths_and_a_sink(device, heads, layout, dim, invariant):
    lengths = {"lengths": [0, 70, 33, 0], "extra_lengths": [0, 100, 0, 1]}
    case = testing.attention(4, heads, 70, device, layout, dim=dim, queries=2, sink=True, extra_width=100, **lengths)
    case.sink[:3] = torch.tensor([-math.inf, math.inf, 500])
    assert relative_error(checked(case, invariant=invariant)) < 5e-3


def test_a_key_that_outweighs_the_others_costs_little_more_than_the_rounding_of_the_result(device):
    """Such a key's weight must mostly be exactly 1. Rounding to bf16 alone is an error of 1.66e-3."""
    case = testing.attention(4, 32, 256, device, "bf16", holes=False)
    scores = case.q.flatten(0, 2).float() @ case.keys[0].cache.flatten(0, 2).float().nan_to_num().T
    spread = scores[:, scores.any(0)].std().item()
    assert relative_error(checked(case, scale=4 / spread, invariant=True)) < 1.85e-3


@split_or_not
@pytest.mark.parametrize("heads", [1, 35, *map(on_gpu, [7, 8, 9, 16, 17, 24, 32, 48, 64, 65, 96, 127, 128])])
def test_any_number_of_heads(device, heads, invariant):
    checked(testing.attention(2, heads, 75, device, sink=True), invariant=invariant)


@pytest.mark.parametrize("width", [0, 1, 300, *map(on_gpu, [31, 32, 33, 550, 1100, 2051, 20_000])])
def test_any_width(device, width):
    checked(testing.attention(1, 3, width, device))


@fp8_layouts
@pytest.mark.parametrize(("page", "gap"), [(1, 0), (61, 4096), (69, 8), on_gpu(2, 16), on_gpu(256, 0)])
@few_or_many
def test_any_page_size_and_stride(device, heads, layout, page, gap):
    checked(testing.attention(2, heads, 50, device, layout, page=page, gap=gap))


@pytest.mark.parametrize("dim", [576, on_gpu(512)])
def test_plain_keys(device, dim):
    case = checked(testing.unpaged_attention(3, 13, 90, device, dim=dim, lengths=[90, 0, 5], sink=True))
    positional, keywords = case.arguments()
    _, *in_base_two = sm12x_gemm.flash_mla_sparse_fwd(*positional, **keywords, use_legacy=True)
    for natural, base_two in zip(case.result[1:], in_base_two, strict=True):
        torch.testing.assert_close(base_two * math.log(2), natural)


@pytest.mark.gpu
@pytest.mark.parametrize(("layout", "dim"), KINDS)
@pytest.mark.parametrize("rows", [3, 700])
def test_every_plan(device, layout, dim, rows):
    case = testing.attention(rows, 70, 200, device, layout, dim=dim, sink=True, extra_width=70)
    gpu_runtime = runtime.runtime_for(device)
    every = planner.possible(AttentionProblem(rows, 70, layout, dim), gpu_runtime.gpu)
    gpu_runtime.load_all(every)
    for plan in every:
        with planner.forced(plan):
            checked(twin(case))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "heads", "width", "layout"),
    [
        (1, 16, 2048, "v32"),
        (64, 128, 2048, "v32"),
        (8192, 16, 2048, "v32"),
        (4096, 32, 640, "v4"),
        (40, 64, 8192, "v4"),
        (300, 32, 640, "v41"),
    ],
)
def test_model_sizes(device, rows, heads, width, layout):
    case = checked(testing.attention(1, heads, width, device, layout, queries=rows, slots=100_000))
    for _ in range(5):
        again = twin(case)
        again.run()
        assert same_outputs(again, case)


@fp8_layouts
@split_or_not
@few_or_many
def test_scores_that_keep_rising_and_a_sharp_softmax(device, heads, layout, invariant):
    case = testing.attention(1, heads, 200, device, layout, holes=False)
    keys = case.keys[0]
    scores = (
        reference.attention.read_keys(keys.cache, keys.indices[0, 0].long(), case.kv_format) @ case.q[0, 0, 0].double()
    )
    keys.indices = keys.indices[..., scores.argsort()]
    assert relative_error(checked(case, scale=1.0, invariant=invariant)) < 5e-3


@all_fp8_layouts
@pytest.mark.parametrize("exponent", [-100, -20, 20, 80])
@few_or_many
def test_keys_and_queries_far_from_one(device, heads, layout, exponent):
    """Neither would fit float16."""
    case = testing.attention(1, heads, 60, device, layout)
    _, scales, rest = cache_parts(case.keys[0].cache)
    if layout == "v32":
        scales.view(torch.float32).mul_(2.0**exponent)
    else:
        scales += exponent % 256
    if rest.numel():
        rest.view(torch.bfloat16).mul_(2.0**exponent)
    assert relative_error(checked(case, q=case.q * 2.0**-exponent)) < 5e-3


@few_or_many
def test_scales_of_zero_or_either_sign(device, heads):
    case = testing.attention(1, heads, 60, device)
    scales = cache_parts(case.keys[0].cache)[1].view(torch.float32)
    scales *= Random(device).integers(-1, 2, scales.shape)
    checked(case)


@all_fp8_layouts
@few_or_many
def test_every_finite_fp8_value_comes_back_exactly(device, heads, layout):
    case = testing.attention(1, heads, 1, device, layout, holes=False)
    values, scales, _ = cache_parts(case.keys[0].cache)
    codes = torch.arange(values.shape[-1], device=device) % 256
    values.copy_(codes.masked_fill(codes % 128 == 127, 0))
    scales.view(torch.float32).fill_(1) if layout == "v32" else scales.fill_(127)
    assert (case.run()[0][..., : len(codes)] == values[0, 0].view(FP8).bfloat16()).all()


@fp8_layouts
@split_or_not
@few_or_many
def test_nan_in_a_key_that_counts_spoils_its_row_alone(device, heads, layout, invariant):
    case = replace(testing.attention(2, heads, 40, device, layout, holes=False), invariant=invariant)
    keys = case.keys[0]
    slot = int(keys.indices[0, 0, 35])
    assert slot not in keys.indices[1]
    cache_parts(keys.cache)[0][slot // 64, slot % 64, 200] = 0x7F
    out, lse = case.run()
    assert out[0].isnan().all() and lse[0].isnan().all() and out[1].isfinite().all()


@fp8_layouts
@pytest.mark.parametrize("seed", range(2))
@few_or_many
def test_any_indices_and_any_ranges(device, heads, layout, seed):
    case = testing.attention(5, heads, 70, device, layout, slots=128, extra_width=40, seed=seed)
    random = Random(device, seed)
    for keys in case.keys:
        wild = random.integers(INT_MIN, INT_MAX, keys.indices.shape) >> random.integers(0, 24, keys.indices.shape)
        keys.indices = torch.where((wild % 2 == 0) & (wild.abs() >= 128), wild, keys.indices)
        keys.lengths = int32([INT_MIN, -1, 17, 71, INT_MAX], device)[random.permutation(5)]
    checked(case)


@few_or_many
def test_strided_arguments(device, heads):
    case = testing.attention(3, heads, 50, device, queries=2, sink=True, lengths=[50, 3, 40])
    keys = case.keys[0]
    keys.indices, keys.lengths = shifted(padded(keys.indices, 1, 3)), padded(keys.lengths, 0, 2)
    q = padded(case.q.permute(2, 1, 0, 3), 2, 8).permute(2, 1, 0, 3)
    checked(
        case, q=q, sink=padded(case.sink, 0, 1), output=Guarded(case.output.tensor.shape, torch.bfloat16, device, 8)
    )


@fp8_layouts
def test_pages_past_two_gigabytes(device, layout):
    case = testing.attention(2, 13, 50, device, layout, slots=256)
    case.keys[0].cache = far(case.keys[0].cache)
    checked(case)


@pytest.mark.parametrize("page", [3, 61, 64, 1000003])
def test_the_last_slots_that_an_index_can_name(device, page):
    """Every page is the same memory, so a slot's row alone picks its key."""
    case = testing.attention(1, 13, 20, device, slots=min(page, 40), page=min(page, 100), holes=False)
    keys, pages = case.keys[0], 2**31 // page
    memory = torch.empty((1, page, 1, 656), dtype=torch.uint8, device=device) if page > 100 else keys.cache
    memory[:, :100] = keys.cache
    keys.cache, keys.indices = memory.expand(pages, -1, -1, -1), keys.indices + (pages - 1) * page
    checked(case)


def test_only_the_indices_within_the_lengths_are_read(simulated, watching):
    case = testing.attention(2, 13, 8192, simulated, lengths=[40, 0])
    with watching(case.keys[0].indices) as reads:
        checked(case)
    assert torch.stack(reads).any(0).sum((1, 2)).tolist() == [40, 0]


@pytest.mark.parametrize("switch", ["argument", "variable"])
@pytest.mark.parametrize("rows", [4, on_gpu(600)])
@few_or_many
def test_batch_invariance(device, heads, setenv, switch, rows):
    setenv(BATCH_INVARIANT=int(switch == "variable"))
    batch = testing.attention(rows, heads, 300, device, lengths=[150] * rows)
    batch, keys = checked(batch, invariant=switch == "argument"), batch.keys[0]
    alone = Keys(keys.cache, keys.indices[1:2, :, :160], keys.lengths[1:2])
    one = checked(batch, q=batch.q[1:2], keys=[alone], output=Guarded((1, 1, heads, 512), torch.bfloat16, device))
    assert all(same_bits(x[0], y[1]) for x, y in zip(one.outputs(), batch.outputs(), strict=True))


@split_or_not
@few_or_many
def test_a_cap_on_the_sms_changes_no_bit(device, heads, settings, invariant):
    case = checked(testing.attention(3, heads, 100, device, lengths=[100, 0, 40]), invariant=invariant)
    settings.set_num_sms(2)
    assert same_outputs(checked(twin(case)), case)


@pytest.mark.gpu
@fp8_layouts
def test_replays_follow_new_indices_and_lengths(device, layout):
    case = testing.attention(6, 16, 512, device, layout, lengths=[512] * 6, extra_width=128, extra_lengths=[128] * 6)
    graph, random = torch.cuda.CUDAGraph(), Random(device)
    with torch.cuda.graph(graph):
        case.run()
    for most in (1, 600, 40, 600):
        for keys in case.keys:
            keys.indices.copy_(keys.indices.roll(1, 0).flip(-1))
            keys.lengths.copy_(random.integers(0, most, (6,)))
        graph.replay()
        case.check()


def test_no_rows(device, launches):
    case = testing.attention(0, 13, 50, device)
    assert [tuple(x.shape) for x in case.run()] == [(0, 1, 13, 512), (0, 13, 1)] and not launches


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
def test_prewarming_covers_every_size_and_scratch_stays_small(gpu):
    for layout, dim in KINDS:
        for heads in (1, 8, 16, 24, 32, 64, 128):
            built = planner.all_plans(AttentionProblem(1, heads, layout, dim).for_any_m(), gpu)
            for rows in (1, 2, 5, 16, 33, 100, 300, 8192):
                for width in (0, 128, 640, 8320):
                    plan = planner.plan(problem := AttentionProblem(rows, heads, layout, dim, width), gpu)
                    splits = splits_for(problem, plan, gpu)
                    assert plan in built and plan.smem_bytes <= gpu.smem_bytes
                    assert splits == 1 or rows * heads * splits * 2064 <= gpu.sms * 195 << 10


# ---- Faults that users of other kernels have met. q is 0, so a result is the mean of the keys that count.


def means(device, held, indices, layout="v32", dim=576, heads=16, scale=1.0, sink=None):
    """Slot i holds held[i] in every element, and all other slots NaN."""
    cache = empty_cache(layout, dim, 1, 64, device)
    for slot, value in held.items():
        if layout == "bf16":
            cache[0, slot] = value
            continue
        values, scales, rest = (part[0, slot] for part in cache_parts(cache))
        values.copy_(torch.tensor(value).to(FP8).view(torch.uint8))
        rest.view(torch.bfloat16).fill_(value)
        scales.view(torch.float32).fill_(scale) if layout == "v32" else scales.fill_(127)
    lists = int32([row + [-1] * (64 - len(row)) for row in indices], device)[:, None]
    q = torch.zeros((len(lists), 1, heads, dim), dtype=torch.bfloat16, device=device)
    sinks = None if sink is None else torch.full((heads,), sink, device=device)
    output = Guarded((*q.shape[:3], 512), torch.bfloat16, device)
    return [row.unique().tolist() for row in AttentionCase(q, [Keys(cache, lists)], sinks, 0.1, output).run()[0]]


@pytest.mark.parametrize("layout", ["v32", "v4"])
def test_slot_zero_and_leading_holes_stay_out(device, layout):
    held, dim = {1: 1.0, 2: 3.0}, dict(KINDS[:2])[layout]
    assert means(device, held, [[1, 2]] * 65, layout, dim) == [[2]] * 65
    assert means(device, held, [[-1] * 16 + [1, 2], []], layout, dim) == [[2], [0]]


def test_a_sink_with_eight_heads(device):
    assert means(device, {1: 1.0}, [[1]], heads=8, sink=0.0) == [[0.5]]


def test_a_scale_that_is_no_power_of_two(device):
    assert means(device, {1: 1.0}, [[1]], scale=1.5) == [[1.5]]


@pytest.mark.parametrize(
    ("kv_format", "stored", "scales"),
    [
        ("V32_NO_ROPE", torch.tensor([1.5, -2, 0.25, 3]), [1.5, -2, 0.25, 3]),
        ("V41", torch.arange(120, 136, dtype=torch.uint8), [2.0**power for power in range(-7, 9)]),
    ],
)
def test_the_two_layouts_of_528_bytes(device, kv_format, stored, scales):
    """The key is written byte by byte, with no help from the reference. Its values are 1, whose code is 0x38."""
    case = testing.attention(1, 13, 1, device, "v41", slots=2, holes=False)
    case.keys[0].cache[0, 1, 0] = torch.cat([torch.full((512,), 0x38, dtype=torch.uint8), stored.view(torch.uint8)])
    key = torch.tensor(scales, device=device).repeat_interleave(512 // len(scales))
    for library in (sm12x_gemm, reference):
        out, lse = replace(case, kv_format=kv_format).run(library)
        assert (out == key).all()
        torch.testing.assert_close(lse.flatten(), case.q[0, 0].float() @ key * case.scale, rtol=1e-4, atol=1e-3)


def test_bf16_keys_with_no_rotary_part(device):
    assert means(device, {1: 1.0, 2: 3.0}, [[1, 2]], "bf16", 512) == [[2]]
