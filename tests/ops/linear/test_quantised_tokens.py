"""`linear` and `moe` on tokens that they quantise, and the crossing beyond which "prefill" does so."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from calls import N, int32, on_gpu, padded, twin
from layer_calls import full, nvfp4_ones

import sm12x_gemm
from sm12x_gemm import reference, testing
from sm12x_gemm.base.encoding import FP8
from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.prewarm.calls import linear_problems, moe_problems
from sm12x_gemm.testing import WEIGHT_FORMATS, same_bits
from sm12x_gemm.weights.crossing import most_exact_rows
from sm12x_gemm.weights.formats import FORMATS

pytest_plugins = "call_fixtures"

K = 704
NVFP4 = WEIGHT_FORMATS["nvfp4"]


def checked(case):
    case.run()
    case.check()
    return case


@pytest.mark.parametrize(("m", "dtype"), [(150, torch.bfloat16), (1, torch.float16), on_gpu(4099, torch.bfloat16)])
def test_linear(device, m, dtype):
    case = testing.linear(m, N, K, device, NVFP4, dtype=dtype, bias=torch.float32, quantize_input=True)
    checked(case)
    case.weight = case.weight[:2]
    checked(case)


def test_only_a_caller_who_asks_loses_accuracy(device):
    case = checked(testing.linear(150, N, K, device, NVFP4, quantize_input=True))
    exact = reference.linear(case.x, *case.weight[:2], global_scale=case.weight[2], out_dtype=torch.float64)
    unasked = sm12x_gemm.linear(case.x, *case.weight[:2], global_scale=case.weight[2])
    assert (unasked - exact).norm() < 0.003 * exact.norm()
    assert 0.08 < (case.result - exact).norm() / exact.norm() < 0.11


def test_a_row_has_its_own_range_and_keeps_its_nan(device):
    case = checked(testing.linear(150, N, K, device, NVFP4, quantize_input=True))
    other = twin(case)
    other.x = case.x.clone()
    other.x[0], other.x[1, 5], other.x[2, 700] = 0, torch.nan, torch.inf
    other.x[3] *= 2.0**40
    other.run()
    assert not other.result[0].any() and other.result[1:3].isnan().all()
    assert same_bits(other.result[3], case.result[3] * 2.0**40) and same_bits(other.result[4:], case.result[4:])


def test_ties_go_to_the_even_code(device):
    x = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], device=device).bfloat16()
    x = torch.cat([x, -x]).repeat(4)[None] * 448
    weight = sm12x_gemm.cast_to_nvfp4(torch.eye(64, device=device) * 2688)
    out = sm12x_gemm.linear(x, *weight[:2], global_scale=weight[2], quantize_input=True, out_dtype=torch.float32)
    assert (out[0, :16] / (448 * 2688)).tolist() == [6, 0, 1, 1, 2, 2, 4, 4, -6, 0, -1, -1, -2, -2, -4, -4]


@pytest.mark.parametrize("activation", ["silu", "swigluoai", on_gpu("gelu_tanh")])
def test_experts(device, activation):
    options = {"activation": activation, "swiglu_limit": 3.0, "output_scale": 2.5, "quantize_input": True}
    case = testing.moe(50, 5, 2, 192, 64, device, NVFP4, bias=torch.bfloat16, crowded=True, **options)
    checked(case)
    # Another share of the experts, and slots to skip.
    case.options["expert_map"] = int32([4, -1, 0, 2, 9], device)
    case.topk_ids[3], case.topk_ids[4, 0] = -1, 77
    checked(case)


def test_experts_with_a_global_scale_for_each_row(device):
    case = testing.moe(50, 5, 2, 192, 64, device, NVFP4, bias=torch.bfloat16, quantize_input=True)
    for name in ("w13", "w2"):
        values, scales, given = getattr(case, name)
        by_row = given.mean() * (testing.Random(device).normal(values.shape[:2]).abs() + 0.5)
        setattr(case, name, (values, scales, by_row))
    checked(case)


@pytest.mark.parametrize("name", ["fp8", "fp8-rows", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, on_gpu(torch.float16)])
def test_experts_take_four_launches_and_end_inside_blocks(device, launches, name, dtype):
    options = {"dtype": dtype, "bias": torch.bfloat16, "crowded": True, "quantize_input": True}
    case = checked(testing.moe(50, 5, 2, 288, 160, device, WEIGHT_FORMATS[name], **options))
    assert [plan.kernel for plan in launches] == ["moe_sort", "moe_tile", "moe_tile", "moe_combine"]
    assert same_bits(twin(case).run(), case.result)
    exact = reference.moe(case.x.double(), *case.arguments()[0][1:], **case.options | {"quantize_input": False})
    least, most = (0.05, 0.2) if name == "nvfp4" else (0.01, 0.06)
    assert least < (case.result - exact).norm() / exact.norm() < most

    other = twin(case)
    other.x = case.x.clone()
    other.x[0], other.x[1, 5] = 0, torch.nan
    assert other.run()[1].isnan().all() and other.result[0].isfinite().all()
    assert same_bits(other.result[2:], case.result[2:])


@pytest.mark.parametrize("m", [3, 150, on_gpu(4099)])
@pytest.mark.parametrize("shape", [(N, 1), ()])
def test_fp8_by_row_or_tensor_gets_tokens_with_one_scale_a_row(device, m, shape):
    x, scales = full((m, K), 448, torch.bfloat16, device), torch.full(shape, 0.5, device=device)
    # With a scale of its own, the second block would keep its value.
    x[:, 128:] = 17
    weight = full((N, K), 0, FP8, device)
    weight[:, 128] = 1
    for library in (sm12x_gemm, reference):
        assert (library.linear(x, weight, scales, quantize_input=True) == 8).all()
    checked(testing.linear(m, N, 1168, device, WEIGHT_FORMATS["fp8-rows"], quantize_input=True))


def test_the_docs_give_each_cards_crossing():
    page = (Path(__file__).parents[3] / "docs/layers.md").read_text()
    for title, card in (("RTX PRO 6000", "rtx-pro-6000"), ("RTX 5090", "rtx-5090"), ("GB10", "gb10"), ("H100", "h100")):
        rows = (most_exact_rows(FORMATS[name], 128, GPUS[card]) or "never" for name in ("fp8", "mxfp4", "nvfp4"))
        assert f"| {title} | {' | '.join(map(str, rows))} |" in page


def test_calibration_does_not_move_the_crossing():
    gpu = GPUS["gb10"]
    calibrated = replace(gpu, read_gb_s=5000, fp8_tflops=10, before_calibration=gpu)
    assert most_exact_rows(FORMATS["fp8"], 128, calibrated) == most_exact_rows(FORMATS["fp8"], 128, gpu)


@pytest.mark.parametrize("name", ["fp8", on_gpu("fp8-rows"), on_gpu("mxfp4"), "nvfp4"])
def test_prefill_quantises_beyond_the_crossing_in_both_calls(play, name):
    device, scheme = play("rtx-5090"), WEIGHT_FORMATS[name]
    most = most_exact_rows(scheme.format, 128, GPUS["rtx-5090"])
    # This rank has half of the experts, so each token gives an expert a quarter of a row.
    on_two_ranks = {"expert_map": int32([0, 1, 2, 3, -1, -1, -1, -1], device)}
    for more, same_as in ((0, False), (1, True)):
        for case in (
            testing.linear(most + more, N, K, device, scheme, quantize_input="prefill"),
            testing.moe(4 * most + more, 4, 2, 128, 128, device, scheme, quantize_input="prefill", **on_two_ranks),
        ):
            other = twin(replace(case, options=case.options | {"quantize_input": same_as}))
            assert same_bits(checked(case).result, other.run())


@pytest.mark.parametrize(("card", "name"), [("h100", "mxfp4"), ("h100", "nvfp4"), ("b200", "fp8"), ("gb10", "bf16")])
def test_prefill_keeps_16_bits_where_there_is_no_faster_instruction(card, name):
    gpu, scheme = GPUS[card], WEIGHT_FORMATS[name]
    for find in (
        lambda wish: linear_problems(gpu, 256, 256, scheme, quantize_input=wish),
        lambda wish: moe_problems(gpu, 4, 2, 256, 256, scheme, "silu", torch.bfloat16, wish),
    ):
        assert find("prefill") == find(False) != []


def test_batch_invariant_prefill_quantises_one_row_too(play, setenv):
    device = play("rtx-5090")
    setenv(BATCH_INVARIANT=1)
    for case in (testing.linear(1, N, K, device), testing.moe(1, 4, 2, 128, 128, device)):
        results = [twin(replace(case, options={"quantize_input": wish})).run() for wish in ("prefill", True)]
        assert same_bits(*results)


def test_weights_that_cannot_take_such_tokens(device, refuse):
    mixed = replace(testing.moe(4, 3, 2, 128, 128, device, quantize_input=True), w2=nvfp4_ones((3, 128, 128), device))
    refuse(mixed, "quantize_input is True.*one format of FP8 or FP4.*fp8 and nvfp4")
    refuse(testing.moe(4, 3, 2, 128, 128, device, NVFP4, quantize_input="yes"), "quantize_input is 'yes'")
    case = testing.linear(4, N, K, device, NVFP4, quantize_input=True)
    case.weight = case.weight[0], padded(case.weight[1], 0, 2), case.weight[2]
    refuse(case, "weight_scales.*4 bytes")


def test_the_experts_module_passes_the_wish_on(device):
    random = testing.Random(device)
    w13, w2, x = (random.normal(shape, torch.bfloat16) for shape in ((2, 128, 64), (2, 64, 64), (3, 64)))
    routing = int32([[0], [1], [0]], device), torch.ones(3, 1, device=device)
    module = sm12x_gemm.nn.Experts.from_float(w13, w2, "nvfp4", quantize_input=True)
    weights = module.weight_of("w13"), module.weight_of("w2")
    assert same_bits(module(x, *routing), sm12x_gemm.moe(x, *weights, *routing, quantize_input=True))
    assert not same_bits(module(x, *routing), sm12x_gemm.moe(x, *weights, *routing))
