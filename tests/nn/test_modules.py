"""The modules: checkpoints' names, loading, casts and results."""

import re

import pytest
import torch
from calls import on_gpu
from layer_calls import FEW, experts

import sm12x_gemm
from sm12x_gemm import nn, reference
from sm12x_gemm.base.encoding import FP8
from sm12x_gemm.testing import Random, same_bits

pytest_plugins = "call_fixtures"

NAMES = {
    "fp8": ["weight", "weight_scale_inv"],
    "fp8-32": ["weight", "weight_scale_inv"],
    "fp8-rows": ["weight", "weight_scale"],
    "fp8-tensor": ["weight", "weight_scale"],
    "mxfp4": ["weight", "weight_scale"],
    "nvfp4": ["weight", "weight_scale", "weight_scale_2"],
    "bf16": ["weight"],
}
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def float_layer(device="cpu"):
    torch.manual_seed(0)
    return torch.nn.Linear(256, 128, dtype=torch.bfloat16, device=device)


def float_experts(device="cpu", width=128):
    random = Random(device)
    return random.normal((4, 2 * width, 128)) / 11, random.normal((4, 128, width)) / 11


def same_state(first, second):
    return first.keys() == second.keys() and all(same_bits(first[name].cpu(), second[name].cpu()) for name in first)


def error(result, exact):
    return (result - exact).float().norm() / exact.float().norm()


@pytest.mark.parametrize("format", [name if name in ("fp8", "nvfp4") else on_gpu(name) for name in NAMES])
def test_a_linear_layer_is_close_to_the_float_one(device, format):
    layer, x = float_layer(device), Random(device).normal((FEW, 256), torch.bfloat16)
    module = nn.Linear.from_float(layer, format)
    assert error(module(x), layer(x)) < (0.15 if "fp4" in format else 0.05)
    assert same_bits(torch.compile(module, fullgraph=True, backend="aot_eager")(x), module(x))


@pytest.mark.parametrize("format", NAMES)
def test_experts_are_close_to_the_float_ones(device, format):
    case, weights = experts(FEW, device, bias=torch.bfloat16), float_experts(device)
    options, routed = case.options | {"swiglu_limit": 2.0, "output_scale": 1.5}, (case.topk_ids, case.topk_weights)
    result = nn.Experts.from_float(*weights, format, **options)(case.x, *routed)
    assert error(result, reference.moe(case.x, *weights, *routed, **options)) < (0.2 if "fp4" in format else 0.05)


@pytest.mark.parametrize("format", NAMES)
def test_names_and_a_round_trip_inside_a_model(format):
    def model(linear, routed):
        return torch.nn.ModuleDict({"o_proj": linear, "experts": routed})

    made = model(nn.Linear.from_float(float_layer(), format), nn.Experts.from_float(*float_experts(width=96), format))
    state = made.state_dict()
    expected = [f"experts.{at}.{each}.{name}" for at in range(4) for each in PROJECTIONS for name in NAMES[format]]
    assert set(state) == {*expected, *(f"o_proj.{name}" for name in (*NAMES[format], "bias"))}
    unused = dict.fromkeys(("o_proj.input_scale", "experts.3.up_proj.input_scale"), torch.tensor(1.0))
    for device, assign in (("cpu", False), ("meta", True)):
        with torch.device(device):
            fresh = model(nn.Linear(256, 128, True, format=format), nn.Experts(4, 128, 96, format=format))
        fresh.load_state_dict(state | unused, assign=assign)
        assert same_state(dict(fresh.named_buffers()), dict(made.named_buffers()))
        assert same_state(fresh.state_dict(), state)


def test_experts_hold_one_copy_and_load_in_place():
    module, state = (
        nn.Experts(4, 128, 128, format="nvfp4"),
        nn.Experts.from_float(*float_experts(), "nvfp4").state_dict(),
    )
    before = {buffer.data_ptr() for buffer in module.buffers()}
    module.load_state_dict(state)
    assert {tensor.untyped_storage().data_ptr() for tensor in module.state_dict().values()} == before
    assert sum(buffer.nbytes for buffer in module.buffers()) == sum(tensor.nbytes for tensor in state.values())
    assert same_bits(module.w13_weight[2, 128:], state["2.up_proj.weight"])
    assert module.w13_weight_scale_2[1].tolist() == [state[f"1.{each}.weight_scale_2"] for each in PROJECTIONS[:2]]


