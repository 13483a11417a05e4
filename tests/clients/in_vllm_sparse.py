"""Sparse attention, the indexer and mHC in DeepSeek and GLM models that vLLM builds, with no FlashInfer."""

import re
from itertools import pairwise
from unittest.mock import MagicMock

import pytest
import stand_ins
import torch
from vllm_host import VERSION, dequantised, error
from vllm_models import GLM, V4, V32, configs, load, untested, without_repacking  # noqa: F401

# isort: split
from vllm.model_executor.kernels.mhc.torch import mhc_post_torch, mhc_pre_torch
from vllm.model_executor.layers.indexer_topk import get_indexer_topk
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator
from vllm.models.deepseek_v4.common.ops.cache_utils import quantize_and_insert_k_cache
from vllm.models.deepseek_v4.nvidia import model as v4_model
from vllm.utils import flashinfer
from vllm.v1.attention.backends.mla import flashmla_sparse

from sm12x_gemm.clients import alias, kernels, seams
from sm12x_gemm.clients.vllm import attention as our_attention
from sm12x_gemm.clients.vllm import mla
from sm12x_gemm.clients.vllm.trials.batch import PAGES, Batch
from sm12x_gemm.reference.attention import read_keys, softmax_of_row

# ruff: noqa: F811

# GLM-5.3-Flash imports these for its images.
stand_ins.ABSENT += tuple(f"transformers.models.glm4v.{kind}_processing_glm4v" for kind in ("image", "video"))

# Their warm-up imports CuTe DSL.
V4_WITHOUT_COMPRESSORS = V4 | {"num_hidden_layers": 2, "compress_ratios": [0, 0]}
V4_ONE_LAYER = V4 | {"num_hidden_layers": 1, "compress_ratios": [4]}
V41 = V4 | {
    "architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41",
    "text_config": {
        "kv_source_layer_ids": [1, 2],
        "index_source_layer_ids": [1, 2],
        "sliding_window": 128,
        "rms_norm_eps": 1e-6,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
        "swiglu_limit": 10.0,
        "hidden_act": "silu",
        "norm_topk_prob": True,
        "rope_theta": 10000,
        "compress_rope_theta": 160000,
    },
    "compress_ratios": [0, 2, 1],
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000},
}
GLM53 = GLM | {
    "architectures": ["Glm5NextForCausalLM"],
    "model_type": "glm5_next_text",
    "qk_rope_head_dim": 0,
    "layer_types": ["deepseek_sparse_attention"],
    "mlp_layer_types": ["dense"],
    "pad_token_id": 0,
    "mhc": False,
    "indexer_rope_interleave": True,
    "mla_use_nope": True,
}


def new_cache(layer, rows, width, device, padding=0):
    """Other layers' pages may lie between its own."""
    memory = torch.zeros(PAGES, rows * width + padding, dtype=torch.uint8, device=device)
    layer.bind_kv_cache(memory[:, : rows * width].view(PAGES, 1, rows, width))
    return layer.kv_cache


def parts_that_run(loaded):
    return set(re.findall(r"\w+", re.sub(r"\(.*?\)", "", loaded.line).partition(" runs ")[2].partition(".")[0]))


def attended(q, keys, scale, sink=None):
    return softmax_of_row(q, keys, scale, sink)[0] @ keys[:, :512]


def gather_indexer_keys(cache, values, scales, table, starts):
    """In place of vLLM's compiled operation. A page has its keys' values, and then their scales."""
    pages = cache.flatten(1)
    for request, (start, end) in enumerate(pairwise(starts)):
        own = pages[table[request].long()]
        values.view(torch.uint8)[start:end] = own[:, : 64 * 128].reshape(-1, 128)[: end - start]
        scales.view(torch.uint8)[start:end] = own[:, 64 * 128 :].reshape(-1, 4)[: end - start]


