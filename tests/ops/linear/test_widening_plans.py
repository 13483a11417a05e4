"""The plans of `linear` and `moe`: the planner's choices, and all that a tuner may pick."""

import random
from dataclasses import replace

import pytest
import torch
from calls import on_gpu, twin
from layer_calls import EXPERT_FORMS, FORMS, checked, swizzled

from sm12x_gemm import testing
from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.core import planner, runtime, survey
from sm12x_gemm.ops.linear import costs
from sm12x_gemm.ops.matmul.activation import ACTIVATIONS
from sm12x_gemm.prewarm.calls import linear_problems, moe_problems
from sm12x_gemm.weights.schemes import SCHEMES


@pytest.mark.parametrize(
    ("card", "name"),
    [
        *(("rtx-pro-6000", name) for name in ("fp8", "mxfp4", "nvfp4", "bf16")),
        *(on_gpu(card, name) for card in ("gb10", "h100") for name in ("mxfp4", "bf16")),
        ("gb10", "nvfp4"),
        ("h100", "fp8"),
        on_gpu("gb10", "fp8"),
        on_gpu("h100", "nvfp4"),
    ],
)
def test_a_few_kernels_that_fit_the_card_serve_every_number_of_tokens(card, name):
    gpu, layers = GPUS[card], ((256, 8, 7168, 256), (1024, 32, 32, 32), (1, 1, 2880, 2880), (2, 7, 4096, 14336))
    found = [moe_problems(gpu, *layer, SCHEMES[name], "silu", torch.bfloat16, "prefill") for layer in layers]
    sizes = (1, 32), (2112, 7168), (151936, 2048)
    found += [linear_problems(gpu, n, k, SCHEMES[name], quantize_input=False) for n, k in sizes]
    problems = [problem for some in found for problem in some if problem.kind in ("linear", "moe")]
    assert len(problems) >= 8
    for problem in (*problems, problems[0].batch_invariant(), problems[-1].batch_invariant()):
        built = planner.all_plans(problem, gpu)
        assert len(built) <= 14
        assert all(plan.smem_bytes <= gpu.smem_bytes and plan.threads <= 1024 for plan in built)
        for m in (*range(1, 18), 63, 300, 1500, 4097, 1 << 20):
            assert planner.plan(replace(problem, m=m), gpu) in built


def plans_of(case):
    """The plans that could run each of the case's products."""
    gpu = runtime.runtime_for(case.x.device).gpu
    problems = [each for each in survey.problems_of(case.bound(), gpu) if each.kind in ("linear", "moe")]
    return [planner.possible(replace(problem, m=len(case.x)), gpu) for problem in problems]


def random_case(draw, device):
    name = draw.choice([*["nvfp4", "mxfp4", "fp8", "fp8-rows"] * 3, *EXPERT_FORMS])
    is_quantised, tokens = name != "bf16", draw.choice([1, 5, 13, 17, 30, 70, 150, 300])
    options = {
        "dtype": draw.choice([torch.bfloat16] * 3 + [torch.float16] * is_quantised),
        "bias": draw.choice([None, torch.float32]),
        "quantize_input": False,
    }
    if is_quantised and draw.random() < 0.4:
        sizes = draw.choice([67, 264, 520]), draw.choice([160, 672, 1152, 2048])
        out_dtype = draw.choice([None, None, torch.float32])
        return testing.linear(tokens, *sizes, device, EXPERT_FORMS[name], out_dtype=out_dtype, **options)
    options |= {
        "quantize_input": is_quantised and draw.random() < 0.4,
        "activation": draw.choice(["silu", "swigluoai"]),
    }
    sizes = draw.choice([256, 288, 896]), draw.choice([160, 256])
    return testing.moe(tokens, 3, 2, *sizes, device, EXPERT_FORMS[name], **options)