def test_up_rows_that_start_inside_a_block_keep_their_scales():
    weight = Random("cpu").normal((160, 256)) * torch.arange(1, 161)[:, None]
    parts = {each: sm12x_gemm.per_block_cast_to_fp8(weight * size, False) for each, size in (("gate", 1), ("up", 9))}
    state = {f"0.{each}_proj.{name}": parts[each][at] for each in parts for at, name in enumerate(NAMES["fp8"])}
    module = nn.Experts(1, 256, 160)
    assert module.load_state_dict(state, strict=False).missing_keys == [f"0.down_proj.{name}" for name in NAMES["fp8"]]
    assert torch.equal(module.w13_weight_scale_inv[0], torch.stack([scales for _, scales in parts.values()]))


@pytest.mark.parametrize("format", NAMES)
def test_filling_the_views_of_the_state_dict_is_as_good_as_loading(device, format):
    """torch.distributed.checkpoint.load does that."""
    weights, case = float_experts(device, width=96), experts(FEW, device)
    loaded, filled = nn.Experts.from_float(*weights, format), nn.Experts(4, 128, 96, format=format, device=device)
    for view, tensor in zip(filled.state_dict().values(), loaded.state_dict().values(), strict=True):
        view.copy_(tensor)
    inputs = case.x, case.topk_ids, case.topk_weights
    assert same_bits(filled(*inputs), loaded(*inputs))
    assert error(filled(*inputs), reference.moe(case.x, *weights, *inputs[1:])) < (0.25 if "fp4" in format else 0.06)


@pytest.mark.parametrize(
    ("sizes", "format", "shape"),
    [
        ((256, 2), "fp8", (2, 1)),
        ((256, 2), "fp8", (2,)),
        ((256, 2), "fp8-rows", (1, 2)),
        ((128, 256), "fp8", (1, 2)),
        ((128, 256), "fp8", (2,)),
    ],
)
def test_scales_along_one_side_are_not_taken_for_the_other(sizes, format, shape):
    with pytest.raises(ValueError, match=r"weight_scale.* has shape"):
        nn.Linear(*sizes, format=format).load_state_dict({"weight_scale": torch.ones(shape)}, strict=False)


