"""moe and its reference against values worked out by hand."""

import math

import pytest
import torch
from calls import int32, on_gpu
from layer_calls import FEW, MANY, both_paths, fp4_ones, fp8_ones, full, nvfp4_ones

import sm12x_gemm
from sm12x_gemm import nn, reference, testing
from sm12x_gemm.base.encoding import FP8

pytest_plugins = "call_fixtures"

SILU_1 = 0.7310586
EXPERTS, SIDE = 4, 128


def expect(rows, x, w13, w2, ids, weights=1.0, **options):
    """The rows of ids, and of the expected result, repeat for all the tokens of x."""
    ids, rows = int32(ids, x.device), torch.as_tensor(rows, dtype=torch.float32, device=x.device)
    turn = torch.arange(len(x), device=x.device) % len(ids)
    arguments = x, w13, w2, ids[turn], torch.full(ids[turn].shape, weights, device=x.device)
    for library in (sm12x_gemm, reference):
        result = library.moe(*arguments, **options).float()
        torch.testing.assert_close(result, rows.reshape(len(ids), -1)[turn].expand_as(result), rtol=6e-3, atol=0)


def fp8_layer(tokens, device, gate_and_up=1):
    """Expert e returns activation(gate, up) * (e + 1)."""
    w13, w2 = fp8_ones((EXPERTS, 2 * SIDE, SIDE), device), fp8_ones((EXPERTS, SIDE, SIDE), device)
    w2[1].mul_(torch.arange(1, EXPERTS + 1, device=device)[:, None, None] / SIDE)
    return full((tokens, SIDE), gate_and_up / SIDE, torch.bfloat16, device), w13, w2


def nvfp4_layer(tokens, device, hidden=SIDE):
    w13, w2 = nvfp4_ones((EXPERTS, 2 * SIDE, hidden), device), nvfp4_ones((EXPERTS, hidden, SIDE), device)
    w13[2].div_(hidden), w2[2].div_(SIDE)
    return full((tokens, hidden), 1, torch.bfloat16, device), w13, w2


@both_paths
def test_skipped_slots_add_nothing_even_to_a_token_of_nan(device, tokens):
    x, w13, w2 = fp8_layer(tokens, device)
    x[2::3] = torch.nan
    expect([1.097, 1.462, 0], x, w13, w2, [[0, 1], [3, -1], [-1, -1]], 0.5)


@both_paths
@pytest.mark.parametrize(
    ("value", "options", "expected"),
    [
        (8, {}, 63.98),
        (8, {"activation": "swigluoai"}, 56.0),
        (8, {"activation": "swigluoai", "swiglu_limit": 4}, 19.98),
        (8, {"swiglu_limit": 2.0}, 3.523),
        (-4, {"swiglu_limit": 2}, 0.1439),  # the gate has no lower bound
        (1, {"activation": "gelu_tanh"}, 0.8412),
        on_gpu(8, {"activation": "swigluoai_uninterleave"}, 56.0),
        (-3, {"activation": "gelu"}, 0.012149),  # the tanh form gives 0.0109
        (1, {"output_scale": -2.5}, -2.5 * SILU_1),
    ],
)
def test_activations_and_limits(device, tokens, value, options, expected):
    expect([expected], *fp8_layer(tokens, device, value), [[0, -1]], **options)


@both_paths
@pytest.mark.parametrize("activation", ["silu", "swigluoai"])
def test_biases_come_after_the_scales_and_before_the_routers_weight(device, tokens, activation):
    x, w13, w2 = fp8_layer(tokens, device)
    w13_bias, w2_bias = torch.zeros(EXPERTS, 2 * SIDE, device=device), full((EXPERTS, SIDE), 3, torch.bfloat16, device)
    w13_bias[1, slice(SIDE, None) if activation == "silu" else slice(1, None, 2)] = 2  # up is 3
    hidden = 3 * SILU_1 if activation == "silu" else 4 / (1 + math.exp(-1.702))
    expect(
        [(2 * hidden + 3) / 2], x, w13, w2, [[1, -1]], 0.5, w13_bias=w13_bias, w2_bias=w2_bias, activation=activation
    )


@both_paths
def test_gate_and_up_each_have_their_global_scale(device, tokens):
    x, w13, w2 = nvfp4_layer(tokens, device)
    both = torch.tensor([1.0, 2.0], device=device).repeat(EXPERTS, 1) / SIDE
    for scales in (both, both.repeat_interleave(SIDE, 1)):
        expect([1.462], x, (*w13[:2], scales), w2, [[0, -1]])


@pytest.mark.parametrize("tokens", [1, on_gpu(MANY)])
def test_rows_of_nvfp4_scales_that_do_not_fill_whole_words(device, tokens):
    x, w13, w2 = nvfp4_layer(tokens, device, hidden=2880)
    for expert in range(EXPERTS):
        w13[1][expert, SIDE:] = expert + 1
    expect([1.462], x, w13, w2, [[1]])


