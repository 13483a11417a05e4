"""What the plugin takes in SGLang and what it leaves, the line that says so, and its warm-up."""

import dataclasses
import importlib
import importlib.metadata
from unittest import mock

import pytest
from sglang_host import srt
from sglang_models import FP8, NVFP4, config

import sm12x_gemm
from sm12x_gemm import testing
from sm12x_gemm.base.environment import environment
from sm12x_gemm.clients import seams
from sm12x_gemm.clients.kernels import NOT_CACHED
from sm12x_gemm.clients.sglang import attention, hooks, plugin
from sm12x_gemm.clients.sglang.model import ARCHITECTURES, setting
from sm12x_gemm.core import build, runtime
from sm12x_gemm.testing import FORMATS, logits_cases

TAKEN = {
    "DeepseekV3": "moe, linear",
    "DeepseekV32": "moe, linear, attention",
    "DeepseekV4": "moe, linear, mhc",
    "GlmMoeDsa": "moe, linear",
    "Llama": "linear",
    "Qwen2": "linear",
    "Qwen3": "linear",
    "Qwen3Moe": "moe, linear",
    "Qwen3_5": "linear",
    "Qwen3_5Moe": "moe, linear",
}
PER_TOKEN = "SGLANG_FLASHINFER_NVFP4_PER_TOKEN_ACTIVATION"


def changed(engine):
    """The parts whose layers or settings are no longer as SGLang made them."""
    methods = [layer.quant_method for layer in engine.model.modules() if getattr(layer, "quant_method", None)]
    functions = [getattr(method, "w8a8_block_fp8_linear", None) for method in methods]
    found = {
        "moe": any(method.apply.__module__.endswith("clients.sglang.experts") for method in methods),
        "linear": any(getattr(each, "func", each).__module__.endswith("sglang.linear") for each in functions if each),
        "attention": any("attention" in target and "topk" not in target for target in seams.live),
        "mhc": any("hc_pre" in vars(layer) for layer in engine.model.modules()),
    }
    return ", ".join(part for part, is_changed in found.items() if is_changed)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_installing_is_enough_on_sm12x(engine, setenv, architecture):
    setenv(TAKEOVER=None)
    engine.build(config(name := architecture.partition("For")[0]))
    assert f" runs {TAKEN[name]}." in engine.line and changed(engine) == TAKEN[name] and not engine.warned


@pytest.mark.parametrize(
    ("arguments", "reason", "rest"),
    [
        ({"moe_runner_backend": "triton"}, "moe (--moe-runner-backend is triton)", "linear, attention"),
        ({"fp8_gemm_runner_backend": "triton"}, "linear (--fp8-gemm-backend is triton)", "moe, attention"),
        ({"dsa_decode_backend": "trtllm"}, "attention (--dsa-decode-backend is trtllm)", "moe, linear"),
        ({"dsa_topk_backend": "torch"}, "topk (--dsa-topk-backend is torch)", "moe, linear, attention"),
        ({"disaggregation_mode": "decode"}, "attention (not tested with --disaggregation-mode decode)", "moe, linear"),
        ({"load_format": "sharded_state"}, ": not tested with --load-format sharded_state.", ""),
        ({"cpu_offload_gb": 4}, ": not tested with --cpu-offload-gb 4.", ""),
        ({"enable_lora": True}, ": not tested with --enable-lora.", ""),
    ],
)
def test_server_arguments_that_keep_a_part_with_sglang(engine, arguments, reason, rest):
    engine.build(config("DeepseekV32"), **arguments)
    assert reason in engine.line and changed(engine) == rest and not engine.warned
    assert (setting("dsa_prefill_backend") == attention.BACKEND) == ("attention" in rest)