@pytest.fixture
def on_hopper(load, monkeypatch):
    """As `load`, where vLLM chooses its FlashMLA backend. Its compiled parts are missing, so no call reaches them."""

    def concat(latent, rope, out):
        out.copy_(torch.cat([latent, rope], -1))

    monkeypatch.setattr(flashmla_sparse, "get_mla_metadata", lambda: (None, None))
    monkeypatch.setattr(flashmla_sparse.ops, "concat_mla_q", concat)
    if not stand_ins.ON_GPU:
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        monkeypatch.setattr(torch, "Stream", lambda device: MagicMock())

    def start(fields, variables, **more):
        more["attention_config"] = configs.AttentionConfig(sparse_mla_force_mqa=True)  # even for a short prefill
        return load(fields, None, "9.0", variables | {"SM12X_GEMM_TAKEOVER": "1"}, **more)

    return start


def test_flashmla_keeps_many_heads(on_hopper, without_repacking):
    assert "attention (a rank has more than 32 heads)" in on_hopper(V32 | {"num_attention_heads": 64}, {}).line


def attention_error(loaded, monkeypatch, *steps):
    """Runs the whole attention module, from hidden states. With so few tokens the indexer chooses all."""
    monkeypatch.setattr("vllm._custom_ops.cp_gather_indexer_k_quant_cache", gather_indexer_keys)
    attention, worst = loaded.model.model.layers[0].self_attn, 0
    stored, scales = attention.kv_b_proj.weight, getattr(attention.kv_b_proj, "weight_scale_inv", None)
    stored = stored.double() if scales is None else dequantised(stored, scales, (128, 128))
    for_query, for_value = stored.view(attention.num_local_heads, -1, 512).tensor_split([attention.qk_nope_head_dim], 1)

    cache, index_cache = new_cache(attention, 64, 656, loaded.device, 64 * 656), attention.indexer.k_cache
    new_cache(index_cache, 64, 132, loaded.device)
    seen, inner = [], attention._sparse_indexer_and_attn
    attention._sparse_indexer_and_attn = lambda *tensors: seen.append(tensors) or inner(*tensors)
    for step in (Batch(loaded.config, loaded.device, *requests) for requests in steps):
        with step.forward_pass({attention.layer_name: attention, index_cache.prefix: index_cache}):
            attention(step.positions, torch.randn(len(step.rows), 256, device=loaded.device))
        q, (latent, rope, _, q_rope, output) = seen[-1][2], seen[-1][7:12]
        q_latent = torch.einsum("thp,hpl->thl", q.double(), for_query).bfloat16()
        for row, (request, position) in enumerate(step.rows):
            keys = read_keys(cache[:, :, None], step.slots(request, range(position + 1), 64))
            assert error(keys[-1], torch.cat([latent[row], rope[row]]).double()) < 4e-2
            values = attended(torch.cat([q_latent[row], q_rope[row]], -1), keys, attention.scale)
            worst = max(worst, error(output[row], torch.einsum("hl,hvl->hv", values, for_value).flatten()))
    return worst


@pytest.mark.parametrize(
    ("fields", "start", "fused"),
    [
        pytest.param(V32, "load", False, id="v32"),
        pytest.param(GLM | {"v_head_dim": 256}, "load", True, id="glm, fused"),
        pytest.param(V32, "on_hopper", True, id="hopper, fused"),
    ],
)
def test_a_prefill_and_a_mixed_step(
    request, loaded_plans, launches, monkeypatch, fields, start, fused, record_property
):
    variables = {"VLLM_DEEP_GEMM_WARMUP": "relax", "SM12X_GEMM_DISABLE": "none" if fused else "mla"}
    loaded = request.getfixturevalue(start)(fields, variables=variables, block_size=64)
    if fused and VERSION == "0.35.0":
        assert loaded.line.startswith("INFO") and "mla (this vLLM's code around the attention has not" in loaded.line
        fused = False
    assert {"attention", "topk"} <= parts_that_run(loaded) and ("mla" in parts_that_run(loaded)) == fused
    ready, attention = set(loaded_plans), loaded.model.model.layers[0].self_attn
    assert start == "on_hopper" or attention.prefill_backend is None  # which would be FlashAttention 2
    monkeypatch.setattr(mla, "MOST_ROWS", 3)  # so the first step's products stay with cuBLAS
    record_property("error", relative := attention_error(loaded, monkeypatch, [(0, 4)], [(4, 1), (0, 2)]))
    assert relative < 5e-3
    assert {"attention", "logits", "topk"} <= {plan.template.partition("/")[0] for plan in launches}
    assert {plan.logical for plan in launches if plan.kernel == "attention"} == {fused}
    assert [plan.kernel for plan in launches].count("attention_project") == fused
    assert loaded_plans == ready >= set(launches)


