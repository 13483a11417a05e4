"""Experts and linear layers of models that vLLM builds and loads, and which of them the plugin takes."""

import json
import re
import sys

import pytest
import torch
import vllm_models
from calls import on_gpu
from vllm_checkpoints import LAYER, qwen3
from vllm_checks import exact_qkv, experts_error, owners, qkv_error, routed, routing
from vllm_dry_runs import forked, spawned  # noqa: F401
from vllm_host import CARDS, envs, error
from vllm_layers import tokens, warm_up
from vllm_models import NIGHTLY, QWEN3, configs, load, untested, without_repacking  # noqa: F401

# isort: split
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator

import sm12x_gemm
from sm12x_gemm import cli, testing
from sm12x_gemm.base.environment import environment
from sm12x_gemm.clients.kernels import NOT_CACHED
from sm12x_gemm.clients.vllm import bf16_linear, imports
from sm12x_gemm.core import build, runtime

# ruff: noqa: F811

ALL = "runs moe, linear, bf16_linear, expert_block."
ON_HOPPER = {"card": "9.0", "variables": {"SM12X_GEMM_TAKEOVER": "1"}}


@pytest.mark.parametrize(
    ("form", "count", "where"),
    [
        ("fp8", 3, {}),
        ("fp8", 20, {}),
        ("fp8", 3, ON_HOPPER),
        ("nvfp4", 3, {}),
        ("nvfp4-a16", 3, {}),
        ("mxfp4", 3, {}),
        ("bf16", 3, {}),
    ],
)
def test_experts(load, loaded_plans, launches, form, count, where, record_property):
    fields, checkpoint, exact = qwen3(form)
    loaded = load(fields, checkpoint, **where)
    assert "runs moe" in loaded.line and not launches
    record_property("error", relative := experts_error(loaded, exact, count))
    assert relative < 5e-3
    assert sum("moe" in plan.template for plan in launches) == (2 if count <= 16 else 4)
    assert set(launches) <= loaded_plans


@pytest.mark.parametrize(("form", "tokens_type"), [("fp8", "e4m3"), ("nvfp4", "e2m1"), ("nvfp4-a16", None)])
def test_a_long_prefill_has_the_tokens_that_the_checkpoint_declares(load, loaded_plans, launches, form, tokens_type):
    fields, checkpoint, exact = qwen3(form)
    relative = experts_error(load(fields, checkpoint), exact, 170)
    assert {plan.tokens and plan.tokens.type for plan in launches if plan.kernel == "moe_tile"} == {tokens_type}
    assert relative < {"e4m3": 0.06, "e2m1": 0.25, None: 5e-3}[tokens_type] and set(launches) <= loaded_plans


@pytest.mark.parametrize(
    ("ep", "share"), [(False, {"columns": slice(64, None)}), (True, {"experts": (2, 3)})], ids=["tp", "ep"]
)
def test_a_rank_gives_its_share_of_the_experts(load, ep, share):
    """Split by columns, a rank has half a block of scales."""
    fields, checkpoint, exact = qwen3("fp8")
    loaded = load(fields, checkpoint, ranks=2, ep=ep)
    assert loaded.line.endswith(ALL)
    assert experts_error(loaded, exact, 3, **share) < 5e-3


def test_batch_invariance(load):
    loaded = load(*qwen3("fp8")[:2], variables={"VLLM_BATCH_INVARIANT": "1"})
    layer, x, (ids, weights) = loaded.model.model.layers[0], tokens(20, 256, loaded.device), routing(20)
    layer.mlp.experts.gate = None  # vLLM's own invariant kernel asks the GPU for its size
    assert testing.same_bits(routed(loaded, x, ids, weights)[:3], routed(loaded, x[:3], ids[:3], weights[:3]))
    assert testing.same_bits(layer.self_attn.o_proj(x)[0][:3], layer.self_attn.o_proj(x[:3])[0])
    assert "runs moe, linear. Left to vLLM: bf16_linear, expert_block (batch invariance is on)" in loaded.line


