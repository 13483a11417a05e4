"""linear in every format: what it multiplies, its launches and its bits."""

from dataclasses import replace

import pytest
import torch
from calls import K, N, far, on_gpu, twin, unguarded
from layer_calls import FEW, FORMS, MANY, both_paths, checked, every_form, experts, fp4_ones, fp8_ones, full, nvfp4_ones

import sm12x_gemm
from sm12x_gemm import reference, testing
from sm12x_gemm.base.encoding import FP8
from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.core import planner
from sm12x_gemm.ops.linear.costs import best_cut
from sm12x_gemm.prewarm.calls import linear_problems
from sm12x_gemm.testing import same_bits

pytest_plugins = "call_fixtures"


@both_paths
@every_form(FORMS, "fp8", "mxfp4", "nvfp4", "bf16")
def test_formats_with_tokens_in_16_bits(device, launches, tokens, name):
    checked(testing.linear(tokens, N, K, device, FORMS[name], bias=torch.float32, quantize_input=False))
    assert len(launches) <= 1 + (tokens > 16)


@pytest.mark.parametrize("tokens", [FEW, on_gpu(16), on_gpu(MANY)])
@every_form([name for name in FORMS if name not in ("nvfp4", "bf16")], "fp8", "mxfp4")
def test_formats_with_quantised_tokens(device, launches, tokens, name):
    checked(testing.linear(tokens, N, K, device, FORMS[name], quantize_input=True))
    assert len(launches) == 2


@pytest.mark.parametrize("card", ["rtx-pro-6000", "rtx-5090", "gb10", "h100"])
@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_one_launch_up_to_16_rows(card, name):
    for n, k in ((64, 65536), (5120, 25600), (151936, 2048)):
        shape = linear_problems(GPUS[card], n, k, FORMS[name])[0]
        for problem in (replace(shape, m=m) for m in (1, 8, 16)):
            plan = planner.plan(problem, GPUS[card])
            assert plan.kernel == "linear_stream" or not best_cut(plan, problem, GPUS[card]).parts


@pytest.mark.parametrize("tokens", [FEW, 150])
@pytest.mark.parametrize(
    ("name", "wish"), [("fp8", "prefill"), ("mxfp4", "prefill"), ("nvfp4", False), ("bf16", False)]
)
def test_each_formats_default(device, tokens, name, wish):
    case = testing.linear(tokens, N, K, device, FORMS[name], bias=None if wish else torch.float32)
    asked = twin(replace(case, options=case.options | {"quantize_input": wish}))
    assert same_bits(case.run(), asked.run())


@pytest.mark.parametrize("tokens", [FEW, on_gpu(MANY)])
@every_form(["fp8", "mxfp4", "nvfp4", "bf16"], "nvfp4", "bf16")
def test_float32_results_of_an_odd_width_with_gaps(device, tokens, name):
    case = testing.linear(tokens, 67, K, device, FORMS[name], out_dtype=torch.float32, bias=torch.bfloat16, gap=2)
    positional, keywords = case.arguments()
    made = sm12x_gemm.linear(*positional, **keywords | {"out": None, "out_dtype": torch.float32})
    assert same_bits(checked(case), made)


@pytest.mark.parametrize("tokens", [on_gpu(FEW), on_gpu(MANY)])
@pytest.mark.parametrize("name", ["fp8", "mxfp4", "nvfp4"])
def test_float16_tokens_that_are_not_quantised(device, tokens, name):
    checked(testing.linear(tokens, N, K, device, FORMS[name], dtype=torch.float16, quantize_input=False))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8", "fp8-rows", "mxfp4", "nvfp4", "bf16"])
def test_a_models_weight_at_many_sizes(device, name):
    for tokens in (1, 9, 16, 17, 200, 3000):
        checked(testing.linear(tokens, 2112, 2880, device, FORMS[name]))


def expect(row, x, *weight, **options):
    for library in (sm12x_gemm, reference):
        result = library.linear(x, *weight, **options)
        assert torch.equal(result, row.to(result).expand_as(result))


@both_paths
@pytest.mark.parametrize("shape", [(), (1,), (N,), (N, 1)])
def test_every_nvfp4_scale_with_a_global_scale_for_the_weight_or_each_row(device, tokens, shape):
    values, scales, _ = nvfp4_ones((N, K), device)
    codes = (torch.arange(N, device=device) % 127).to(torch.uint8)
    scales.view(torch.uint8).copy_(codes[:, None])
    global_scale = 2.0 ** (torch.arange(torch.Size(shape).numel(), device=device) % 5 - 3).reshape(shape)
    x = full((tokens, K), 1, torch.bfloat16, device)
    expect(codes.view(FP8).float() * K * global_scale.flatten(), x, values, scales, global_scale=global_scale)