@pytest.mark.skipif(VERSION == "0.35.0", reason="the fusion does not attach")
@pytest.mark.parametrize(("quantised", "mode"), [(True, "direct"), (False, "layerwise")])
def test_a_reload_reaches_the_absorbed_products(load, monkeypatch, quantised, mode):
    """Which of the two weights must be copied depends on whether the checkpoint is quantised."""
    fields = V32 | {"first_k_dense_replace": 1} | ({} if quantised else {"quantization_config": None})
    variables = {"VLLM_RELOAD_MODE": mode, "SM12X_GEMM_DISABLE": "bf16_linear"}
    loaded = load(fields, variables=variables, block_size=64)
    attention = loaded.model.model.layers[0].self_attn
    (copy,) = attention._forward_sparse_mqa.__self__.copies.values()
    old, address = copy.clone(), copy.data_ptr()
    stored = attention.kv_b_proj.named_parameters("model.layers.0.self_attn.kv_b_proj")
    new = [(name, each.detach().float().flip(0).to(each.dtype)) for name, each in stored]
    reload_weights_from_iterator(loaded.config, loaded.model, iter(new), True)
    assert error(copy, old.double()) > 1 and copy.data_ptr() == address
    assert attention_error(loaded, monkeypatch, [(0, 2)]) < 5e-3


def test_the_fusion_stays_out_of_code_that_has_not_been_read(load, without_repacking, monkeypatch):
    kind = mla.LAYER.find()
    monkeypatch.setattr(kind, "forward", lambda self, positions, hidden_states: hidden_states)
    loaded = load(V32)
    assert "attention" in parts_that_run(loaded) and "mla (this vLLM's code around the attention" in loaded.line
    assert "_forward_sparse_mqa" not in vars(loaded.model.model.layers[0].self_attn)