def test_the_experts_limit_is_kept(load):
    fields, checkpoint, exact = qwen3("mxfp4")
    loaded = load(fields, checkpoint)
    loaded.model.model.layers[0].mlp.experts.routed_experts.swiglu_limit = 0.5
    assert experts_error(loaded, exact, 3, limit=0.5) < 5e-3


@pytest.mark.parametrize(
    ("form", "launched"), [("fp8", {3: 1, 90: 2}), ("nvfp4-a16", {3: 1, 90: 1}), ("bf16", {3: 1, 20: 0})]
)
def test_linear_layers(load, loaded_plans, launches, form, launched, record_property):
    """vLLM compiles a model once, and runs that graph for every number of rows."""
    fields, checkpoint, exact = qwen3(form, attention_bias=True)
    loaded, graphs = load(fields, checkpoint), []
    layer = loaded.model.model.layers[0].self_attn.qkv_proj
    bias = torch.cat([checkpoint[f"{LAYER}self_attn.{part}_proj.bias"] for part in "qkv"])
    torch.compiler.reset()
    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for count, number in launched.items():
        launches.clear()
        result, _ = layer(x := tokens(count, 256, loaded.device))
        assert len(launches) == number and set(launches) <= loaded_plans
        record_property(f"error at {count}", relative := error(result.cpu(), exact_qkv(exact, x, form) + bias))
        assert relative < 3e-3
        assert testing.same_bits(compiled(x)[0], result)
    assert len(graphs) == 1


def test_an_nvfp4_output_layer(load):
    fields, checkpoint, exact = qwen3("nvfp4-a16")
    loaded = load(fields, checkpoint)
    x = tokens(3, 256, loaded.device)
    assert error(loaded.model.compute_logits(x).cpu(), x.cpu().double() @ exact["lm_head"].T) < 3e-3


def test_a_dense_mlp(load, launches):
    """CUTLASS, which vLLM has chosen, would have the SiLU quantise the tokens for the second layer."""
    fields, checkpoint, exact = qwen3("fp8", architectures=["Qwen3ForCausalLM"], model_type="qwen3")
    loaded = load(fields, checkpoint, variables={"VLLM_USE_DEEP_GEMM": "0"})
    x = tokens(3, 256, loaded.device)
    gate, up, down = (exact[f"mlp.{part}_proj"].T for part in ("gate", "up", "down"))
    hidden = torch.nn.functional.silu(x.cpu().double() @ gate) * (x.cpu().double() @ up)
    assert error(loaded.model.model.layers[0].mlp(x).cpu(), hidden @ down) < 8e-3 and len(launches) == 2


@pytest.mark.parametrize(("form", "where"), [("nvfp4-a16", {}), ("nvfp4", ON_HOPPER)])
def test_each_part_of_a_fused_nvfp4_weight_keeps_its_global_scale(load, form, where):
    fields, checkpoint, exact = qwen3(form)
    q, k = (checkpoint[f"{LAYER}self_attn.{part}_proj.weight_scale_2"] for part in "qk")
    assert k > 1.3 * q and qkv_error(load(fields, checkpoint, **where), exact) < 3e-3


@pytest.mark.parametrize(("form", "mode"), [("fp8", "direct"), ("nvfp4-a16", "direct"), ("nvfp4-a16", "layerwise")])
def test_reloaded_weights_are_used_where_the_old_ones_were(load, form, mode):
    loaded, (_, checkpoint, exact) = load(*qwen3(form)[:2], variables={"VLLM_RELOAD_MODE": mode}), qwen3(form, seed=1)
    addresses = [parameter.data_ptr() for parameter in loaded.model.parameters()]
    assert experts_error(loaded, exact, 3) > 0.5
    reload_weights_from_iterator(loaded.config, loaded.model, iter(checkpoint.items()), True)
    assert experts_error(loaded, exact, 3) < 5e-3 and qkv_error(loaded, exact) < 3e-3
    assert sorted(parameter.data_ptr() for parameter in loaded.model.parameters()) == sorted(addresses)


