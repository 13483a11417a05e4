"""The hyper-connection layers."""

from dataclasses import replace

import pytest
import torch
from calls import far, on_gpu, padded, same_outputs, shifted

import sm12x_gemm
from sm12x_gemm import reference, testing
from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.core import planner, runtime
from sm12x_gemm.ops.mhc.problem import MhcProblem
from sm12x_gemm.testing import Guarded, Mismatch, same_bits
from sm12x_gemm.testing.mhc_cases import CALLS

pytest_plugins = "call_fixtures"

HIDDEN = 256
every_step = pytest.mark.parametrize("step", CALLS)


def checked(case, **changes):
    case = replace(case, **changes)
    case.run()
    case.check()
    return case


@every_step
def test_every_plan(device, launches, step):
    case = testing.mhc(step, 19, HIDDEN, device)
    every = planner.possible(MhcProblem(19, HIDDEN, step), runtime.runtime_for(device).gpu)
    for plan in every if device.type == "cuda" else every[::2]:
        launches.clear()
        with planner.forced(plan):
            checked(case)
        assert launches[0] == plan and len(launches) == (1 if step == "post" else 2)


@pytest.mark.gpu
@every_step
@pytest.mark.parametrize("hidden", [64, 2880, 4096, 7168, 16384])
def test_model_sizes(device, step, hidden):
    for tokens in (1, 16, 75, 4099):
        case = checked(testing.mhc(step, tokens, hidden, device))
        assert same_outputs(checked(case), case)


def test_a_hidden_size_that_leaves_threads_idle(device):
    checked(testing.mhc("post_pre", 2, 576, device))


@pytest.mark.parametrize("repeat", [1, 2])
def test_without_the_norm_and_with_few_rounds(device, repeat):
    checked(testing.mhc("pre", 3, HIDDEN, device, norm=False), sinkhorn_repeat=repeat)


def test_a_token_of_zeros_and_saturated_gates_under_the_models_epsilons(device):
    case = testing.mhc("pre", 3, HIDDEN, device)
    case.residual[1] = 0
    checked(case, hc_base=case.hc_base * 100, rms_eps=1e-6, pre_eps=1e-6, sinkhorn_eps=1e-6, norm_eps=1e-6)


def test_nan_stays_in_its_token(device):
    case = testing.mhc("post_pre", 9, HIDDEN, device)
    case.x[3, 100] = torch.nan
    for output in case.run():
        assert output.flatten(1).isnan().any(1).nonzero().tolist() == [[3]]


def test_fused_has_the_bits_of_post_and_then_pre(device):
    fused = checked(testing.mhc("post_pre", 11, HIDDEN, device))
    out = Guarded(fused.residual.shape, torch.bfloat16, device, gap=8)
    mixed = sm12x_gemm.mhc_post(fused.x, fused.residual, fused.post[..., 0], fused.comb, out=out.tensor)
    pre = checked(fused, step="pre", call="mhc_pre", residual=mixed)
    assert mixed is out.tensor and all(map(same_bits, fused.result, (mixed, *pre.result)))
    out.check()


def test_strided_arguments(device):
    case = testing.mhc("post_pre", 3, HIDDEN, device)
    views = {name: padded(getattr(case, name), 0, 8) for name in ("x", "post", "comb", "fn")}
    checked(case, **views, residual=far(padded(case.residual, 1, 8)), hc_base=shifted(case.hc_base))


@pytest.mark.parametrize(("tokens", "hidden"), [(11, HIDDEN), on_gpu(3000, 4096)])
def test_batch_invariance(play, setenv, tokens, hidden):
    device = play("sm_120:2" if tokens < 100 else "rtx-5090")
    setenv(BATCH_INVARIANT=1)
    batch = checked(testing.mhc("post_pre", tokens, hidden, device))
    one = checked(batch, **{name: getattr(batch, name)[9:10] for name in ("x", "residual", "post", "comb")})
    assert all(same_bits(x[0], y[9]) for x, y in zip(one.result, batch.result, strict=True))


def test_a_cap_on_the_sms_changes_no_bit(device, settings):
    case = checked(testing.mhc("post_pre", 27, HIDDEN, device))
    settings.set_num_sms(2)
    assert same_outputs(checked(case), case)


@every_step
def test_no_tokens(device, launches, step):
    case = testing.mhc(step, 0, HIDDEN, device)
    case.run()
    assert not launches and not any(len(output) for output in case.outputs())


def test_refusals(device, refuse):
    case = testing.mhc("post_pre", 3, HIDDEN, device)
    for changes, pattern in (
        ({"residual": case.residual.float()}, "residual is torch.float32"),
        ({"residual": case.residual[:, :2]}, "residual has shape.*4 streams"),
        ({"residual": case.residual[..., :200]}, "residual has shape.*multiple of 64"),
        ({"residual": shifted(case.residual)}, "residual has strides"),
        ({"x": case.x[:2]}, "x has shape"),
        ({"post": case.post[:, :3]}, "post_layer_mix has shape"),
        ({"comb": case.comb.mT}, "comb_res_mix has strides"),
        ({"comb": None}, "comb_res_mix is a NoneType"),
        ({"fn": case.fn[:4]}, "fn has shape"),
        ({"fn": case.fn.bfloat16()}, "fn is torch.bfloat16"),
        ({"hc_scale": case.hc_scale[:1]}, "hc_scale has shape"),
        ({"hc_base": case.hc_base.to("meta")}, "hc_base is on meta"),
        ({"norm_weight": case.norm_weight.float()}, "norm_weight is torch.float32"),
        ({"sinkhorn_repeat": 0}, "sinkhorn_repeat is 0, but must be from 1 to 1000"),
        ({"rms_eps": None}, "rms_eps is a NoneType"),
    ):
        refuse(replace(case, **changes), f"mhc_fused_post_pre: {pattern}")
    with pytest.raises(ValueError, match="out overlaps residual"):
        sm12x_gemm.mhc_post(case.x, case.residual, case.post, case.comb, out=case.residual)


@pytest.mark.parametrize("name", ["rms_eps", "pre_eps", "sinkhorn_eps", "post_multiplier", "norm_eps"])
def test_the_check_passes_the_reference_and_catches_a_wrong_constant(name):
    case = testing.mhc("post_pre", 19, HIDDEN, "cpu")
    case.run(reference)
    case.check()
    setattr(case, name, getattr(case, name) * 3)
    with pytest.raises(Mismatch):
        case.check()


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
def test_prewarming_covers_every_size(gpu):
    problem = MhcProblem(1, 4096, "post_pre")
    assert {planner.plan(replace(problem, m=2**n), gpu) for n in range(16)} < set(planner.all_plans(problem, gpu))