def test_v4_attends_to_its_window_and_its_compressed_keys(load, loaded_plans, launches, record_property):
    loaded = load(V4 | {"sliding_window": 128}, block_size=256)
    step, device, generator = (
        Batch(loaded.config, loaded.device, (260, 1), (130, 2)),
        loaded.device,
        torch.manual_seed(0),
    )
    chosen = loaded.model.model.topk_indices_buffer.fill_(-1)
    chosen[:3, :5] = torch.stack([torch.randperm(32, generator=generator)[:5] for _ in range(3)])

    def filled(layer, rows):
        """Random keys, stored by vLLM's own kernel. Its interpreter is slow, so each page repeats the same seven."""
        cache, keys = new_cache(layer, rows, 584, device, -rows * 584 % 576), torch.randn(7, 512, device=device)
        few = torch.zeros(7, 584, dtype=torch.uint8, device=device)
        quantize_and_insert_k_cache(keys, few, torch.arange(7, device=device), block_size=1)
        assert error(read_keys(few[:, None, None], torch.arange(7, device=device)), keys.double()) < 4e-2
        pages = few[torch.randint(7, (PAGES, rows), generator=generator)]
        cache.flatten(1).copy_(torch.cat([pages[..., :576].flatten(1), pages[..., 576:].flatten(1)], 1))
        return cache[:, :, None]

    for attention in (layer.attn for layer in loaded.model.model.layers):
        ratio, window = attention.compress_ratio, attention.swa_cache_layer
        recent, compressed = filled(window, 64), filled(attention, 256 // ratio) if ratio > 1 else None
        q = torch.randn(3, 8, 512, device=device)
        with step.forward_pass({window.prefix: window} | ({attention.prefix: attention} if ratio > 1 else {})):
            attention.forward_mqa(q, None, step.positions, output := torch.empty_like(q))
        for row, (request, position) in enumerate(step.rows):
            keys = read_keys(recent, step.slots(request, range(position - 127, position + 1), 64))
            if ratio > 1:
                earlier = chosen[row, :5].tolist() if ratio == 4 else range((position + 1) // ratio)
                keys = torch.cat([keys, read_keys(compressed, step.slots(request, earlier, 256 // ratio))])
            relative = error(output[row], attended(q[row], keys, attention.scale, attention.attn_sink))
            assert relative < 4e-3
        record_property(f"error at ratio {ratio}", relative)
    assert launches and set(launches) <= loaded_plans


def test_v4s_streams_are_mixed_as_vllms_reference_does(load, loaded_plans, launches, record_property):
    loaded = load(V4_WITHOUT_COMPRESSORS, jit=True)
    model, ids = loaded.model.model, torch.arange(3, device=loaded.device)
    model.norm.forward = lambda x: x
    residual = (embedded := torch.randn(3, 256, device=loaded.device))[:, None].repeat(1, 4, 1)
    for layer in model.layers:
        layer.attn.forward, layer.ffn.forward = lambda positions, x, _: x.flip(1), lambda x, *_: x.flip(1)
        for name in ("attn", "ffn"):
            mix = [getattr(layer, f"hc_{name}_{part}") for part in ("fn", "scale", "base")]
            constants = layer.rms_norm_eps, layer.hc_eps, layer.hc_eps, 2.0, layer.hc_sinkhorn_iters
            post, comb, x = mhc_pre_torch(residual, *mix, *constants)
            x = torch.rms_norm(x.float(), [256], getattr(layer, f"{name}_norm").weight.float(), layer.rms_norm_eps)
            residual = mhc_post_torch(x.bfloat16().flip(1), residual, post, comb)
    logits = torch.rms_norm(residual.flatten(1).float(), [1024], eps=model.rms_norm_eps) @ model.hc_head_fn.T
    gates = torch.sigmoid(logits * model.hc_head_scale + model.hc_head_base) + model.hc_eps
    exact = (gates[..., None] * residual.double()).sum(1)
    record_property("error", relative := error(model(ids, ids, None, embedded), exact))
    assert relative < 1e-2 and launches and set(launches) <= loaded_plans
    assert not [kernel for kernel in loaded.warm_ups._registrations if "mhc" in type(kernel).__module__]


def test_mhc_can_be_left_to_vllm(load):
    loaded = load(V4_WITHOUT_COMPRESSORS, variables={"SM12X_GEMM_DISABLE": "mhc"}, jit=True)
    assert not hasattr(v4_model.mhc_post_tilelang, "__wrapped__")
    assert [kernel for kernel in loaded.warm_ups._registrations if "mhc" in type(kernel).__module__]


def test_the_top_k(load, loaded_plans, launches):
    device = load(V4_ONE_LAYER).device
    logits, buffer = torch.randn(4, 100, dtype=torch.float32, device=device), torch.zeros(4, 16, device=device).int()
    select, starts, ends = (
        get_indexer_topk("auto"),
        *torch.tensor([[0, 10, 50, 60], [100, 13, 90, 60]]).int().to(device),
    )

    def check(starts, ends):
        for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
            best = logits[row, start:end].topk(min(8, end - start)).indices.sort().values.tolist()
            assert buffer[row].tolist() == best + [-1] * (8 - len(best)) + [0] * 8

    select.forward_prefill(logits, starts, ends, buffer[:, :8], 8)
    check(starts, ends)
    select(logits, ends[:2], 2, buffer[:, :8], 8, 100)  # each request has a draft token
    check([0] * 4, [99, 100, 12, 13])
    assert len(launches) == 2 and set(launches) <= loaded_plans


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "attention (FlashInfer works here, and SM12X_GEMM_TAKEOVER is not 1)"),
        ({"variables": {"SM12X_GEMM_TAKEOVER": "1"}}, ", attention,"),
        ({"variables": {"SM12X_GEMM_TAKEOVER": "1", alias.IMPLIED: "1"}}, "attention (FlashInfer works here"),
        (
            {
                "variables": {"SM12X_GEMM_TAKEOVER": "1"},
                "attention_config": configs.AttentionConfig(backend="FLASHINFER_MLA_SPARSE_DSV4"),
                "kernel_config": configs.KernelConfig(sparse_indexer_topk_backend="torch"),
            },
            "(--attention-backend is FLASHINFER_MLA_SPARSE_DSV4); topk (sparse_indexer_topk_backend is torch)",
        ),
    ],
)
def test_a_working_flashinfer_is_replaced_only_when_asked(load, monkeypatch, options, said):
    monkeypatch.setattr(flashinfer, "has_flashinfer_sparse_mla_sm120_config", lambda heads, width: True)
    assert said in load(V4_ONE_LAYER, **options).line
    assert (our_attention.V4_HOOKS["deepseek_v4"][0].target in seams.live) == (said == ", attention,")


@pytest.mark.parametrize("flashinfer_works", [True, False])
def test_many_heads_are_taken_only_for_want_of_flashinfer(load, monkeypatch, flashinfer_works):
    monkeypatch.setattr(flashinfer, "has_flashinfer_sparse_mla_sm120_config", lambda heads, width: flashinfer_works)
    line = load(V4_ONE_LAYER | {"num_attention_heads": 64}, variables={"SM12X_GEMM_TAKEOVER": "1"}).line
    assert ("a rank has more than 32 heads" if flashinfer_works else ", attention,") in line


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda patch: patch.setattr(kernels, "load_problems", lambda *_: kernels.NOT_CACHED), kernels.NOT_CACHED),
        (lambda patch: patch.setenv("SM12X_GEMM_DISABLE", "all"), "attention (SM12X_GEMM_DISABLE names it)"),
        (lambda patch: patch.setattr("vllm.__version__", "0.34.0"), "the parts need vLLM 0.35 or newer"),
        (lambda patch: patch.setitem(V32, "dtype", "float16"), "the model's dtype is torch.float16"),
        (lambda patch: patch.delattr(our_attention.V32.find(), "_run_mqa_kernel"), "._run_mqa_kernel cannot be found"),
    ],
    ids=["not cached", "disabled", "old", "float16", "changed"],
)
def test_the_line_tells_why_vllm_has_no_attention(load, server, monkeypatch, change, said):
    change(monkeypatch)
    with pytest.raises(ValueError, match="No valid attention backend"):
        load(V32)
    assert server.lines[-1].startswith("WARNING") and said in server.lines[-1]
    assert not flashinfer.has_flashinfer_sparse_mla_sm120()