@pytest.mark.parametrize(
    ("model", "card", "variables", "reason", "rest"),
    [
        (config("DeepseekV4"), "gb10", {"SM12X_GEMM_DISABLE": " MoE, mHC"}, "moe, mhc (SM12X_GEMM_DISABLE", "linear"),
        (config("DeepseekV4"), "gb10", {"SGLANG_OPT_DEEPGEMM_HC_PRENORM": "1"}, "mhc (SGLANG_OPT_DEE", "moe, linear"),
        (config("GlmMoeDsa"), "gb10", {}, "attention (SGLang has a kernel for it", "moe, linear"),
        (config("DeepseekV32"), "h100", {}, "attention (SGLang has a kernel for it", "moe, linear"),
        (config("Qwen3Moe"), "h100", {"SM12X_GEMM_TAKEOVER": ""}, "on Hopper the parts need", ""),
        (config("Mixtral"), "gb10", {}, "moe, linear (not tested with MixtralForCausalLM)", ""),
        (config("Qwen3Moe", FP8 | {"weight_block_size": [128, 64]}), "gb10", {}, "are in blocks of 128 x 64", ""),
        (config("Qwen3Moe", None, moe_intermediate_size=40), "gb10", {}, "multiples of 32", ""),
    ],
)
def test_models_and_variables_that_keep_a_part_with_sglang(engine, monkeypatch, model, card, variables, reason, rest):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    engine.build(model, card)
    assert reason in engine.line and changed(engine) == rest and not engine.warned


def test_the_line_tells_which_layers_a_flag_costs(engine):
    engine.build(config("Qwen3Moe"), fp8_gemm_runner_backend="triton")
    assert "Setting --fp8-gemm-backend costs these layers: qkv_proj, o_proj." in engine.line


@pytest.mark.parametrize(
    ("model", "arguments", "variable", "said"),
    [
        (config("DeepseekV4"), {"flashinfer_mxfp4_moe_precision": "fp8"}, "", "moe (--flashinfer-mxfp4-moe-precision"),
        (config("Qwen3Moe", NVFP4), {"card": "h100"}, PER_TOKEN, f"moe ({PER_TOKEN} asks for an activation format)"),
    ],
)
def test_a_format_of_tokens_that_the_user_asks_for_leaves_the_experts(
    engine, monkeypatch, model, arguments, variable, said
):
    if variable:
        monkeypatch.setenv(variable, "1")
    srt("layers.moe.moe_runner.marlin")  # a server has imported it by now, which registers the runner for Hopper
    engine.build(model, **arguments)
    assert said in engine.line and "moe" not in changed(engine) and not engine.warned


@pytest.mark.parametrize(
    ("variables", "is_on"),
    [
        ({}, True),
        ({"SM12X_GEMM_PDL": "0"}, False),
        ({"SGLANG_DEEPGEMM_PDL": "0"}, False),
        ({"SM12X_GEMM_DISABLE": "all"}, False),
    ],
)
def test_pdl_is_on_once_a_part_is_taken_unless_the_user_turned_it_off(engine, monkeypatch, variables, is_on):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    engine.build(config("Qwen3Moe", NVFP4))
    assert sm12x_gemm.get_pdl() is is_on


def test_flashmla_keeps_many_heads_on_hopper(engine):
    engine.ask_for_takeover()
    engine.build(config("DeepseekV32", num_attention_heads=64, num_key_value_heads=64), "h100")
    assert "attention (FlashMLA is faster with 64 heads)" in engine.line and changed(engine) == "moe, linear"


def test_parts_whose_kernels_may_not_be_compiled_stay(engine, monkeypatch):
    monkeypatch.setattr(runtime.Runtime, "load_all", mock.Mock(side_effect=build.CacheMissError))
    engine.build(config("DeepseekV32"), "h100")
    assert f"moe, linear, bf16_linear ({NOT_CACHED})" in engine.line and not changed(engine)


