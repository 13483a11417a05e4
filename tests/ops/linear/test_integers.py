"""INT4 and INT8 weights in `linear`, `moe` and the modules."""

import pytest
import torch
from calls import on_gpu
from layer_calls import FEW, INTEGER_FORMS, MANY, both_paths, checked, every_form

import sm12x_gemm
from sm12x_gemm import Weight, nn, reference, testing
from sm12x_gemm.testing import Random
from sm12x_gemm.weights.conversion import quantised

N, K = 48, 256


def error(result, exact):
    return float((result.double() - exact).norm() / exact.norm())


def test_a_weight_is_its_code_less_its_zero_times_its_scale(device):
    """The even element has the low bits. A zero point may lie beyond the codes."""
    values = torch.full((2, 32), 0xF1, dtype=torch.uint8, device=device)
    scales = torch.tensor([[2, -1], [0.5, 4]], dtype=torch.bfloat16, device=device)
    zeros = torch.tensor([[3, 16], [255, 0]], dtype=torch.uint8, device=device)
    x = torch.eye(64, dtype=torch.bfloat16, device=device)[[0, 1, 32, 33]]
    for call in (sm12x_gemm.linear, reference.linear):
        assert call(x, Weight("int4", values, scales, zeros=zeros)).T.tolist() == [[-4, 24, 15, 1], [-127, -120, 4, 60]]
        assert call(x, Weight("int4", values, scales)).T.tolist() == [[-14, 14, 7, -7], [-3.5, 3.5, -28, 28]]


@pytest.mark.parametrize("tokens", [FEW, MANY, on_gpu(300)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, on_gpu(torch.float16)])
@every_form(INTEGER_FORMS, "int4-zeros", "int8-rows")
def test_tokens_whose_mean_is_far_from_zero(device, name, dtype, tokens):
    random, scheme = Random(device), INTEGER_FORMS[name].for_tokens(dtype)
    original, x = random.normal((N, K)) / 16, (random.normal((tokens, K)) + 50).to(dtype)
    weight = scheme.weight(quantised(scheme, original).values())
    real = reference.dequantise_weight(weight)
    assert error(real, original) < (0.15 if scheme.type == "int4" else 0.01)
    assert error(sm12x_gemm.linear(x, weight), x.double() @ real.T) < 3e-3


@both_paths
def test_scales_and_zeros_may_have_any_strides(device, tokens):
    case = testing.linear(tokens, N, K, device, INTEGER_FORMS["int4-32-zeros"])
    old = case.weight
    zeros = old.zeros.new_empty((N, 3 * K // 32 + 1))[:, 1::3].copy_(old.zeros)
    case.weight = Weight("int4", old.values, old.scales.T.contiguous().T, zeros=zeros)
    checked(case)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda v, s, z: (v, s[:, :3], z[:, :3]), r"weight_scales has shape \(48, 3\).*group of 32, 64 or 128"),
        (lambda v, s, z: (v[:, :96], s[:, :2], None), r"weight_scales has shape \(48, 2\).*divides a row"),
        (lambda v, s, z: (v, s, z[:, :4]), r"zeros has shape \(48, 4\), but must have shape \(48, 8\)"),
        (lambda v, s, z: (v, s, z.int()), r"zeros .*torch.int32.*torch.uint8"),
        (lambda v, s, z: (v, z, None), r"weight_scales .*torch.uint8"),
        (lambda v, s, z: (v.view(torch.int8), s, None), r"weight .*torch.int8"),
    ],
)
def test_what_is_refused(device, launches, change, pattern):
    weight = testing.linear(1, N, K, device, INTEGER_FORMS["int4-32-zeros"]).weight
    values, scales, zeros = change(weight.values, weight.scales, weight.zeros)
    x = torch.ones(1, 2 * values.shape[1], dtype=torch.bfloat16, device=device)
    with pytest.raises((TypeError, ValueError), match=pattern):
        sm12x_gemm.linear(x, Weight("int4", values, scales, zeros=zeros))
    with pytest.raises(ValueError, match="int4 weights take only 16-bit tokens"):
        sm12x_gemm.linear(x.new_ones(1, K), weight, quantize_input=True)
    assert not launches


def test_a_module_loads_the_words_of_compressed_tensors_and_has_a_gradient(device):
    case = testing.linear(FEW, N, K, device, INTEGER_FORMS["int4-zeros"])
    weight, x = case.weight, case.x.requires_grad_()
    pairs = (weight.zeros[0::2] | weight.zeros[1::2] << 4).T.contiguous()
    layer = nn.Linear(K, N, format="int4-zeros", device=device)
    layer.load_state_dict(
        {
            "weight_packed": weight.values.view(torch.int32),
            "weight_scale": weight.scales,
            "weight_zero_point": pairs.view(torch.int32).T,
            "weight_shape": torch.tensor([N, K]),
        }
    )
    real, y = reference.dequantise_weight(weight), layer(x)
    assert error(y.detach(), x.detach().double() @ real.T) < 3e-3
    y.sum().backward()
    assert error(x.grad, real.sum(0).expand(FEW, K)) < 3e-3


@both_paths
@every_form(INTEGER_FORMS, "int4-zeros")
def test_experts(device, name, tokens):
    random = Random(device)
    w13, w2 = random.normal((4, 256, 128)) / 11, random.normal((4, 128, 128)) / 11
    layer, loaded = nn.Experts.from_float(w13, w2, name), nn.Experts(4, 128, 128, format=name, device=device)
    loaded.load_state_dict(layer.state_dict())
    case = testing.moe(tokens, 4, 2, 128, 128, device)
    routing, result = (case.topk_ids, case.topk_weights), loaded(case.x, case.topk_ids, case.topk_weights)
    exact = reference.moe(case.x, layer.weight_of("w13"), layer.weight_of("w2"), *routing, out=case.x.double())
    assert error(result, exact) < 5e-3
    unquantised = reference.moe(case.x, w13, w2, *routing, out=case.x.double())
    assert error(result, unquantised) < (0.25 if "int4" in name else 0.02)