@pytest.mark.parametrize("format", NAMES)
@pytest.mark.parametrize("size", [2.0**-18, 2.0**-60])
def test_tiny_weights_survive_quantising(format, size):
    layer = torch.nn.Linear(128, 2, bias=False)
    torch.nn.init.constant_(layer.weight, size)
    real = reference.dequantise_weight(*nn.Linear.from_float(layer, format).state_dict().values())
    torch.testing.assert_close(real, layer.weight.double(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("format", NAMES)
def test_experts_as_deepseek_v4_spells_them_and_stacked(format):
    made = nn.Experts.from_float(*float_experts(), format)
    state, short = made.state_dict(), {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    by_expert = {
        re.sub("weight_scale(_inv)?$", "scale", key.replace(name := key.split(".")[1], short[name])): state[key]
        for key in state
    }
    stacked = {
        re.sub("_weight(?!_scale_2)", "", name.replace("w13", "gate_up_proj").replace("w2", "down_proj")): buffer
        for name, buffer in made.named_buffers()
    }
    transposed = [{name: tensor.mT for name, tensor in stacked.items()}] if format in ("bf16", "fp8") else []
    for spelling in (by_expert, stacked, *transposed):
        module = nn.Experts(4, 128, 128, format=format)
        module.load_state_dict(spelling)
        assert same_state(module.state_dict(), state)


def test_stacked_experts_with_two_readings_are_refused():
    with pytest.raises(ValueError, match="down_proj is square"):
        nn.Experts(1, 32, 32, format="bf16").load_state_dict({"down_proj": torch.ones(1, 32, 32)}, strict=False)
    with pytest.raises(ValueError, match="both gate rows and up rows"):
        nn.Experts(1, 128, 96).load_state_dict({"gate_up_proj_scale_inv": torch.ones(1, 2, 1)}, strict=False)


def test_other_checkpoints_names_and_types():
    module = nn.Linear(32, 2, format="nvfp4")
    values, scales, _ = sm12x_gemm.cast_to_nvfp4(-torch.ones(2, 32))
    packed = {"weight_packed": values.view(torch.int8), "weight_scale": scales, "input_global_scale": torch.ones(1)}
    module.load_state_dict(packed | {"weight_global_scale": torch.tensor([4.0])})
    assert same_bits(module.weight, values) and module.weight_scale_2 == 0.25
    powers = torch.tensor([[0.25], [8.0]])
    for given in (powers, powers.to(torch.float8_e8m0fnu), torch.tensor([125, 130], dtype=torch.uint8)):
        for format, expected in (("mxfp4", [[125], [130]]), ("fp8-rows", powers.tolist())):
            module = nn.Linear(32, 2, format=format)
            module.load_state_dict({"weight_scale_inv": given}, strict=False)
            assert module.weight_scale.tolist() == expected

    state, module = nn.Experts.from_float(*float_experts()).state_dict(), nn.Experts(4, 128, 128)
    short = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    module.load_state_dict({key.replace(name := key.split(".")[1], short[name]): state[key] for key in state})
    assert same_state(module.state_dict(), state)


def test_gpt_oss_stacked_and_interleaved():
    (w13, w2), state = float_experts(), {}
    for name, weight in (("gate_up_proj", w13), ("down_proj", w2)):
        values, scales = sm12x_gemm.per_token_cast_to_fp4(weight, True, 32)
        state[f"{name}_blocks"], state[f"{name}_bias"] = values.view(torch.uint8).unflatten(2, (-1, 16)), weight[..., 0]
        state[f"{name}_scales"] = scales.to(torch.float8_e8m0fnu).view(torch.uint8)
    module = nn.Experts(4, 128, 128, True, format="mxfp4", activation="swigluoai")
    module.load_state_dict(state)
    made = nn.Experts.from_float(w13, w2, "mxfp4", w13_bias=w13[..., 0], w2_bias=w2[..., 0], activation="swigluoai")
    assert same_state(module.state_dict(), made.state_dict())
    assert same_bits(module.state_dict()["2.up_proj.bias"], w13[2, 1::2, 0].bfloat16())


@pytest.mark.parametrize("format", NAMES)
def test_casts_reach_only_the_bias(device, format):
    for module in (nn.Linear.from_float(float_layer(), format), nn.Experts.from_float(*float_experts(), format)):
        before = {name: tensor.clone() for name, tensor in module.state_dict().items() if name != "bias"}
        after = module.half().to(device, torch.float64).type(torch.float16).state_dict()
        assert {tensor.device for tensor in after.values()} == {device}
        assert "bias" not in after or after.pop("bias").dtype == torch.float16
        assert same_state(after, before)


def test_a_checkpoint_that_does_not_fit_is_refused():
    for format, state, pattern in (
        ("fp8", {"weight": torch.ones(2, 32)}, "weight is torch.float32.*float8"),
        ("bf16", {"weight": torch.ones(2, 32).to(FP8)}, "weight is torch.float8.*bfloat16"),
        ("nvfp4", {"weight_scale": torch.ones(2, 2, dtype=torch.uint8)}, "weight_scale is torch.uint8"),
        ("mxfp4", {"weight_scale": torch.full((2, 1), 1.5)}, "weight_scale.*powers of two"),
        ("fp8-tensor", {"weight_scale": torch.ones(2)}, r"weight_scale has shape \(2,\)"),
    ):
        with pytest.raises((TypeError, ValueError), match=pattern):
            nn.Linear(32, 2, format=format).load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"3.down_proj.weight".*Unexpected.*"4.up_proj.weight"'):
        nn.Experts(4, 32, 32).load_state_dict({"4.up_proj.weight": torch.ones(32, 32).to(FP8)})


@pytest.mark.parametrize(
    ("make", "pattern"),
    [
        (lambda: nn.Linear(32, 2, format="int3"), "format is 'int3'.*'nvfp4'"),
        (lambda: nn.Linear(40, 2, format="nvfp4"), "in_features is 40.*16"),
        (lambda: nn.Experts(2, 32, 48), "intermediate_size is 48"),
        (lambda: nn.Experts(2, 32, 32, activation="relu"), "activation is 'relu'"),
        (lambda: nn.Experts.from_float(*float_experts()[::-1]), "w13 has shape"),
    ],
)
def test_bad_arguments(make, pattern):
    with pytest.raises(ValueError, match=pattern):
        make()
