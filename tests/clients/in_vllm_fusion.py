"""Gates, norms and projections that share a call of `linear`, in vLLM's own forward passes."""

import pytest
import stand_ins
import torch
from vllm_host import error
from vllm_layers import tokens
from vllm_linear_formats import LAYER, dense
from vllm_models import QWEN36, V32, configs, load, untested  # noqa: F401

# isort: split
from vllm.forward_context import set_forward_context

from sm12x_gemm import testing
from sm12x_gemm.clients.vllm import fusion

# ruff: noqa: F811

# The backend for transformers imports this for images.
stand_ins.ABSENT += ("vllm.renderers.hf",)

QWEN35_DENSE = QWEN36 | {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text"}
GEMMA = {"architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text", "hidden_activation": "gelu_pytorch_tanh"}
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
APART = {"SM12X_GEMM_DISABLE": "fusion"}


def exact_mlp(exact, x, columns=slice(None)):
    gate, up, down = (exact[f"mlp.{part}_proj"] for part in ("gate", "up", "down"))
    x = x.cpu().double()
    return (torch.nn.functional.silu(x @ gate.T) * (x @ up.T))[..., columns] @ down[:, columns].T


@pytest.mark.parametrize(
    ("form", "many", "launched", "most"),
    [("fp8-blocks", 90, 4, 0.06), ("modelopt-fp8", 90, 0, 0.06), ("bf16", 17, 0, 8e-3)],
)
def test_an_mlp_has_no_launch_for_its_gate(load, loaded_plans, launches, monkeypatch, form, many, launched, most):
    """Beyond the crossing each product of ours has a quantiser. vLLM's kernels and cuBLAS are not counted."""
    fields, checkpoint, exact = dense(form)
    loaded, graphs = load(fields, checkpoint), []
    mlp, few, x = loaded.model.model.layers[0].mlp, tokens(3, 256, loaded.device), tokens(many, 256, loaded.device)
    with monkeypatch.context() as patch:
        patch.setattr(mlp.act_fn, "_forward_method", None)
        assert error(mlp(few).cpu(), exact_mlp(exact, few)) < 4e-3 and len(launches) == 2
    assert error(mlp(x).cpu(), exact_mlp(exact, x)) < most and len(launches) == 2 + launched
    assert set(launches) <= loaded_plans

    torch.compiler.reset()
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    compiled = torch.compile(lambda x: mlp(x), fullgraph=True, dynamic=True, backend=backend)
    assert all(testing.same_bits(compiled(each), mlp(each)) for each in (few, x)) and len(graphs) == 1


def test_the_ranks_results_are_added(load, monkeypatch):
    fields, checkpoint, exact = dense("fp8-blocks", width=256)
    monkeypatch.setattr("vllm_models.all_reduce", lambda x: 2 * x)
    loaded = load(fields, checkpoint, ranks=2)
    result = loaded.model.model.layers[0].mlp(x := tokens(3, 256, loaded.device))
    assert "fusion" in loaded.line and error(result.cpu(), 2 * exact_mlp(exact, x, slice(128, None))) < 4e-3


def test_an_mlp_of_the_backend_for_transformers(load, launches):
    fields, checkpoint, exact = dense("fp8-blocks")
    loaded = load(fields | LLAMA, {name: each for name, each in checkpoint.items() if "_norm" not in name})
    mlp, x = loaded.model.get_submodule(f"{LAYER}mlp"), tokens(3, 256, loaded.device)[None]
    assert type(mlp).__module__.startswith("transformers") and hasattr(mlp, "sm12x_mlp")
    assert error(mlp(x).cpu(), exact_mlp(exact, x)) < 4e-3 and len(launches) == 2


@pytest.mark.parametrize(
    ("fields", "path"),
    [(dense("fp8-blocks")[0] | GEMMA, "mlp"), (QWEN36, "mlp.shared_expert")],
    ids=["GELU", "a gate on the result"],
)
def test_other_mlps_give_what_their_own_code_does(load, fields, path):
    loaded = load(fields)
    mlp, x = loaded.model.get_submodule(LAYER + path), tokens(3, 256, loaded.device)
    result = mlp(x)
    mlp.act_fn._forward_method = mlp.act_fn.forward_native
    assert hasattr(mlp, "sm12x_mlp") and error(result, type(mlp).forward(mlp, x).double()) < 8e-3


def delta_net(qkv, b, a, out, layer_name):
    """In place of the recurrence, something that reads both projections."""
    out.copy_(qkv[:, -out[0].numel() :].reshape(out.shape) * b.sigmoid()[..., None] + a[..., None])


def through(loaded, rows, launches):
    """The first layer starts the residual, and the others add to it."""
    x, positions, residual = tokens(rows, 256, loaded.device), torch.arange(rows, device=loaded.device), None
    launches.clear()
    with set_forward_context(None, loaded.config, num_tokens=rows):
        for layer in loaded.model.model.layers:
            x, residual = layer(positions=positions, hidden_states=x, residual=residual)
    return torch.cat([x, residual]), len(launches)


@pytest.mark.parametrize("rows", [2, *(pytest.param(rows, marks=pytest.mark.gpu) for rows in (20, 300))])
def test_qwens_layers(load, untested, loaded_plans, launches, monkeypatch, rows):
    def start(variables):
        loaded = load(QWEN35_DENSE, variables=variables)
        net, attention = loaded.model.model.layers[0].linear_attn, loaded.model.model.layers[1].self_attn
        net.enable_fused_gdn_spec_decode, attention.attn.forward = False, lambda q, k, v: q + k + v
        monkeypatch.setattr(torch.ops.vllm, "qwen_gdn_attention_core", delta_net)
        return loaded

    loaded = start({})
    assert loaded.line.startswith("INFO") and "Left" not in loaded.line
    with monkeypatch.context() as patch:
        patch.setattr("vllm.models.qwen3_5.nvidia.model.gemma_add_rms_norm", None)
        result, count = through(loaded, rows, launches)
    assert set(launches) <= loaded_plans and (rows > 16 or count == 8)
    expected, _ = through(start(APART), rows, launches)
    assert error(result, expected.double()) < (0.015 if rows < 64 else 0.08)


class Stop(Exception):
    """Ends a forward pass where the attention would start."""


@pytest.mark.parametrize("skips_topk", [False, True])
def test_v32s_projections(load, loaded_plans, launches, monkeypatch, skips_topk):
    def projected(variables):
        loaded = load(V32, variables=variables)
        layer, x = loaded.model.model.layers[0], tokens(2, 256, loaded.device)
        layer.self_attn.skip_topk, seen = skips_topk, []

        def norm_and_rope(positions, q, weight, eps, kv, *others, **options):
            seen.append(kv)
            return q.contiguous()

        def stop(positions, q_rope, table, index_q, index_table, q, scale, index_weights, *others, **options):
            seen.extend(each.flatten(1) for each in (q_rope, index_q, index_weights) if each is not None)
            raise Stop

        monkeypatch.setattr("vllm.models.deepseek_v32.attention.fused_norm_rope", norm_and_rope)
        monkeypatch.setattr("vllm.models.deepseek_v32.attention.fused_q", stop)
        launches.clear()
        with set_forward_context(None, loaded.config, slot_mapping={}), pytest.raises(Stop):
            layer(torch.arange(2), x, x.flip(0))
        assert set(launches) <= loaded_plans
        return seen, len(launches)

    (results, count), (expected, plain_count) = projected({}), projected(APART)
    assert (count, plain_count, len(results)) == ((2, 2, 2) if skips_topk else (2, 4, 4))
    assert all(error(ours, theirs.double()) < 0.01 for ours, theirs in zip(results, expected, strict=True))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"lora_config": configs.LoRAConfig()}, "fusion (LoRA is on)"),
        ({"variables": {"VLLM_BATCH_INVARIANT": "1"}}, "fusion (batch invariance is on)"),
        ({}, f"fusion ({fusion.UNREAD})"),
    ],
)
def test_the_plain_parts_stay_where_no_fusion_may_attach(load, monkeypatch, options, said):
    def forward(self, x):
        return 2 * self.down_proj(self.act_fn(self.gate_up_proj(x)[0]))[0]

    if not options:
        monkeypatch.setattr("vllm.model_executor.models.qwen3.Qwen3MLP.forward", forward)
    fields, checkpoint, exact = dense("fp8-blocks")
    loaded = load(fields, checkpoint, **options)
    mlp, x = loaded.model.model.layers[0].mlp, tokens(3, 256, loaded.device)
    assert said in loaded.line and "runs linear" in loaded.line and "forward" not in vars(mlp)
    assert options or error(mlp(x).cpu(), 2 * exact_mlp(exact, x)) < 8e-3


def test_a_gate_that_has_changed_its_meaning_fails_its_trial(load, untested, monkeypatch):
    swapped = lambda self, x: self.forward_native(x.roll(x.shape[1] // 2, 1))  # noqa: E731
    monkeypatch.setattr("vllm.model_executor.layers.activation.SiluAndMul.forward_cuda", swapped)
    line = load(*dense("fp8-blocks")[:2]).line
    assert line.startswith("WARNING") and "fusion (a tiny layer of" in line and "runs linear" in line
