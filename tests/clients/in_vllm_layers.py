"""vLLM's linear and MoE layers and its warm-up."""

import pytest
from vllm_host import HOPPER_ON_GPU, error

# isort: split
from vllm_layers import KERNELS, Experts, Linear, fp8_config, tokens, v4_config, warm_up, worker

from sm12x_gemm import testing
from sm12x_gemm.core import runtime

cards = pytest.mark.parametrize("card", ["12.0", HOPPER_ON_GPU])


def sizes(device, small, large):
    return large if device.type == "cuda" else small


@cards
@pytest.mark.parametrize("model_type", ["deepseek_v3", "qwen3_5_moe_text", "deepseek_v4"])
def test_linear(serve, card, model_type, launches, monkeypatch, record_property):
    device, v4 = serve(card), model_type == "deepseek_v4"
    with worker(device, monkeypatch, model_type):
        linear = Linear(*sizes(device, (192, 256), (2112, 7168)), device, v4_config() if v4 else fp8_config())
        assert testing.same_bits(linear.layer.weight, linear.stored[0])
        assert v4 or testing.same_bits(linear.layer.weight_scale_inv, linear.stored[1])
        for done, count in enumerate(sizes(device, [5], [1, 256]), 1):
            x = tokens(count, linear.k, device)
            record_property(f"error at {count}", relative := error(linear.run(x), linear.exact(x)))
            assert relative < linear.tolerance and len(launches) == done


@pytest.mark.parametrize(("card", "fp4"), [("12.0", False), ("12.0", True), ("9.0", False)])
@pytest.mark.parametrize("count", [1, pytest.param(256, marks=pytest.mark.gpu)])
def test_experts(serve, card, fp4, count, launches, monkeypatch, record_property):
    device = serve(card)
    with worker(device, monkeypatch, "deepseek_v4" if fp4 else "qwen3_5_moe_text", **KERNELS[card]) as config:
        shape = sizes(device, (3, 256, 128), (8, 1024, 512))
        experts = Experts(*shape, device, v4_config() if fp4 else fp8_config(), config)
        x = tokens(count, experts.k, device)
        record_property("error", relative := error(experts.run(x), experts.exact(x)))
    assert relative < experts.tolerance and len(launches) == 2


def test_users_choice_of_backend_wins(serve, monkeypatch):
    device = serve("12.0")
    with worker(device, monkeypatch, linear_backend="triton"):
        kernel = Linear(192, 256, device, fp8_config()).layer.quant_method.fp8_linear
    assert type(kernel).__name__.startswith("Triton")


@cards
def test_warm_up(serve, card, launches, monkeypatch):
    device = serve(card)
    with worker(device, monkeypatch, **KERNELS[card]) as config:
        layers = [Linear(192, 256, device, fp8_config()), Experts(3, 256, 128, device, fp8_config(), config)]
        warm_up(layers, sizes(device, 2, 512))
        assert {plan.gemm.grouping for plan in launches} == {"dense", "indexed"}
        x = tokens(5, 256, device)
        assert error(layers[0].run(x), layers[0].exact(x)) < Linear.tolerance


@pytest.mark.parametrize("card", ["12.0", "9.0"])
def test_serving_needs_no_kernel_that_the_warm_up_did_not_load(serve, card, monkeypatch):
    device, loaded, launched = serve(card, VLLM_DEEP_GEMM_WARMUP="relax"), set(), []
    monkeypatch.setattr(runtime.Runtime, "load_all", lambda self, plans: loaded.update(plans))
    monkeypatch.setattr(runtime.Runtime, "launcher", lambda self, plan, grid: lambda *_: launched.append(plan))
    with worker(device, monkeypatch, **KERNELS[card]) as config:
        linear, experts = Linear(192, 256, device, fp8_config()), Experts(3, 256, 128, device, fp8_config(), config)
        warm_up([linear, experts], 2)
        ready, sent_in_warm_up = set(loaded), set(launched)
        for layer, count in ((linear, 1), (linear, 12), (linear, 300), (linear, 5000), (experts, 1)):
            layer.run(tokens(count, 256, device))
    assert sent_in_warm_up < set(launched) <= ready