def test_experts_with_an_option_of_a_later_sglang_stay(engine, monkeypatch):
    layers = srt("layers.moe.fused_moe_triton.layer")
    later = dataclasses.make_dataclass("Later", [("shift", float, 0.0)], bases=(layers.MoeRunnerConfig,))
    monkeypatch.setattr(layers, "MoeRunnerConfig", lambda **fields: later(**fields, shift=0.5))
    engine.build(config("Qwen3Moe"))
    assert "moe (not tested with experts whose shift is 0.5)" in engine.line and changed(engine) == "linear"


@pytest.mark.parametrize("how", ["changed", "missing"])
def test_a_seam_that_is_not_as_it_was_costs_only_its_part(engine, monkeypatch, how):
    kernels, name = importlib.import_module(attention.SM120), "_validate_flashinfer_sparse_mla_backend"
    if how == "missing":
        monkeypatch.delattr(kernels, name)
    else:
        monkeypatch.setattr(kernels, name, lambda model_arch, more: True)
    engine.build(config("DeepseekV32"))
    assert engine.warned and (name if how == "missing" else "takes (model_arch, more)") in engine.line
    assert changed(engine) == "moe, linear" and setting("dsa_decode_backend") == "trtllm"


def test_a_function_that_another_plugin_has_hooked_is_noticed(engine, monkeypatch):
    target = "sglang.srt.utils.common.ceil_div"
    registry = srt("plugins.hook_registry").HookRegistry
    monkeypatch.setattr(registry, "_patched", registry._patched | {target})
    monkeypatch.setitem(registry._hooks, target, [])
    with pytest.raises(seams.ChangedSeamError, match="did not apply the hook"):
        hooks.hook(seams.Seam("{}:{}".format(*target.rsplit(".", 1)), "x, y", print))


def test_another_release_of_sglang_keeps_its_layers(engine, monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.1.0" if name == "sglang" else version(name))
    engine.build(config("Qwen3Moe"))
    assert engine.warned and "written for SGLang 1.0, and this is 1.1.0" in engine.line and not changed(engine)


@pytest.mark.parametrize(
    ("variable", "value", "text"),
    [("TAKEOVER", "Off", "SM12X_GEMM_TAKEOVER is 0"), ("DISABLE", "experts", "DISABLE='experts' is not valid")],
)
def test_a_plugin_that_is_off_or_set_wrongly_hooks_nothing(engine, monkeypatch, caplog, variable, value, text):
    monkeypatch.setenv(f"SM12X_GEMM_{variable}", value)
    environment.cache_clear()
    monkeypatch.setattr(seams, "live", {})
    plugin.register()
    assert text in caplog.text and not seams.live


def test_the_first_calls_to_deep_gemm_load_all_that_serving_needs(engine, kernels, device):
    wrapper, deep_gemm = srt("layers.deep_gemm_wrapper.entrypoint"), importlib.import_module("deep_gemm")
    engine.build(config("Mixtral"))
    engine.patch(wrapper, deep_gemm=deep_gemm, _ensure_cuda=lambda pair: pair)
    # No kernel need run for this, and SGLang's own warm-up would fail for want of a GPU.
    launched = set()
    engine.patch(runtime.Runtime, launcher=lambda self, plan, grid: lambda *arguments: launched.add(plan))
    packed = FORMATS["packed"]

    def dense(rows):
        case = testing.dense(rows, 256, 512, device, packed)
        wrapper.gemm_nt_f8f8bf16(case.a, case.b, case.d)

    dense(1)
    case = testing.masked([3, 0, 9], 16, 256, 512, device, packed)
    wrapper.grouped_gemm_nt_f8f8bf16_masked(case.a, case.b, case.d, *case.after)
    logits_cases.paged([70], device).run()
    at_start = kernels()

    dense(700)
    case = testing.contiguous([300, 0, 9], 256, 512, device, packed)
    wrapper.grouped_gemm_nt_f8f8bf16_contig(case.a, case.b, case.d, *case.after)
    assert case.d[~case.live_rows()].isnan().all()  # the plugin spares the launch that zeroes padding
    logits_cases.ragged([0], [70], 70, device).run()
    assert launched <= kernels() == at_start and len(launched) > 4