@pytest.mark.parametrize(
    ("form", "name", "where"),
    [
        ("nvfp4-a16", "self_attn.o_proj.weight_scale_2", {}),
        ("nvfp4-a16", "self_attn.k_proj.weight_scale_2", {}),
        ("nvfp4-a16", "self_attn.v_proj.weight_scale", {}),
        ("nvfp4-a16", "self_attn.q_proj.weight", {}),
        ("nvfp4", "mlp.experts.2.up_proj.weight_scale_2", {}),
        ("nvfp4", "mlp.experts.3.down_proj.weight_scale_2", {"ranks": 2, "ep": True}),
        ("fp8", "mlp.experts.1.gate_proj.weight_scale_inv", {"ranks": 2}),
        ("fp8", "self_attn.k_proj.weight_scale_inv", {}),
        ("fp8", "self_attn.v_proj.bias", {}),
        ("fp8", "mlp.gate.weight", {}),
        ("mxfp4", "mlp.experts.0.down_proj.weight_scale", {}),
        ("bf16", "mlp.experts.3.up_proj.weight", {}),
    ],
)
def test_a_tensor_that_the_checkpoint_lacks_stops_the_load(load, form, name, where):
    fields, checkpoint, _ = qwen3(form, attention_bias=True)
    del checkpoint[LAYER + name]
    with pytest.raises(ValueError, match=re.escape(f"the checkpoint lacks {LAYER}{name}, so")):
        load(fields, checkpoint, **where)


def test_another_ranks_expert_may_be_absent(load):
    fields, checkpoint, exact = qwen3("nvfp4")
    checkpoint = {name: tensor for name, tensor in checkpoint.items() if ".experts.0." not in name}
    assert experts_error(load(fields, checkpoint, ranks=2, ep=True), exact, 3, experts=(2, 3)) < 5e-3


@pytest.mark.parametrize(
    ("variables", "chosen", "is_on"),
    [
        ({}, None, True),
        ({"SM12X_GEMM_PDL": "off"}, None, False),
        ({}, False, False),
        ({"SM12X_GEMM_DISABLE": "all"}, None, False),
    ],
)
def test_pdl_is_on_once_a_part_is_taken_unless_the_user_turned_it_off(load, variables, chosen, is_on):
    if chosen is not None:
        sm12x_gemm.set_pdl(chosen)
    # vLLM turns it on itself as it sets DeepGEMM up.
    load(qwen3("bf16")[0], variables=variables | {"VLLM_USE_DEEP_GEMM": "0"})
    assert sm12x_gemm.get_pdl() is is_on


STRICT, FP4_TOKENS = {"variables": {"VLLM_STRICT_QUANT_SCHEME": "1"}}, {"activation": "mxfp8"}


