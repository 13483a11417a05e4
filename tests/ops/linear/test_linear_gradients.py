"""linear's backward pass, in which quantising x counts as the identity."""

import pytest
import torch
from calls import K, N, on_gpu
from layer_calls import FEW, FORMS, MANY, fp8_ones, full

import sm12x_gemm
from sm12x_gemm import nn, reference, testing
from sm12x_gemm.weights import conversion

pytest_plugins = "call_fixtures"


@pytest.fixture(params=["eager", "aot_eager", on_gpu("inductor")])
def linear(request):
    torch.compiler.reset()
    if request.param == "eager":
        return sm12x_gemm.linear
    return torch.compile(sm12x_gemm.linear, fullgraph=True, backend=request.param)


def test_a_residual_connection(device, linear):
    x = full((FEW, 128), 1, torch.bfloat16, device).requires_grad_()
    (linear(x, *fp8_ones((128, 128), device)) + x).sum().backward()
    assert (x.grad == 129).all()


@pytest.mark.parametrize(("name", "shape"), [("nvfp4", (FEW,)), ("bf16", (3, MANY // 3)), on_gpu("mxfp4", (1, FEW))])
def test_gradients_are_those_of_the_dequantised_layer(device, linear, name, shape):
    case = testing.linear(torch.Size(shape).numel(), N, K, device, FORMS[name], bias=torch.float32)
    x, bias = case.x.view(*shape, K).requires_grad_(), case.options["bias"].requires_grad_()
    weight, scales, global_scale = (*case.weight, None, None)[:3]
    leaves = [x, bias, *([weight.requires_grad_()] if name == "bf16" else [])]
    from_above = testing.Random(device, 1).normal((*shape, N), torch.bfloat16)
    found = torch.autograd.grad(linear(x, weight, scales, bias, global_scale=global_scale), leaves, from_above)
    exact = x.double() @ reference.dequantise_weight(weight, scales, global_scale).T + bias
    for ours, wanted in zip(found, torch.autograd.grad(exact, leaves, from_above.double()), strict=True):
        assert ours.dtype == wanted.dtype and (ours - wanted).norm() < 0.01 * wanted.norm()


def test_a_result_in_out_has_a_gradient(device):
    x = full((FEW, 128), 1, torch.bfloat16, device).requires_grad_()
    out = torch.empty_like(x)
    assert sm12x_gemm.linear(x, *fp8_ones((128, 128), device), out=out) is out
    out.sum().backward()
    assert (x.grad == 128).all()


def test_no_rows_give_gradients_of_zero(device):
    x, weight = (full((rows, 128), 1, torch.bfloat16, device).requires_grad_() for rows in (0, 8))
    sm12x_gemm.linear(x, weight).sum().backward()
    assert x.grad.shape == x.shape and not weight.grad.any()


@pytest.mark.parametrize("x_too", [False, True])
def test_scales_that_ask_for_a_gradient_raise_in_the_backward_pass(device, linear, x_too):
    x, (weight, scales) = full((FEW, 128), 1, torch.bfloat16, device), fp8_ones((128, 128), device)
    result = linear(x.requires_grad_(x_too), weight, scales.requires_grad_())
    assert (result == 128).all()
    with pytest.raises(NotImplementedError, match=r"linear.*no gradient"):
        result.sum().backward()


@pytest.mark.parametrize("name", ["fp8", "fp8-rows", "mxfp4", "nvfp4"])
def test_tiny_weights_keep_their_gradient_in_float16_slice_by_slice(device, monkeypatch, name):
    monkeypatch.setattr(conversion, "SLICE_VALUES", 50 * K)
    random, layer = testing.Random(device), torch.nn.Linear(K, N, bias=False, device=device)
    layer.weight.data = random.normal((N, K)) * 1e-6
    module, x = nn.Linear.from_float(layer, name), random.normal((FEW, K), torch.float16).requires_grad_()
    from_above = random.normal((FEW, N), torch.float16) * 1000
    module(x).backward(from_above)
    exact = from_above.double() @ reference.dequantise_weight(*module.state_dict().values())
    assert 0 < (x.grad - exact).norm() < 4e-4 * exact.norm()