@both_paths
def test_mxfp4_scales_from_the_lowest_byte_to_far_above_one(device, tokens):
    exponents = torch.arange(N, device=device) * 240 // (N - 1)
    scales, x = exponents.to(torch.uint8)[:, None].repeat(1, K // 32), full((tokens, K), 1, torch.bfloat16, device)
    expected = torch.tensor([K * 2.0 ** (each - 127) for each in exponents.tolist()])
    expect(expected, x, fp4_ones((N, K), device), scales, quantize_input=False)


@both_paths
def test_rows_past_two_gigabytes(device, tokens):
    case = testing.linear(tokens, N, K, device, FORMS["nvfp4"])
    near = checked(twin(case))
    assert same_bits(twin(replace(case, weight=(far(case.weight[0]), *case.weight[1:]))).run(), near)
    assert same_bits(replace(case, x=far(case.x), output=unguarded(far(torch.zeros_like(near)))).run(), near)


@every_form(["fp8", "nvfp4", "bf16"], "nvfp4")
def test_a_rows_bits_do_not_follow_the_batch_when_asked(device, setenv, name):
    setenv(BATCH_INVARIANT=1)
    case = testing.linear(3000 if device.type == "cuda" else 40, N, K, device, FORMS[name])
    whole = checked(case)
    for part in (slice(1), slice(5, 21), slice(20, 37)):
        alone = replace(case, x=case.x[part], output=unguarded(torch.empty_like(whole[part])))
        assert same_bits(alone.run(), whole[part])


@pytest.mark.parametrize("size", [2.0**-33, 2.0**-100, 2.0**100])
def test_quantised_tokens_of_any_size_survive(device, size):
    x, weight = full((FEW, 128), size, torch.bfloat16, device), fp8_ones((8, 128), device)
    expect(torch.tensor(128 * size), x, *weight, quantize_input=True)


@pytest.mark.parametrize(
    ("name", "options", "pattern"),
    [
        ("nvfp4", {"quantize_input": True}, "quantize_input is True.*K of 672.*multiple of 64"),
        ("bf16", {"quantize_input": True}, "quantize_input is True.*bf16"),
        ("fp8", {"quantize_input": "no"}, "quantize_input is 'no'"),
        ("fp8", {"out_dtype": torch.int32}, "out_dtype is torch.int32"),
        ("fp8", {"out_dtype": torch.float32}, "out is torch.bfloat16.*float32"),
        ("fp8", {"global_scale": 2.0}, "global_scale.*only NVFP4"),
    ],
)
def test_bad_options(device, refuse, name, options, pattern):
    refuse(replace(testing.linear(FEW, N, K, device, FORMS[name]), options=options), pattern)


@both_paths
def test_bad_tensors(device, refuse, tokens):
    case = testing.linear(tokens, N, K, device, FORMS["nvfp4"])
    values, scales, global_scale = case.weight
    for weight, pattern in (
        ((values,), "weight_scales"),
        ((values, scales[:, :21], global_scale), rf"weight_scales.*\({N}, 42\)"),
        ((values, scales, global_scale.repeat(2)), r"global_scale has shape \(2,\)"),
        ((values, scales, global_scale.double()), "global_scale.*float64"),
        ((values, scales, 2.0), "global_scale is a float"),
    ):
        refuse(replace(case, weight=weight), pattern)
    refuse(replace(case, x=case.x[1:]), "out has shape")
    refuse(testing.linear(tokens, N, K, device, FORMS["bf16"], dtype=torch.float16), "bfloat16, so x must be too")


@pytest.mark.parametrize("backend", ["aot_eager", on_gpu("inductor")])
def test_compiled_calls_take_the_views_that_eager_ones_take(device, backend):
    weight, layer = fp8_ones((N, K), device), experts(FEW, device)
    memory = testing.Random(device).normal((FEW, K + 8), torch.bfloat16)

    def calls(memory):
        views = (lambda k: memory[:, 4 : 4 + k]), (lambda k: memory.flatten()[4 : 4 + FEW * k].view(FEW, k))
        routed = [sm12x_gemm.moe(view(128), layer.w13, layer.w2, layer.topk_ids, layer.topk_weights) for view in views]
        return *routed, *(sm12x_gemm.linear(view(K), *weight) for view in views)

    torch.compiler.reset()
    assert all(map(same_bits, torch.compile(calls, fullgraph=True, backend=backend)(memory), calls(memory)))


def test_sizes_past_the_limits_are_refused_before_any_allocation(device):
    weight, layer = fp8_ones((4096, 128), device), experts(FEW, device)
    for rows, what in ((1 << 40, "rows in x"), (1 << 28, "elements in the result")):
        with pytest.raises(ValueError, match=f"{what}.*most supported"):
            sm12x_gemm.linear(layer.x[:1].expand(rows, 128), *weight)
    with pytest.raises(ValueError, match=r"tokens in x.*most supported"):
        sm12x_gemm.moe(layer.x[:1].expand(1 << 40, 128), layer.w13, layer.w2, layer.topk_ids, layer.topk_weights)