def test_a_checkpoint_that_lacks_the_hyper_connections_does_not_load(load):
    only_bf16 = {"SM12X_GEMM_DISABLE": "moe, linear, bf16_linear"}
    with pytest.raises(ValueError, match=r"lacks model\.layers\.0\.hc_attn_fn, .* and 3 more"):
        load(V4_ONE_LAYER, {"norm.weight": torch.ones(256)}, variables=only_bf16)


@pytest.mark.parametrize(
    ("fields", "start", "said"),
    [
        (V32, "load", "mla"),
        (V32, "on_hopper", "mla"),
        (V4 | {"sliding_window": 128}, "load", "mhc"),
    ],
    ids=["v32", "hopper", "v4"],
)
def test_every_part_passes_its_trial(request, untested, launches, fields, start, said):
    loaded = request.getfixturevalue(start)(fields, variables={}, jit=fields is V32)
    assert loaded.line.startswith("INFO") and {
        "moe",
        "linear",
        "bf16_linear",
        "attention",
        "topk",
        said,
    } <= parts_that_run(loaded)
    assert {"attention", "topk"} <= {plan.template.partition("/")[0] for plan in launches}
    registered = loaded.config.compilation_config.static_forward_context.values()
    assert set(registered) <= set(loaded.model.modules())