@pytest.mark.parametrize(
    ("form", "options", "ours", "said"),
    [
        ("fp8", STRICT, "bf16_linear", "moe, linear (VLLM_STRICT_QUANT_SCHEME is 1"),
        ("nvfp4", STRICT, "bf16_linear", "moe, linear (VLLM_STRICT_QUANT_SCHEME is 1"),
        ("nvfp4-a16", STRICT, "moe linear bf16_linear", ALL),
        ("mxfp4", {"asks": {"moe": FP4_TOKENS}}, "linear bf16_linear", "moe (--quantization-config asks for an"),
        ("mxfp4", {"asks": {"targets": {"*.experts": FP4_TOKENS}}}, "linear bf16_linear", "moe (--quantization-con"),
        ("fp8", {"asks": {"linear": {"activation": "fp8_per_token"}}}, "moe bf16_linear", "linear (--quantization-con"),
        ("mxfp4", {"variables": {"VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "int8"}'}}, "bf16_linear", "HUMMING"),
    ],
)
def test_a_format_of_tokens_that_the_user_insists_on_leaves_the_layer(
    load, without_repacking, form, options, ours, said
):
    loaded = load(qwen3(form)[0], **options)
    assert loaded.line.startswith("INFO") and said in loaded.line and owners(loaded) == ours


def test_a_user_may_ask_for_16_bit_tokens(load):
    fields, checkpoint, exact = qwen3("fp8")
    loaded = load(fields, checkpoint, asks={"linear": {"activation": None}})
    result, _ = loaded.model.model.layers[0].self_attn.qkv_proj(x := tokens(20, 256, loaded.device))
    assert error(result.cpu(), exact_qkv(exact, x, None)) < 3e-3


def test_nothing_more_is_built_after_loading(load, loaded_plans, launches):
    """Neither by vLLM's warm-up, nor for the layouts that layers on DeepGEMM's calls would send."""
    fields, checkpoint, exact = qwen3("fp8")
    loaded = load(fields, checkpoint, variables={"VLLM_DEEP_GEMM_WARMUP": "relax"})
    ready, loaded.layer = set(loaded_plans), loaded.model
    warm_up([loaded], 64)
    assert not launches
    loaded.model.model.layers[0].self_attn.qkv_proj(tokens(3, 256, loaded.device))
    assert experts_error(loaded, exact, 3) < 5e-3 and loaded_plans == ready


def kernels(**named):
    return {"kernel_config": configs.KernelConfig(**named)}


@pytest.mark.parametrize(
    ("options", "ours", "said"),
    [
        ({}, "moe linear bf16_linear", ALL),
        ({"variables": {"SM12X_GEMM_DISABLE": "MoE, bf16-linear"}}, "linear", "moe, bf16_linear (SM12X_GEMM_DISABLE"),
        (
            kernels(moe_backend="triton"),
            "linear bf16_linear",
            "moe (--moe-backend is triton). Setting --moe-backend costs these layers: experts.",
        ),
        (
            kernels(linear_backend="triton"),
            "moe",
            "is triton). Setting --linear-backend costs these layers: qkv_proj, o_proj, gate, lm_head.",
        ),
        (kernels(linear_backend_per_quant={"fp8_block_w8a8": "triton"}), "moe bf16_linear", "w8a8 is triton)"),
        (kernels(linear_backend_per_quant={"nvfp4_w4a16": "marlin"}), "moe linear bf16_linear", ALL),
        (
            {"variables": {"VLLM_MOE_USE_DEEP_GEMM": "0"}},
            "linear bf16_linear",
            "_DEEP_GEMM costs these layers: experts",
        ),
        ({"variables": {"VLLM_USE_DEEP_GEMM": "0"}}, "moe linear bf16_linear", ALL),
        ({"variables": {"VLLM_USE_DEEP_GEMM": "0", "VLLM_USE_DEEP_GEMM_E8M0": "1"}}, "moe linear bf16_linear", ALL),
        ({"variables": {"VLLM_USE_DEEP_GEMM_E8M0": "1"}}, "bf16_linear", "moe, linear (VLLM_USE_DEEP_GEMM_E8M0 is 1)"),
        ({"lora_config": configs.LoRAConfig()}, "linear bf16_linear", "moe (LoRA is on)"),
        ({"card": "9.0"}, "", "as this GPU needs SM12X_GEMM_TAKEOVER=1"),
    ],
)
def test_settings_leave_parts_to_vllm(load, options, ours, said):
    loaded = load(QWEN3, **options)
    assert loaded.line.startswith("INFO") and said in loaded.line
    assert owners(loaded) == ours


def test_an_old_release_keeps_its_layers(load, monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.34.0")
    loaded = load(QWEN3)
    assert "the parts need vLLM 0.35 or newer, and this is 0.34.0" in loaded.line and not owners(loaded)


def test_a_tested_release_runs_no_trial(load, launches):
    assert load(QWEN3).line.endswith(ALL) and not launches


@pytest.mark.parametrize(
    ("form", "where", "share"),
    [
        ("fp8", {"ranks": 2}, {"columns": slice(64, None)}),
        ("nvfp4", ON_HOPPER, {}),
        ("nvfp4-a16", {"ranks": 2, "ep": True}, {"experts": (2, 3)}),
        ("mxfp4", {}, {}),
        ("bf16", {}, {}),
    ],
)
def test_an_untested_release_gets_the_parts_after_their_trials(load, untested, launches, form, where, share):
    fields, checkpoint, exact = qwen3(form)
    loaded = load(fields, checkpoint, **where)
    assert loaded.line.startswith("INFO") and f"vLLM {NIGHTLY} is untested" in loaded.line and "Left" not in loaded.line
    assert sum("moe" in plan.template for plan in launches) == 2 < len(launches)
    assert set(loaded.config.compilation_config.static_forward_context.values()) <= set(loaded.model.modules())
    assert experts_error(loaded, exact, 3, **share) < 5e-3


def test_a_trial_disturbs_neither_the_random_numbers_nor_another_rank(load, monkeypatch):
    fields, checkpoint, _ = qwen3("fp8")
    monkeypatch.setattr("vllm.__version__", NIGHTLY)
    monkeypatch.setattr(vllm_models, "all_reduce", lambda x: pytest.fail("a trial used a collective"))
    before = torch.get_rng_state()
    assert ALL in load(fields, checkpoint, ranks=2).line and torch.equal(torch.get_rng_state(), before)


def test_a_setting_that_a_later_release_adds_costs_the_part_that_it_names(load, untested):
    @configs.config
    class Later(configs.KernelConfig):
        moe_token_format: str = "auto"
        linear_split: int = 0
        sampler_threads: int = 1

    loaded = load(QWEN3, kernel_config=Later(moe_token_format="fp4", sampler_threads=2))
    assert "moe (vllm.config.kernel.KernelConfig has an unknown option: moe_token_format is fp4)" in loaded.line
    assert loaded.line.startswith("WARNING") and owners(loaded) == "linear bf16_linear"


def test_a_tensor_that_a_later_release_adds_costs_its_part(load, untested, monkeypatch):
    from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod

    def create_more(method, layer, *arguments, create=Fp8LinearMethod.create_weights, **options):
        create(method, layer, *arguments, **options)
        layer.smoothing = torch.nn.Parameter(torch.ones(1), requires_grad=False)

    monkeypatch.setattr(Fp8LinearMethod, "create_weights", create_more)
    loaded = load(QWEN3)
    assert "Fp8LinearMethod has an unknown tensor: smoothing" in loaded.line and owners(loaded) == "moe bf16_linear"


@pytest.mark.parametrize(
    ("package", "said"),
    [("vllm.models.novel.nvidia.model", "vllm.models.novel has not been tested"), ("mine", "is not one")],
)
def test_of_a_model_that_has_not_been_read_only_the_bf16_layers_are_taken(load, monkeypatch, launches, package, said):
    monkeypatch.setattr("vllm.model_executor.models.qwen3_moe.Qwen3MoeForCausalLM.__module__", package)
    fields, checkpoint, exact = qwen3("fp8")
    loaded = load(fields, checkpoint)
    assert "runs bf16_linear. Left to vLLM: moe, linear (" in loaded.line and said in loaded.line
    gate, x = loaded.model.model.layers[0].mlp.gate, tokens(3, 256, loaded.device)
    assert error(gate(x)[0].cpu(), x.cpu().double() @ exact["mlp.gate"].T) < 3e-3 and len(launches) == 1
    gate.weight.data = gate.weight.T.contiguous().T  # as such a model's own code may do after loading
    assert error(gate(x)[0].cpu(), x.cpu().double() @ exact["mlp.gate"].T) < 3e-3


def test_parts_of_a_fused_fp8_weight_that_share_a_block_are_left(load):
    line = load(QWEN3 | {"head_dim": 48, "num_key_value_heads": 1}).line
    assert "runs moe, linear" in line and "two parts of a fused weight share a block of scales" in line


def test_a_missing_name_costs_only_its_part_in_a_tested_release_too(load, monkeypatch):
    monkeypatch.delattr("vllm.model_executor.layers.utils.cuda_unquantized_gemm")
    monkeypatch.setattr("vllm.model_executor.layers.linear.dispatch_unquantized_gemm", lambda backend: print)
    loaded = load(QWEN3)
    assert loaded.line.startswith("WARNING") and "utils.cuda_unquantized_gemm cannot be found" in loaded.line
    assert owners(loaded) == "moe linear"


def test_compiled_graphs_are_not_shared_between_choices(load):
    keys = set()
    for parts_off in ("none", "linear"):
        envs.environment_variables.pop("_SM12X_GEMM_LAYERS", None)
        load(QWEN3, variables={"SM12X_GEMM_DISABLE": parts_off})
        keys.add(str(envs.compile_factors()))
    assert len(keys) == 2


def test_the_loader_is_hooked_when_vllm_imports_it(monkeypatch, tmp_path):
    (tmp_path / "comes_later.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    seen, finders = [], sys.meta_path.copy()
    imports.when_imported("comes_later", lambda: seen.append(sys.modules["comes_later"].value))
    assert not seen
    __import__("comes_later")
    assert seen == [1] and sys.meta_path == finders


@pytest.fixture
def only_from_the_cache(monkeypatch):
    """A set of plans that stands for the cache. Loading any other fails as it does under SM12X_GEMM_NO_COMPILE."""
    cached = set()

    def load_all(self, plans):
        if not cached.issuperset(plans):
            raise build.CacheMissError

    monkeypatch.setattr(runtime.Runtime, "load_all", load_all)
    return cached


def test_the_first_projection_of_bf16_latent_attention_is_taken(load, launches):
    """GLM's NVFP4 checkpoints keep it in bf16, and its class has a kernel only for DeepSeek's shape."""
    loaded = load({name: value for name, value in vllm_models.GLM.items() if name != "quantization_config"})
    layer, x = loaded.model.model.layers[0].self_attn.fused_qkv_a_proj, tokens(3, 256, loaded.device)
    launches.clear()
    assert error(layer(x)[0], x.double() @ layer.weight.double().T) < 3e-3
    assert len(launches) == 1
    layer._use_min_latency_gemm = True
    assert not bf16_linear._calls_its_method(layer)


def test_parts_that_are_not_cached_stay_with_vllm(load, only_from_the_cache):
    loaded = load(QWEN3, variables={"SM12X_GEMM_NO_COMPILE": "1"})
    assert loaded.line.startswith("WARNING") and f"moe, linear, bf16_linear ({NOT_CACHED})" in loaded.line
    assert not owners(loaded)


@pytest.mark.filterwarnings("error:vLLM could not be asked")
@pytest.mark.parametrize(
    ("name", "ranks", "said"),
    [
        ("QWEN3", 2, "moe, linear, bf16_linear, expert_block"),
        on_gpu("nvfp4-a16", 1, "moe, linear, bf16_linear, expert_block"),
        ("QWEN36", 1, "moe, linear, bf16_linear, expert_block, fusion"),
        ("V32", 1, "moe, linear, bf16_linear, attention, topk, expert_block, fusion, mla"),
        on_gpu("GLM", 1, "moe, linear, bf16_linear, attention, topk, expert_block, fusion, mla"),
        ("V4", 1, "moe, linear, bf16_linear, attention, topk, mhc, expert_block, fusion"),
    ],
)
def test_prewarm_builds_all_that_a_model_and_its_trials_load(
    load, forked, untested, only_from_the_cache, launches, monkeypatch, tmp_path, name, ranks, said
):
    fields = getattr(vllm_models, name, None) or qwen3(name)[0]
    (tmp_path / "prewarm.json").write_text(json.dumps(fields))
    with monkeypatch.context() as patch:
        # Plans are noted where their sources would be rendered and compiled.
        patch.setattr("sm12x_gemm.core.plan.Plan.source", lambda plan, target: only_from_the_cache.add(plan))
        patch.setattr(build, "build_all", lambda sources, *_, **__: build.Counts(len(list(sources)), 0))
        cli.main(["prewarm", "--model", str(tmp_path / "prewarm.json"), "--tp", str(ranks), "--gpu", CARDS["12.0"]])
    loaded = load(fields, ranks=ranks, variables={"SM12X_GEMM_NO_COMPILE": "1", "VLLM_DEEP_GEMM_WARMUP": "relax"})
    assert environment().no_compile and loaded.line.startswith("INFO"), loaded.line
    ours = loaded.line.partition("runs ")[2].partition(".")[0]
    assert [part.split()[0] for part in ours.split(", ")] == said.split(", ")
    assert launches and only_from_the_cache.issuperset(launches)
