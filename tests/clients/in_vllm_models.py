"""Experts and linear layers of models that vLLM 0.35 builds and loads, and which of them the plugin takes."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
import vllm_models
from vllm_checkpoints import LAYER, qwen3
from vllm_host import CARDS, envs, error
from vllm_layers import tokens, warm_up
from vllm_models import QWEN3, configs, load, loaded_plans  # noqa: F401

# isort: split
import vllm
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator

from sm12x_gemm import cli, reference, testing
from sm12x_gemm.base.environment import environment
from sm12x_gemm.clients import parts, vllm_hooks, vllm_imports, vllm_linear
from sm12x_gemm.core import build, runtime

# ruff: noqa: F811

ALL = "runs moe, linear, bf16_linear."
ON_HOPPER = {"card": "9.0", "variables": {"SM12X_GEMM_TAKEOVER": "1"}}


def routed(loaded, x, ids, weights):
    """The whole MoE block, with this routing in place of vLLM's compiled top-k."""
    block = loaded.model.model.layers[0].mlp
    block.experts.router._compute_routing = lambda *args, **kwargs: (weights.to(x.device), ids.to(x.device))
    with set_forward_context(None, loaded.config, num_tokens=len(x)):
        return block(x).cpu()


def routing(count):
    """The last token is padding, if there are several."""
    weights, ids = torch.rand(count, 4, generator=torch.manual_seed(count)).topk(2)
    ids[max(1, count - 1) :] = -1
    return ids.int(), weights


def exact_experts(exact, x, ids, weights, experts=range(4), columns=slice(None), limit=torch.inf):
    x, total = x.cpu().double(), 0
    for expert in experts:
        gate, up, down = (exact[f"mlp.experts.{expert}.{part}_proj"] for part in ("gate", "up", "down"))
        hidden = torch.nn.functional.silu((x @ gate.T).clamp(max=limit)) * (x @ up.T).clamp(-limit, limit)
        total += (weights * (ids == expert)).sum(-1, keepdim=True) * (hidden[:, columns] @ down[:, columns].T)
    return total


def experts_error(loaded, exact, count, **share):
    x, choice = tokens(count, 256, loaded.device), routing(count)
    return error(routed(loaded, x, *choice), exact_experts(exact, x, *choice, **share))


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
    assert "runs moe, linear. Left to vLLM: bf16_linear (batch invariance is on)" in loaded.line


def test_the_experts_limit_is_kept(load):
    fields, checkpoint, exact = qwen3("mxfp4")
    loaded = load(fields, checkpoint)
    loaded.model.model.layers[0].mlp.experts.routed_experts.swiglu_limit = 0.5
    assert experts_error(loaded, exact, 3, limit=0.5) < 5e-3


def exact_qkv(exact, x, form):
    x = reference.linear_input(x.cpu(), torch.ones(1), form == "fp8" and len(x) > 16)
    return x @ torch.cat([exact[f"self_attn.{part}_proj"] for part in "qkv"]).T