@pytest.mark.parametrize(
    ("fields", "layout"), [(GLM53, "v32"), (V41, "v4"), (V41, "v41")], ids=["glm53", "v41", "v41 with its own keys"]
)
def test_the_newest_models_pass_their_trials(load, untested, without_repacking, monkeypatch, launches, fields, layout):
    """vLLM writes the keys there, so this also shows that they are read as it stores them."""
    if layout == "v41":
        monkeypatch.setattr(str(our_attention.HAS_V41_KEYS), lambda: True)
    loaded = load(fields, variables={"SM12X_GEMM_DISABLE": "moe, linear, bf16_linear, mhc, expert_block, fusion"})
    assert parts_that_run(loaded) >= {"attention", "topk"}, loaded.line
    assert {(plan.layout, plan.dim) for plan in launches if plan.kernel == "attention"} == {(layout, 512)}


def keys_in_another_order(patch):
    write = torch.ops._C_cache_ops.concat_and_cache_mla
    patch.setattr(
        "vllm._custom_ops.concat_and_cache_mla",
        lambda latent, *rest, **named: write(latent.flip(1), *rest, *named.values()),
    )


def prefill_indices_from_column_0(patch):
    select = torch.ops._C.top_k_per_row_prefill

    def from_column_0(logits, starts, ends, out, *sizes):
        select(logits, starts, ends, out, *sizes)
        out += starts[:, None] * (out >= 0)

    patch.setattr("vllm._custom_ops.top_k_per_row_prefill", from_column_0)


def streams_mixed_the_other_way(patch):
    patch.setattr(
        "vllm.model_executor.kernels.mhc.torch.mhc_post_torch",
        lambda x, residual, post, comb: mhc_post_torch(x, residual, post, comb.mT),
    )


@pytest.mark.parametrize(
    ("fields", "change", "left"),
    [
        (V32, keys_in_another_order, "attention (a tiny layer of vllm.v1.attention.backends.mla.flashinfer_mla_sparse"),
        (V32, prefill_indices_from_column_0, "topk (a tiny layer of vllm.model_executor.layers.indexer_topk.Sparse"),
        (V4_ONE_LAYER, streams_mixed_the_other_way, "mhc (a tiny layer of vllm.models.deepseek_v4.nvidia.model.Deep"),
    ],
    ids=["attention", "topk", "mhc"],
)
def test_a_trial_notices_a_change_of_meaning(load, untested, monkeypatch, fields, change, left):
    """No name or signature shows these. FlashInfer is there, so that vLLM can build the model without the part."""
    for probe in our_attention.PROBES:
        monkeypatch.setattr(str(probe), lambda *sizes: True)
    change(monkeypatch)
    others = "moe, linear, bf16_linear"
    line = load(fields, variables={"SM12X_GEMM_TAKEOVER": "1", "SM12X_GEMM_DISABLE": others}).line
    assert line.startswith("WARNING") and left in line and line.count("had a relative error") == 1
    assert line.count("a tiny layer of") == 1
    assert not [target for target in seams.live if left.split()[0] in target]
