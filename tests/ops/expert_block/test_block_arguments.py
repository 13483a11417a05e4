"""What expert_block refuses before any launch, and its module."""

import copy
from dataclasses import replace

import pytest
import torch
from calls import int32, shifted
from layer_calls import FEW, MANY

from sm12x_gemm import Router, SharedExpert, nn, reference, testing
from sm12x_gemm.testing import Random, same_bits

pytest_plugins = "call_fixtures"


def block(tokens, device):
    """An overlap is found once the kernels are loaded, so these are those of the other tests."""
    parts = {"shared_width": 64, "gated": True, "norm": True, "biases": ("choice_bias",)}
    routing = {"scoring": "sigmoid", "groups": 4, "top_groups": 2}
    return testing.expert_block(tokens, 12, 2, 128, 128, device, routing=routing, **parts)


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        (lambda r: {"weight": r.weight.half()}, "router.weight.*float16"),
        (lambda r: {"weight": r.weight[:11]}, r"router.weight has shape \(11, 128\).*no expert_map"),
        (lambda r: {"weight": shifted(r.weight)}, "router.weight.*16 bytes"),
        (lambda r: {"weight": None}, "router.weight.*NoneType"),
        (lambda r: {"top_k": 0}, "router.top_k is 0"),
        (lambda r: {"top_k": 7}, "top_k=7.*must hold top_k experts"),
        (lambda r: {"top_k": 2.0}, "router.top_k is a float"),
        (lambda r: {"scoring": "Softmax"}, "router.scoring is 'Softmax'.*'softmax'"),
        (lambda r: {"renormalize": 1}, "router.renormalize is 1"),
        (lambda r: {"scale": float("nan")}, "router.scale is nan"),
        (lambda r: {"groups": 5}, "groups=5.*divide the experts"),
        (lambda r: {"groups": 4, "top_groups": 5}, "router.top_groups is 5.*1 to 4"),
        (lambda r: {"groups": 12, "top_groups": 2, "choice_bias": r.weight[:, 0].float()}, "a group must hold two"),
        (lambda r: {"bias": r.weight[0]}, r"router.bias has shape \(128,\).*\(12,\)"),
        (lambda r: {"choice_bias": r.weight[:, 0]}, "router.choice_bias.*contiguous"),
        (lambda r: {"table": r.weight[:, :2].int()}, "only one of router.table and token_ids"),
    ],
)
def test_bad_routers(device, refuse, changes, pattern):
    case = block(FEW, device)
    refuse(replace(case, router=replace(case.router, **changes(case.router))), pattern)


@pytest.mark.parametrize("tokens", [FEW, MANY])
@pytest.mark.parametrize(
    ("name", "make", "pattern"),
    [
        ("shared", lambda c, s: (s.w13, s.w2), "shared is a tuple.*SharedExpert"),
        ("shared", lambda c, s: SharedExpert(s.w2, s.w13), r"shared.w13 holds \(128, 64\).*\(2 \* width, 128\)"),
        ("shared", lambda c, s: SharedExpert(c.w13, c.w2), "shared.w13.*2 dimensions"),
        ("shared", lambda c, s: replace(s, gate=s.gate.float()), "shared.gate.*float32"),
        ("shared", lambda c, s: replace(s, gate=c.router.weight), r"shared.gate has shape \(12, 128\).*\(1, 128\)"),
        ("padding", lambda c, s: c.x[:, 0].int(), "padding.*int32.*bool"),
        ("padding", lambda c, s: c.x[0] > 0, "padding.*one for each token"),
        ("token_ids", lambda c, s: c.x[:, 0].int(), "only one of router.table and token_ids"),
        ("expert_map", lambda c, s: int32([0] * 4, c.x.device), "expert_map.*each row of router.weight"),
        ("topk_ids", lambda c, s: c.ids.tensor.long(), "topk_ids.*int64.*int32"),
        ("topk_weights", lambda c, s: c.weights.tensor[:, :1], "topk_weights.*top_k for each token"),
        ("norm", lambda c, s: replace(c.norm, residual_out=c.x), "norm.residual_out overlaps x"),
        ("norm", lambda c, s: replace(c.norm, out=c.x), "norm.out overlaps x"),
        ("norm", lambda c, s: replace(c.norm, residual_out=c.norm.residual), "residual_out overlaps norm.residual"),
        ("quantize_input", lambda c, s: "always", "quantize_input is 'always'"),
    ],
)
def test_bad_options(device, refuse, tokens, name, make, pattern):
    case = block(tokens, device)
    case.options[name] = make(case, case.options["shared"])
    refuse(case, pattern)


