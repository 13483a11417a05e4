"""The plugin's parts in SGLang's own models, which SGLang configures, builds and loads."""

import importlib
import re
from types import SimpleNamespace

import pytest
import torch
from sglang_host import srt
from sglang_models import EXPERTS, FP8, HIDDEN, NVFP4, TOP_K, WIDTH, Checkpoint, config, whole_v32

from sm12x_gemm import reference
from sm12x_gemm.core import runtime
from sm12x_gemm.testing import attention_cases

MLP, ATTENTION = "model.layers.0.mlp", "model.layers.0.self_attn"
FIRST, JOINED = "fused_qkv_a_proj_with_mqa", ("q_a_proj", "kv_a_proj_with_mqa")
NVFP4_A16 = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
W4A16 = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {f"{MLP}.{part}_proj": NVFP4_A16 for part in ("gate", "up", "gate_up", "down")},
}


def error(actual, exact):
    """Of the worst row, as a share of the rows' root mean square."""
    assert actual.shape == exact.shape
    return ((actual.double() - exact).square().mean(-1).max() / exact.double().square().mean()).sqrt().item()


def tokens(rows, columns=HIDDEN, size=1):
    values = torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows)) * size
    return values.to(runtime.current_device(), torch.bfloat16)


def routes(name, logits):
    """Each token's weight for each expert."""
    if name == "Qwen3Moe":
        scores, factor = logits.softmax(-1), 1
    else:
        scores, factor = torch.nn.functional.softplus(logits).sqrt() if name == "DeepseekV4" else logits.sigmoid(), 2.5
    scores = scores * (scores >= scores.topk(TOP_K).values[:, -1:])
    return factor * scores / scores.sum(-1, keepdim=True)


def load_experts(engine, name, form, shared, width, seed=0):
    stored = Checkpoint(engine.device, seed)
    stored.linear(f"{MLP}.gate", EXPERTS, HIDDEN, "bf16")
    for expert in range(EXPERTS):
        stored.mlp(f"{MLP}.experts.{expert}", form, width)
    if shared:
        stored.mlp(f"{MLP}.shared_experts", shared, width)
        stored.tensors[f"{MLP}.gate.e_score_correction_bias"] = torch.zeros(EXPERTS)
    engine.load(stored.tensors)
    return stored


ONLY_EXPERTS = NVFP4 | {"ignore": [*NVFP4["ignore"], "*shared_experts*", "*self_attn*"]}
EP = {"tp_size": 2, "ep_size": 2}
# Each runner that SGLang picks has its own order of gate and up, its own ids, and its own place for the routed scale.
BLOCKS = {
    "fp8": ("DeepseekV32", FP8, "fp8", "fp8", "rtx-pro-6000", {}, "triton"),
    "fp8-fused": ("DeepseekV3", FP8, "fp8", "fp8", "rtx-pro-6000", {"enforce_shared_experts_fusion": True}, "triton"),
    "fp8-tp": ("Qwen3Moe", FP8, "fp8", None, "gb10", {"tp_size": 2}, "triton"),
    "bf16-ep": ("Qwen3Moe", None, "bf16", None, "rtx-pro-6000", EP, "triton"),
    "nvfp4": ("GlmMoeDsa", ONLY_EXPERTS, "nvfp4", "bf16", "rtx-pro-6000", {}, "flashinfer_cutlass"),
    "nvfp4-ep": ("Qwen3Moe", ONLY_EXPERTS, "nvfp4", None, "rtx-pro-6000", EP, "flashinfer_cutlass"),
    "nvfp4-hopper": ("GlmMoeDsa", ONLY_EXPERTS, "nvfp4", "bf16", "h100", {}, "marlin"),
    "mxfp4": ("DeepseekV4", FP8, "mxfp4", "fp8", "rtx-pro-6000", {}, "flashinfer_mxfp4"),
}