@pytest.mark.parametrize(
    ("form", "launched"), [("fp8", {3: 1, 20: 2}), ("nvfp4-a16", {3: 1, 20: 1}), ("bf16", {3: 1, 20: 0})]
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


@pytest.mark.parametrize("form", ["fp8", "nvfp4-a16"])
def test_reloaded_weights_are_used_where_the_old_ones_were(load, form):
    loaded, (_, checkpoint, exact) = load(*qwen3(form)[:2]), qwen3(form, seed=1)
    addresses = [parameter.data_ptr() for parameter in loaded.model.parameters()]
    assert experts_error(loaded, exact, 3) > 0.5
    reload_weights_from_iterator(loaded.config, loaded.model, iter(checkpoint.items()), True)
    assert experts_error(loaded, exact, 3) < 5e-3
    result, _ = loaded.model.model.layers[0].self_attn.qkv_proj(x := tokens(3, 256, loaded.device))
    assert error(result.cpu(), exact_qkv(exact, x, form)) < 3e-3
    assert sorted(parameter.data_ptr() for parameter in loaded.model.parameters()) == sorted(addresses)


def test_nothing_more_is_built_after_loading(load, loaded_plans, launches):
    """Neither by vLLM's warm-up, nor for the layouts that layers on DeepGEMM's calls would send."""
    fields, checkpoint, exact = qwen3("fp8")
    loaded = load(fields, checkpoint, variables={"VLLM_DEEP_GEMM_WARMUP": "relax"})
    ready, loaded.layer = set(loaded_plans), loaded.model
    warm_up([loaded], 64)
    assert not launches
    loaded.model.model.layers[0].self_attn.qkv_proj(tokens(3, 256, loaded.device))
    assert experts_error(loaded, exact, 3) < 5e-3 and loaded_plans == ready


def owners(loaded):
    layer = loaded.model.model.layers[0]
    ours = {
        "moe": layer.mlp.experts.routed_experts.quant_method.moe_kernel is None,
        "linear": isinstance(layer.self_attn.qkv_proj.quant_method.fp8_linear, vllm_linear.Kernel),
        "bf16_linear": layer.mlp.gate.quant_method._gemm_impl is vllm_linear.bf16_gemm,
    }
    return " ".join(part for part, is_ours in ours.items() if is_ours)


def kernels(**named):
    return {"kernel_config": configs.KernelConfig(**named)}


@pytest.mark.parametrize(
    ("options", "ours", "said"),
    [
        ({}, "moe linear bf16_linear", ALL),
        ({"variables": {"SM12X_GEMM_DISABLE": "MoE, bf16-linear"}}, "linear", "moe, bf16_linear (SM12X_GEMM_DISABLE"),
        (kernels(moe_backend="triton"), "linear bf16_linear", "moe (--moe-backend is triton)"),
        (kernels(linear_backend="triton"), "moe", "linear, bf16_linear (--linear-backend is triton)"),
        (kernels(linear_backend_per_quant={"fp8_block_w8a8": "triton"}), "moe bf16_linear", "w8a8 is triton)"),
        ({"variables": {"VLLM_MOE_USE_DEEP_GEMM": "0"}}, "linear bf16_linear", "moe (VLLM_MOE_USE_DEEP_GEMM is 0)"),
        ({"variables": {"VLLM_USE_DEEP_GEMM": "0"}}, "", "(VLLM_USE_DEEP_GEMM is 0)"),
        ({"variables": {"VLLM_USE_DEEP_GEMM_E8M0": "1"}}, "bf16_linear", "moe, linear (VLLM_USE_DEEP_GEMM_E8M0 is 1)"),
        ({"lora_config": configs.LoRAConfig()}, "", "(LoRA is on)"),
        ({"card": "9.0"}, "", "as this GPU needs SM12X_GEMM_TAKEOVER=1"),
    ],
)
def test_settings_leave_parts_to_vllm(load, options, ours, said):
    loaded = load(QWEN3, **options)
    assert loaded.line.startswith("INFO") and said in loaded.line
    assert owners(loaded) == ours


def test_another_release_keeps_its_layers(load, monkeypatch):
    monkeypatch.setattr(vllm, "__version_tuple__", (0, 37, 0))
    loaded = load(QWEN3)
    assert "the parts need vLLM 0.35 or 0.36" in loaded.line and not owners(loaded)


def test_an_untested_model_keeps_its_layers(load, monkeypatch):
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeSparseMoeBlock

    monkeypatch.setattr(Qwen3MoeSparseMoeBlock, "__module__", "vllm.models.novel.nvidia.model")
    loaded = load(QWEN3)
    assert "(vllm.models.novel has not been tested)" in loaded.line and not owners(loaded)


def test_a_missing_name_costs_only_its_part(load, monkeypatch):
    monkeypatch.delattr(vllm_linear, "Fp8Kernel")
    loaded = load(QWEN3)
    assert loaded.line.startswith("WARNING") and "linear (it could not be set up: NameError" in loaded.line
    assert owners(loaded) == "moe bf16_linear"


def test_a_member_that_is_gone_is_not_added():
    selector = SimpleNamespace(forward="vLLM's")
    with pytest.raises(AttributeError, match="forward_prefill"):
        vllm_hooks.replace(selector, forward="ours", forward_prefill="ours")
    assert vars(selector) == {"forward": "vLLM's"}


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
    vllm_imports.when_imported("comes_later", lambda module: seen.append(module.value))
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
    assert vllm_linear.take_bf16(layer) == "the layer has kernels of its own"


def test_parts_that_are_not_cached_stay_with_vllm(load, only_from_the_cache):
    loaded = load(QWEN3, variables={"SM12X_GEMM_NO_COMPILE": "1"})
    assert loaded.line.startswith("WARNING") and f"moe, linear, bf16_linear ({parts.NOT_CACHED})" in loaded.line
    assert not owners(loaded)


@pytest.mark.parametrize(
    ("name", "ranks", "said"),
    [
        ("QWEN3", 2, "moe, linear, bf16_linear"),
        ("nvfp4-a16", 1, "moe, linear, bf16_linear"),
        ("QWEN36", 1, "moe, linear, bf16_linear"),
        ("V32", 1, "moe, linear, bf16_linear, attention, topk"),
        ("GLM", 1, "moe, linear, bf16_linear, attention, topk"),
        ("V4", 1, "moe, linear, bf16_linear, attention, topk, mhc"),
    ],
)
def test_prewarm_builds_all_that_a_model_loads(load, only_from_the_cache, monkeypatch, tmp_path, name, ranks, said):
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