def test_bad_sizes(device, refuse):
    refuse(replace(block(FEW, device), router=None), "router is a NoneType.*Router")
    case = block(17, device)
    case.options["decode_only"] = True
    refuse(case, "number of tokens in x is 17.*16")


def test_a_module_loads_a_checkpoints_names_and_is_close_to_the_float_block(device):
    random, options = Random(device), {"scoring": "sigmoid", "groups": 4, "top_groups": 2}
    routed = random.normal((12, 256, 128)) / 11, random.normal((12, 128, 128)) / 11
    shared = random.normal((1, 256, 128)) / 11, random.normal((1, 128, 128)) / 11
    experts = nn.Experts.from_float(*routed, "fp8", output_scale=2.5)
    parts = {"shared_gate": True, "choice_bias": True, **options}
    state = nn.ExpertBlock(experts, 2, shared=nn.Experts.from_float(*shared, "fp8-tensor"), **parts).state_dict()
    small = {key: random.normal(state[key].shape) / 11 for key in state if "experts." not in key}
    assert sorted(small) == ["gate.e_score_correction_bias", "gate.weight", "shared_expert_gate.weight"]
    assert "shared_experts.up_proj.weight_scale" in state and "experts.11.down_proj.weight" in state

    empty = nn.Experts(12, 128, 128, output_scale=2.5, device=device)
    module = nn.ExpertBlock(empty, 2, shared=nn.Experts(1, 128, 128, format="fp8-tensor", device=device), **parts)
    module.load_state_dict(
        {key.replace("shared_experts.", "shared_expert."): each for key, each in (state | small).items()}
    )
    assert copy.deepcopy(module).half().state_dict()["gate.e_score_correction_bias"].dtype == torch.float32
    router = Router(
        small["gate.weight"].bfloat16(), 2, scale=2.5, choice_bias=small["gate.e_score_correction_bias"], **options
    )
    x, expert = (
        random.normal((FEW, 128), torch.bfloat16),
        SharedExpert(shared[0][0], shared[1][0], small["shared_expert_gate.weight"]),
    )
    exact = reference.expert_block(x, router, *routed, shared=expert).float()
    assert (module(x) - exact).norm() < 0.06 * exact.norm()
    assert same_bits(torch.compile(module, fullgraph=True, backend="aot_eager")(x), module(x))


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"shared": nn.Experts(2, 128, 128)}, "shared.num_experts is 2, but must be 1"),
        ({"shared": nn.Experts(1, 128, 128, activation="gelu")}, "shared.activation is 'gelu'.*'silu'"),
        ({"shared": nn.Experts(1, 128, 96)}, "shared.intermediate_size is 96"),
        ({"shared": nn.Linear(128, 128)}, "shared is a Linear"),
        ({"shared_gate": True}, "no shared expert"),
        ({"scoring": "tanh"}, "scoring is 'tanh'"),
        ({"table_rows": 0}, "table_rows is 0"),
    ],
)
def test_bad_modules(options, pattern):
    with pytest.raises((TypeError, ValueError), match=pattern):
        nn.ExpertBlock(nn.Experts(4, 128, 128), 2, **options)
