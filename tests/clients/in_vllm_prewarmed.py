"""What `sm12x-gemm prewarm` builds with no GPU is all that vLLM then asks for."""

import json
import os
import subprocess
import sys

import pytest
from vllm_host import CARDS, error, gate

# isort: split
from vllm_layers import KERNELS, Experts, Linear, fp8_config, tokens, warm_up, worker

import sm12x_gemm
from sm12x_gemm import testing
from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.core import build, manifest, runtime
from sm12x_gemm.prewarm import config, layers, layouts

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
V32 = {
    "model_type": "deepseek_v32",
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "intermediate_size": 18432,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "quantization_config": FP8 | {"scale_fmt": "ue8m0"},
}
# The weights that vLLM's DeepseekV2 modules make of it on each of 8 ranks.
WEIGHTS = {
    "fused_qkv_a_proj": (2112, 7168),
    "q_b_proj": (3072, 1536),
    "kv_b_proj": (4096, 512),
    "o_proj": (7168, 2048),
    "indexer.wq_b": (8192, 1536),
    "mlp.gate_up_proj": (4608, 7168),
    "mlp.down_proj": (7168, 2304),
    "shared_experts.gate_up_proj": (512, 7168),
    "shared_experts.down_proj": (7168, 256),
}


@pytest.mark.parametrize(("card", "ue8m0"), [("12.0", False), ("12.0", True), ("9.0", False)])
def test_layouts_are_those_that_vllm_sends(serve, card, ue8m0, setenv, monkeypatch, tmp_path):
    fields = {"hidden_size": 256, "num_attention_heads": 2, "num_experts": 3, "moe_intermediate_size": 128}
    (tmp_path / "config.json").write_text(json.dumps(fields | {"model_type": "qwen3_moe", "quantization_config": FP8}))
    setenv(RECORD=tmp_path / "sent")
    device, gpu = serve(card), GPUS["h100" if card == "9.0" else CARDS[card]]
    with worker(device, monkeypatch, **KERNELS[card]) as vllm_config:
        built = [Linear(n, 256, device, fp8_config(), ue8m0) for n in (768, 256)]
        built.append(Experts(3, 256, 128, device, fp8_config(), vllm_config, ue8m0))
        monkeypatch.setattr(sm12x_gemm.base.settings.state, "compile_only", True)
        # Only the problems are compared, so no kernel need be built.
        monkeypatch.setattr(runtime.Runtime, "load_all", lambda self, plans: None)
        monkeypatch.setattr(runtime.Runtime, "function", lambda self, plan: None)
        warm_up(built, 2)
        for layer in built:
            layer.run(tokens(1, 256, device))
    model = layers.Model(config.load(str(tmp_path)), layers.Parallel())
    serving = layouts.Serving(gpu, gpu, False)
    planned = {work.problem for layer in model.layers() for work in layouts.as_sent(layer.problem, layer.name, serving)}
    assert set(manifest.read(tmp_path / "sent")) == planned


@pytest.mark.gpu
@pytest.mark.parametrize("card", ["12.0", "9.0"])
def test_nothing_is_compiled_after_prewarm(serve, card, setenv, monkeypatch, tmp_path, record_property):
    setenv(CACHE_DIR=tmp_path / "cache")
    device = serve(card, SM12X_GEMM_NO_COMPILE="1")
    (tmp_path / "config.json").write_text(json.dumps(V32))
    options = ["--model", tmp_path, "--tp", "8", "--gpu", runtime.runtime_for(device).card.name]
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    summary = subprocess.check_output([sys.executable, "-m", "sm12x_gemm", "prewarm", *options], env=no_gpu, text=True)
    record_property("prewarm", summary.rpartition(":")[0])

    with worker(device, monkeypatch, "deepseek_v32", **KERNELS[card]) as vllm_config:
        built = [Linear(*shape, device, fp8_config(), ue8m0=True) for shape in WEIGHTS.values()]
        built.append(Experts(256, 7168, 256, device, fp8_config(), vllm_config, ue8m0=True, chosen=8))
        warm_up(built, 8192)
        for count in (1, 17, 80, 1000, 5000):
            for layer in built:
                x = tokens(count, layer.k, device)
                assert error(layer.run(x), layer.exact(x)) < layer.tolerance

    ragged = testing.ragged([0, 7], [300, 70], 300, device, max_seqlen_k=300)
    for case in (ragged, *(testing.paged([300, 2], device, next_n=n, library=gate) for n in (1, 2))):
        case.run(gate)
        case.check()

    # A shape that the model lacks shows that a miss would have been noticed.
    with pytest.raises(build.CacheMissError):
        testing.dense(1, 64, 384, device).run(sm12x_gemm)