def random_case_in_16_bits(draw, device):
    """The weights whose tokens are never quantised: integers, fp16, and NVFP4 that is ragged or swizzled."""
    tokens, kind = (
        draw.choice([1, 5, 13, 17, 30, 70, 150]),
        draw.choice(["int4"] * 4 + ["int8", "nvfp4"] * 2 + ["fp16"]),
    )
    dtype = torch.float16 if kind == "fp16" or draw.random() < 0.3 else torch.bfloat16
    form = SCHEMES[draw.choice([name for name in SCHEMES if name.startswith(kind)])]
    form = form.for_tokens(draw.choice([dtype, dtype, dtype, torch.float32, torch.float16]))
    step = max(form.k_multiple, form.format.expert_multiple)
    if draw.random() < 0.4:
        sizes = step * draw.randint(1, 640 // step), step * draw.randint(1, 256 // step)
        return testing.moe(tokens, 3, 2, *sizes, device, form, dtype=dtype, activation=draw.choice(ACTIVATIONS))
    k = draw.choice([step * draw.randint(1, 1280 // step), 1024])
    case = testing.linear(tokens, draw.choice([67, 264]), k, device, form, dtype=dtype, bias=torch.float32)
    if kind == "nvfp4" and draw.random() < 0.6:
        case.weight = case.weight[0], swizzled(case.weight[1]), case.weight[2]
    return case


SEEDS = [(random_case, seed, seed < 10) for seed in range(80)]
SEEDS += [(random_case_in_16_bits, seed, seed < 6) for seed in range(100)]


@pytest.mark.parametrize(
    ("make", "seed"),
    [pytest.param(make, seed, marks=[] if on_cpu else pytest.mark.gpu) for make, seed, on_cpu in SEEDS],
)
def test_any_plan_is_right(make, seed, device, launches, monkeypatch):
    case, chosen = make(draw := random.Random(seed), device), []
    for every in plans_of(case):
        kernel = draw.choice(sorted({plan.kernel for plan in every}))
        chosen.append(draw.choice([plan for plan in every if plan.kernel == kernel]))
    monkeypatch.setattr(planner, "forced_plans", chosen)
    checked(case)
    assert chosen and set(chosen) <= set(launches)


def force_wide_scales(case, monkeypatch, stage_k):
    every = [each for each in plans_of(case)[0] if getattr(each, "wide_scales", False)]
    plan = min(every, key=lambda each: (abs(each.stage_k - stage_k), each.block_m))
    monkeypatch.setattr(planner, "forced_plans", [plan])
    return plan


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "e4m3-e8m0.1x32", "int4", "int4-32-zeros", "int8-zeros"])
@pytest.mark.parametrize("stage_k", [128, on_gpu(256), 512, on_gpu(1024)])
def test_scales_in_wide_copies_are_found_in_stages_of_any_depth(device, launches, monkeypatch, name, stage_k):
    case = testing.linear(9, 40, 2048, device, (FORMS | SCHEMES)[name], quantize_input=False)
    plan = force_wide_scales(case, monkeypatch, stage_k)
    checked(case)
    assert launches == [plan]


@pytest.mark.parametrize(
    ("name", "scale_type", "k", "zero_bytes"),
    [
        ("int4-32-zeros", torch.bfloat16, 768, 8),
        on_gpu("int4-32-zeros", torch.float32, 640, 4),
        on_gpu("int4-64-zeros", torch.bfloat16, 1536, 8),
        ("int8-zeros", torch.float32, 1536, 4),
    ],
)
@pytest.mark.parametrize("stage_k", [128, on_gpu(256), 512])
def test_wide_scales_go_with_shorter_copies_of_zero_points(
    device, launches, monkeypatch, name, scale_type, k, zero_bytes, stage_k
):
    case = testing.linear(9, 40, k, device, SCHEMES[name].for_tokens(scale_type))
    plan = force_wide_scales(case, monkeypatch, stage_k)
    checked(case)
    assert launches == [plan] and plan.zero_copy_bytes == zero_bytes


@pytest.mark.parametrize(("part", "k"), [("scales", 512), ("zeros", 512), ("zeros", 768)])
def test_scales_that_start_inside_a_wide_copy_take_narrow_ones(device, launches, part, k):
    case = testing.linear(40, 40, k, device, SCHEMES["int4-32-zeros"])
    table = getattr(case.weight, part)
    shifted = table.new_empty((40, 32))[:, 4 : 4 + k // 32].copy_(table)
    case.weight = replace(case.weight, **{part: shifted})
    checked(case)
    assert not launches[0].wide_scales


def force_on_hopper(case, monkeypatch, wanted):
    if not runtime.runtime_for(case.x.device).gpu.is_hopper:
        pytest.skip("needs wgmma")
    plan = next(each for each in plans_of(case)[0] if wanted(each))
    monkeypatch.setattr(planner, "forced_plans", [plan])
    return plan


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["int4-32-zeros", "int4-zeros", "int8-zeros"])
@pytest.mark.parametrize("k", [3072, 4096])
def test_the_tallest_tile_finds_whole_zero_points_beside_narrow_scales(device, launches, monkeypatch, name, k):
    case = testing.linear(500, 264, k, device, SCHEMES[name])
    plan = force_on_hopper(case, monkeypatch, lambda each: each.block_m == 256)
    checked(case)
    assert launches[0] == plan and plan.whole_zeros and not plan.wide_scales


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "int4-32-zeros"])
@pytest.mark.parametrize("k", [128, 2048])
def test_mmas_that_outlast_their_stage_serve_job_after_job(device, launches, monkeypatch, name, k):
    case = testing.linear(300, 8200, k, device, SCHEMES[name], quantize_input=False)
    plan = force_on_hopper(case, monkeypatch, lambda each: each.overlaps_stages and each.block_m == 128)
    checked(case)
    assert launches[0] == plan


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8-rows", "fp8"])
@pytest.mark.parametrize("block_m", [16, 96])
def test_two_tiles_on_a_single_stage_of_quantised_tokens(device, launches, monkeypatch, name, block_m):
    case = testing.moe(150, 3, 2, 128, 128, device, SCHEMES[name], quantize_input=True)
    every = [plan for half in plans_of(case) for plan in half if plan.tokens]
    chosen = [plan for plan in every if (plan.block_m, plan.tiles, plan.warps) == (block_m, 2, 8)]
    monkeypatch.setattr(planner, "forced_plans", chosen)
    checked(case)
    assert launches[1:3] == chosen