@pytest.mark.parametrize("case", BLOCKS)
def test_a_models_expert_block_gives_the_checkpoints_result(engine, kernels, case):
    name, quantisation, form, shared, card, arguments, runner = BLOCKS[case]
    ranks, is_ep = arguments.get("tp_size", 1), "ep_size" in arguments
    width = WIDTH if is_ep else WIDTH * ranks
    model = engine.build(config(name, quantisation, moe_intermediate_size=width), card, ranks - 1, **arguments)
    block, at_load = model.model.layers[0].mlp, kernels()
    assert "runs moe" in engine.line and not engine.warned and block.experts.runner_backend.value == runner
    is_fused = case == "fp8-fused"
    assert is_fused == bool(block.experts.num_fused_shared_experts)

    # V4's limit of 10 must cut some values off. The second round is a reload.
    limit, size = (10, 8) if name == "DeepseekV4" else (None, 1)
    for seed, rows in enumerate((3, 18) if case == "fp8" else (3, 3)):
        stored, x = load_experts(engine, name, form, shared, width, seed), tokens(rows, size=size)
        weights = routes(name, x.double() @ stored.exact[f"{MLP}.gate"].T)
        here, columns = range(EXPERTS // 2 * is_ep, EXPERTS), slice(-WIDTH, None)
        exact = sum(weights[:, [e]] * stored.run_mlp(f"{MLP}.experts.{e}", x, limit, columns) for e in here)
        if shared:
            exact += stored.run_mlp(f"{MLP}.shared_experts", x, limit)
        assert error(engine.run_block(block, x), exact) < 0.01
    assert engine.run_block(block, x[:0]).shape == (0, HIDDEN)
    assert kernels() == at_load


def test_qwens_block_with_its_gated_shared_expert(engine):
    block = engine.build(config("Qwen3_5Moe")).model.layers[0].mlp
    name, stored, x = "model.language_model.layers.0.mlp", Checkpoint(engine.device), tokens(3)
    stored.linear(f"{name}.gate", EXPERTS, HIDDEN, "bf16")
    stored.linear(f"{name}.shared_expert_gate", 1, HIDDEN, "bf16")
    members = [*(f"{name}.experts.{expert}" for expert in range(EXPERTS)), f"{name}.shared_expert"]
    for member in members:
        stored.mlp(member, "fp8")
    engine.load(stored.tensors)
    routed, shared = (x.double() @ stored.exact[f"{name}.{gate}"].T for gate in ("gate", "shared_expert_gate"))
    weights = torch.cat([routes("Qwen3Moe", routed), shared.sigmoid()], 1)
    exact = sum(weights[:, [e]] * stored.run_mlp(member, x) for e, member in enumerate(members))
    assert "runs moe, linear" in engine.line and error(engine.run_block(block, x), exact) < 0.01


def test_fp8_linears_keep_the_checkpoints_scales(engine, kernels, launches):
    model = engine.build(config("Qwen2"), "gb10")
    attention, at_load, stored = model.model.layers[0].self_attn, kernels(), Checkpoint(engine.device)
    for part in "qkv":
        stored.linear(f"{ATTENTION}.{part}_proj", HIDDEN, HIDDEN, "fp8")
        stored.tensors[f"{ATTENTION}.{part}_proj.bias"] = stored.random.normal((HIDDEN,)).bfloat16()
    engine.load(stored.tensors)
    weight = torch.cat([stored.exact[f"{ATTENTION}.{part}_proj"] for part in "qkv"])
    bias = torch.cat([stored.tensors[f"{ATTENTION}.{part}_proj.bias"] for part in "qkv"]).to(engine.device)
    for rows, count in ((3, 1), (121, 2)):
        launches.clear()
        rounded = reference.linear_input(x := tokens(rows), torch.ones(1), rows > 16)
        assert error(attention.qkv_proj(x)[0], rounded @ weight.T + bias) < 0.004 and len(launches) == count
    assert kernels() == at_load


@pytest.mark.parametrize(("quantisation", "card"), [(W4A16, "rtx-pro-6000"), (NVFP4, "h100")], ids=["w4a16", "w4a4"])
def test_nvfp4_linears_give_each_fused_part_its_own_scale(engine, kernels, quantisation, card):
    mlp, at_load = engine.build(config("Qwen3", quantisation), card).model.layers[0].mlp, kernels()
    addresses = set()
    for seed in range(2):
        (stored := Checkpoint(engine.device, seed)).mlp(MLP, "nvfp4")
        engine.load(stored.tensors)
        weight = torch.cat([stored.exact[f"{MLP}.{part}_proj"] for part in ("gate", "up")])
        assert error(mlp.gate_up_proj(x := tokens(3))[0], x.double() @ weight.T) < 0.004
        addresses.add(mlp.gate_up_proj.row_scales.data_ptr())
    assert kernels() == at_load and len(addresses) == 1


def test_deepseeks_joined_projections_each_keep_their_global_scale(engine):
    """SGLang joins the two as it loads them, and would keep the first scale."""
    quantisation = W4A16 | {"quantized_layers": {f"{ATTENTION}.{name}": NVFP4_A16 for name in (*JOINED, FIRST)}}
    layer = getattr(engine.build(config("DeepseekV3", quantisation)).model.layers[0].self_attn, FIRST)
    stored = Checkpoint(engine.device)
    for name, rows in zip(JOINED, (128, 576), strict=True):
        stored.linear(f"{ATTENTION}.{name}", rows, HIDDEN, "nvfp4")
    stored.tensors[f"{ATTENTION}.{JOINED[1]}.weight_scale_2"] *= 4
    engine.load(stored.tensors)
    weight = torch.cat([stored.exact[f"{ATTENTION}.{JOINED[0]}"], stored.exact[f"{ATTENTION}.{JOINED[1]}"] * 4])
    assert error(layer(x := tokens(3))[0], x.double() @ weight.T) < 0.004


@pytest.mark.parametrize("form", ["fp8", "bf16"])
def test_a_whole_checkpoint_loads(engine, form):
    engine.ask_for_takeover()
    layer = engine.build(config("DeepseekV32", FP8 if form == "fp8" else None)).model.layers[0].self_attn.o_proj
    engine.load_whole((stored := whole_v32(engine.device, form)).tensors)
    x = tokens(3, 1024)
    assert "bf16_linear" in engine.line.partition(". ")[0]
    assert error(layer(x)[0], x.double() @ stored.exact[f"{ATTENTION}.o_proj"].T) < 0.004


@pytest.mark.parametrize(
    ("name", "quantisation", "arguments"),
    [
        ("self_attn.o_proj.weight_scale_2", NVFP4, {}),
        ("self_attn.k_proj.weight_scale_2", NVFP4, {}),
        ("mlp.experts.2.up_proj.weight_scale_2", NVFP4, {}),
        ("mlp.experts.3.down_proj.weight_scale", NVFP4, {"rank": 1} | EP),
        ("self_attn.v_proj.weight_scale_inv", FP8, {}),
        ("mlp.experts.0.gate_proj.weight", FP8, {}),
    ],
)
def test_a_tensor_that_the_checkpoint_lacks_stops_the_load(engine, name, quantisation, arguments):
    engine.build(config("Qwen3Moe", quantisation), "h100", **arguments)
    stored, form = Checkpoint(engine.device), "fp8" if quantisation is FP8 else "nvfp4"
    stored.linear(f"{MLP}.gate", EXPERTS, HIDDEN, "bf16")
    for part in "qkvo":
        stored.linear(f"{ATTENTION}.{part}_proj", HIDDEN, HIDDEN, form)
    for expert in range(EXPERTS):
        stored.mlp(f"{MLP}.experts.{expert}", form)
    del stored.tensors[f"model.layers.0.{name}"]
    with pytest.raises(ValueError, match=re.escape(f"the checkpoint lacks model.layers.0.{name}, so")):
        engine.load_whole(stored.tensors)


@pytest.mark.parametrize("name", ["Llama", "Mixtral"])
def test_bf16_linears_take_only_few_rows_in_any_model(engine, launches, name):
    engine.ask_for_takeover()
    layer = engine.build(config(name, None)).model.layers[0].self_attn.o_proj
    (stored := Checkpoint(engine.device)).linear(f"{ATTENTION}.o_proj", HIDDEN, HIDDEN, "bf16")
    engine.load(stored.tensors)
    for rows, count in ((16, 1), (17, 0)):
        launches.clear()
        assert error(layer(x := tokens(rows))[0], x.double() @ stored.exact[f"{ATTENTION}.o_proj"].T) < 0.004
        assert len(launches) == count


@pytest.mark.parametrize(
    ("name", "card", "cache", "asked"),
    [("DeepseekV32", "rtx-pro-6000", "fp8_e4m3", False), ("GlmMoeDsa", "h100", "bfloat16", True)],
)
def test_sparse_attention_reads_sglangs_cache(engine, kernels, name, card, cache, asked):
    if asked:
        engine.ask_for_takeover()
    layer = engine.build(config(name), card).model.layers[0].self_attn.attn_mqa
    at_load, keys = kernels(), tokens(128, 576).view(2, 64, 1, 576)
    assert srt("runtime_context").get_model().kv_cache_dtype == cache
    backend, pool = engine.sparse_backend(keys)
    if cache == "fp8_e4m3":
        keys = importlib.import_module("sglang.kernels.ops.attention.dsa.dequant_k_cache").dequantize_k_cache(pool)

    torch.manual_seed(0)
    lengths = torch.tensor([64, 5, 0], dtype=torch.int32)
    indices = torch.stack([torch.randperm(128)[:64] for _ in lengths]).int()
    indices[torch.arange(64) >= lengths[:, None]] = -1
    lengths, indices = lengths.to(engine.device), indices.to(engine.device)
    q = tokens(3 * 8, 576, size=3).view(3, 8, 576)
    scores = torch.einsum("rhd,rkd->rhk", q.double(), named := keys.view(128, 576).double()[indices.long()])
    exact = (scores * layer.scaling).masked_fill(indices[:, None] < 0, -torch.inf).softmax(-1) @ named[..., :512]
    modes = srt("model_executor.forward_batch_info").ForwardMode
    # The prefill's last row is padding, with no length and no indices.
    for forward, mode, rows in ((backend.forward_decode, modes.DECODE, 3), (backend.forward_extend, modes.EXTEND, 2)):
        backend.forward_metadata = SimpleNamespace(dsa_cache_seqlens_int32=lengths[:rows], dcp_gathered_prefill=False)
        batch = SimpleNamespace(forward_mode=mode)
        out = forward(q[..., :512], None, None, layer, batch, q_rope=q[..., 512:], topk_indices=indices[:rows])
        assert error(out.flatten(1), exact.nan_to_num().flatten(1)) < 0.02
    assert kernels() == at_load


def test_v4s_attention_agrees_with_sglangs_own(engine, kernels, device):
    engine.ask_for_takeover()
    layer = engine.build(config("DeepseekV4")).model.layers[0].self_attn.attn_mqa
    at_load = kernels()
    case = attention_cases.attention(
        2, 8, 64, device, "v4", lengths=[64, 9], sink=True, extra_width=64, extra_lengths=[3, 64], holes=False
    )
    for keys in case.keys:
        keys.cache.masked_fill_(keys.cache == 255, 0)  # SGLang's PyTorch form reads slots that do not count
    ours, theirs = engine.attend_v4(layer, case), engine.attend_v4(layer, case, hooked=False)
    assert error(ours.flatten(1), theirs.flatten(1)) < 0.01 and not torch.equal(ours, theirs)
    assert kernels() == at_load


def test_topk_agrees_with_sglangs_own(engine, kernels, launches, monkeypatch):
    monkeypatch.setenv("SGLANG_DSA_FUSE_TOPK", "0")
    engine.build(config("DeepseekV32"))
    backends, at_load = srt("layers.attention.dsa.dsa_topk_backend").DSATopKBackend, kernels()
    scores = torch.randn(3, 300, device=engine.device)
    lengths, starts = torch.tensor([[200, 10, 0], [50, 7, 0]], dtype=torch.int32, device=engine.device)
    ours, theirs = (
        backend.topk_transform(scores, lengths, 64, None, None, row_starts=starts)
        for backend in (backends.SGL_KERNEL, backends.TORCH)
    )
    assert torch.equal(ours.sort().values, theirs.sort().values) and len(launches) == 1
    assert kernels() == at_load


def test_hyper_connections_agree_with_sglangs_own(engine, kernels, launches):
    layer, at_load = engine.build(config("DeepseekV4")).model.layers[0], kernels()
    boundary, maths = srt("models.deepseek_v4_boundary"), importlib.import_module("sglang.kernels.ops.layernorm.mhc")
    for name, parameter in layer.named_parameters():
        if name.startswith("hc_") or "layernorm" in name:
            parameter.copy_(torch.randn(parameter.shape) * (0.05 if name.endswith("fn") else 1))

    def pre(streams, sublayer, norm):
        weights = (getattr(layer, f"hc_{sublayer}_{name}") for name in ("fn", "scale", "base"))
        post, comb, x = maths._mhc_pre_torch(streams, *weights, 1e-6, 1e-6, 1e-6, 2.0, 20)
        return torch.nn.functional.rms_norm(x.double(), (HIDDEN,), norm.weight.double(), 1e-6), post, comb

    def reader(attention):
        return boundary.HcRead(layer, attention).bind(None, None)

    streams, output = tokens(3 * 4).view(3, 4, HIDDEN), tokens(3)
    x, state = reader(True).read(streams, layer.input_layernorm)
    exact, post, comb = pre(streams, "attn", layer.input_layernorm)
    assert error(x, exact) < 0.01

    update, streams = boundary.HcUpdate(layer, True), maths._mhc_post_torch(output, streams, post, comb)
    assert error(update.post(output, state), streams) < 0.01
    x, state = reader(False).update_and_read(update, output, state, layer.post_attention_layernorm)
    exact, post, comb = pre(streams, "ffn", layer.post_attention_layernorm)
    for actual, expected in ((x, exact), (state.streams, streams), (state.post, post[..., 0]), (state.comb, comb)):
        assert error(actual, expected) < 0.015
    assert len(launches) == 2 + 1 + 2 and kernels() == at_load