@both_paths
@pytest.mark.parametrize("shape", [(), (1,), (2,), (2 * SIDE,), (2 * SIDE, 1)])
def test_fp8_scales_of_experts_halves_and_rows(device, tokens, shape):
    x, w13, w2 = fp8_layer(tokens, device)
    scales = torch.ones((EXPERTS, *shape), device=device)
    by_half = math.prod(shape) > 1
    if by_half:
        scales[2, shape[0] // 2 :] = 3
    else:
        scales[2] = 2
    expected = 3 * (3 * SILU_1 if by_half else 3.523)
    expect([SILU_1, expected], x, (w13[0], scales), (w2[0], w2[1][:, 0, 0]), [[0, -1], [-1, 2]])


@both_paths
def test_every_nvfp4_scale(device, tokens):
    x, w13, w2 = nvfp4_layer(tokens, device)
    scales = torch.arange(SIDE, dtype=torch.uint8, device=device).clamp(max=126)
    w2[1].view(torch.uint8).copy_(scales[:, None])
    expect(scales.view(FP8).float() * SILU_1, x, w13, w2, [[3, -1]])


@both_paths
def test_mxfp4_scales_from_the_lowest_byte_to_far_above_one(device, tokens):
    x, shapes = full((tokens, SIDE), 1, torch.bfloat16, device), ((EXPERTS, 2 * SIDE, SIDE), (EXPERTS, SIDE, SIDE))
    w13, w2 = ((fp4_ones(shape, device), full((*shape[:2], 4), 120, torch.uint8, device)) for shape in shapes)
    w13[1][:, SIDE:] = 130  # up is 1024
    exponents = torch.tensor([0, 1, 64, 127, 128, 129, 160, 230], device=device).repeat(SIDE // 8)
    w2[1].copy_(exponents[:, None])
    expect(2.0 ** (exponents.double() - 127 + 17) * SILU_1, x, w13, w2, [[1, -1]])


@pytest.mark.parametrize("block", [(128, 128), (64, 64), (32, 32), (1, 128), (1, 32)])
def test_the_reference_gives_each_scale_its_block(block):
    (rows, depth), n, k = block, 192, 288
    scales = torch.arange(1.0, 1 + -(-n // rows) * -(-k // depth)).view(-(-n // rows), -1)
    real = reference.dequantise_weight(full((n, k), 2, FP8, "cpu"), scales)
    for row, column in ((0, 0), (31, 32), (63, 64), (64, 127), (128, 128), (191, 287)):
        assert real[row, column] == 2 * (1 + row // rows * scales.shape[1] + column // depth)


def test_the_reference_reads_nibbles_and_scale_bytes():
    values = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0xF9, 0, 0, 0] * 4], dtype=torch.uint8)
    codes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -6, 0, 0, 0, 0, 0, 0], dtype=torch.float64)
    mxfp4 = reference.dequantise_weight(values, torch.tensor([[126, 129]], dtype=torch.uint8))
    assert torch.equal(mxfp4[0], torch.cat([codes * each for each in (0.5, 0.5, 4, 4)]))
    nvfp4 = reference.dequantise_weight(values, torch.tensor([[1, 1.5, 448, 0]]).to(FP8), torch.tensor(2.0))
    assert torch.equal(nvfp4[0], torch.cat([codes * each for each in (2, 3, 896, 0)]))


def test_each_of_a_tokens_equal_ids_counts(device):
    expect([4 * SILU_1], *fp8_layer(FEW, device), [[1, 1]])


@both_paths
@pytest.mark.parametrize(("value", "down", "weight"), [(16, 2, 0.25), (1024, 2**-13, 1), (2**-14, 2**20, 1)])
def test_float16_holds_any_result_that_fits_whatever_lies_between(device, tokens, value, down, weight):
    """A slot's result overflows, and then its activation overflows and vanishes."""
    x, w13, w2 = fp8_layer(tokens, device, SIDE)
    w13[1].fill_(value / SIDE), w2[1].fill_(down)
    hidden = value * value / (1 + math.exp(-value))
    expect([hidden * SIDE * down * weight], x.half(), w13, w2, [[0, -1]], float(weight))


@both_paths
def test_gate_and_up_rows_may_each_start_a_block_of_scales(device, tokens):
    x, width = full((tokens, SIDE), 1 / SIDE, torch.bfloat16, device), 160
    w13, w2 = fp8_ones((EXPERTS, 2 * width, SIDE), device), fp8_ones((EXPERTS, SIDE, width), device)
    scales = torch.tensor([[1.0, 20.0], [3.0, 0.25]], device=device).repeat(EXPERTS, 1, 1)[..., None]
    expect([128 * SILU_1 * 3 + 32 * 20 * 0.25], x, (w13[0], scales), w2, [[2, -1]])


@pytest.mark.parametrize("format", ["fp8", on_gpu("nvfp4")])
def test_a_module_with_no_gate_loads_only_up_and_down(device, format):
    case = testing.moe(FEW, 3, 2, 160, 288, device, testing.WEIGHT_FORMATS["bf16"], activation="relu2")
    state = nn.Experts.from_float(case.w13, case.w2, format, activation="relu2").state_dict()
    assert {key.split(".")[1] for key in state} == {"up_proj", "down_proj"}
    module = nn.Experts(3, 160, 288, format=format, activation="relu2", device=device)
    module.load_state_dict(state)
    routed = case.topk_ids, case.topk_weights
    exact = reference.moe(case.x, case.w13, case.w2, *routed, activation="relu2").float()
    assert (module(case.x, *routed) - exact).norm() < 0.25 * exact.norm()