@pytest.mark.parametrize(("whole", "splits"), [(0, 2), (4, 5), (8, 9)])
def test_tiles_that_are_cut_along_k_give_the_same_bits_each_time(device, launches, monkeypatch, whole, splits):
    case = testing.linear(77, 264, 1152, device, EXPERT_FORMS["nvfp4"], bias=torch.bfloat16)
    wanted = (32, 128, 128, 1)
    plan = next(
        each for each in plans_of(case)[0] if (each.block_m, each.block_n, each.stage_k, each.warps_k) == wanted
    )
    monkeypatch.setattr(planner, "forced_plans", [plan])
    monkeypatch.setattr(costs, "best_cut", lambda *_: costs.Cut(whole, 9 - whole, splits))
    assert testing.same_bits(checked(case), twin(case).run())
    assert launches[:2] == [plan, plan.finish]


@pytest.mark.parametrize("card", ["rtx-pro-6000", "gb10", "h100"])
def test_the_parts_of_cut_tiles_take_little_scratch(card):
    gpu, cuts = GPUS[card], []
    for n, k in ((512, 65536), (5120, 25600), (34816, 5120)):
        (shape,) = linear_problems(gpu, n, k, SCHEMES["nvfp4"])
        for m in (17, 64, 300, 1000, 4097):
            plan = planner.plan(problem := replace(shape, m=m), gpu)
            cuts.append(costs.best_cut(plan, problem, gpu).parts * plan.batches(m)[1] * plan.block_n * 4)
    assert 0 < max(cuts) <= 64 << 20
