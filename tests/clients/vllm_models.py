"""Small whole models, built and loaded by vLLM's own configuration, model classes and loader."""

import json
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import pytest
import stand_ins
import torch
from safetensors.torch import save_file
from vllm_host import Platform

# vLLM imports these for images that no test has.
stand_ins.ABSENT += (
    "transformers.models.qwen2_vl.image_processing_qwen2_vl",
    "transformers.models.qwen2_vl.video_processing_qwen2_vl",
    "transformers.models.qwen3_vl.video_processing_qwen3_vl",
)

sys.modules["vllm.tilelang_utils"] = MagicMock()
# vLLM then uses its Triton form of this CuTe DSL kernel.
sys.modules["vllm.models.deepseek_v32.nvidia.ops.fused_q_cutedsl"] = MagicMock(
    is_fused_q_cutedsl_supported=lambda *args, **kwargs: False
)

# isort: split
import vllm.config as configs  # noqa: E402
import vllm_layers  # noqa: E402
from vllm.config.quantization import QuantizationConfigArgs  # noqa: E402
from vllm.distributed import parallel_state  # noqa: E402
from vllm.model_executor import model_loader  # noqa: E402
from vllm.model_executor.layers.indexer_topk import get_indexer_topk  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry  # noqa: E402
from vllm.v1.attention import selector  # noqa: E402

NIGHTLY = "0.36.1rc1.dev57+g1a2b3c4d5"
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_SMALL = {
    "hidden_size": 256,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 1,
    "vocab_size": 128,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 4096,
    "dtype": "bfloat16",
    "quantization_config": FP8,
}
_QWEN = _SMALL | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 128, "num_experts": 4}
QWEN3 = _QWEN | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "quantization_config": FP8 | {"modules_to_not_convert": ["model.layers.0.mlp.gate"]},
}
QWEN36 = _QWEN | {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "shared_expert_intermediate_size": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "quantization_config": FP8
    | {"modules_to_not_convert": [f"model.layers.0.linear_attn.in_proj_{part}" for part in "ab"]},
}
_DEEPSEEK = _SMALL | {
    "num_attention_heads": 8,
    "q_lora_rank": 128,
    "qk_rope_head_dim": 64,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "quantization_config": FP8 | {"scale_fmt": "ue8m0"},
}
V32 = _DEEPSEEK | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "first_k_dense_replace": 0,
    "n_group": 1,
    "topk_group": 1,
    "index_topk": 2048,
}
GLM = V32 | {"architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa", "quantization_config": FP8}
V4 = _DEEPSEEK | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 0,
    "o_lora_rank": 128,
    "o_groups": 1,
    "head_dim": 512,
    "index_topk": 512,
    "hc_mult": 4,
    "expert_dtype": "fp4",
    "topk_method": "noaux_tc",
}


@dataclass
class Loaded:
    model: Any
    config: Any
    device: torch.device
    line: str  # what the plugin logged about it
    warm_ups: JitWarmupRegistry


def _random_weights(loader, model, model_config):
    """Of sizes that keep a layer's results near 1, where vLLM's dummy weights would make them vanish."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, dtype=torch.float32, device=parameter.device)
        if "weight_scale" in name:
            values = torch.full_like(values, 123 if parameter.dtype == torch.uint8 else 2**-4)
        elif "norm" in name or "scale" in name:
            values = 1 + values / 8
        elif parameter.dim() > 1 and parameter.element_size() > 1:
            values /= parameter.shape[-1] ** 0.5
        parameter.data.copy_(values)


class _Stream:
    """A class, since vLLM names it in annotations. With no stream, vLLM runs everything in line."""

    def __new__(cls, *args, **kwargs):
        return None


class _Event:
    """A class, since torch.compile asks whether values are events."""

    def record(self, stream):
        """The CPU has done its work already."""


def _without_cuda(monkeypatch):
    monkeypatch.setattr(Platform, "device_type", "cpu")
    monkeypatch.setattr(Platform, "current_device", lambda *_: torch.device("cpu"), raising=False)
    monkeypatch.setattr(Platform, "is_arch_support_pdl", lambda *_: False)  # Triton's interpreter has no such waits
    monkeypatch.setattr(torch.cuda, "Stream", _Stream)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    monkeypatch.setattr("vllm.v1.attention.backends.mla.index_group.current_stream", MagicMock())
    monkeypatch.setattr(torch.cuda, "Event", MagicMock())
    monkeypatch.setattr(torch, "Event", _Event)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.accelerator, "max_memory_allocated", lambda: 0)
    monkeypatch.setattr(model_loader.utils, "release_device_memory_under_pressure", lambda device: None)


def all_reduce(x):
    """A rank's results are left as they are, where a real rank would add those of the others."""
    return x


def _as_last_rank(monkeypatch, ranks):
    alone = vars(vllm_layers.ALONE) | {"is_last_rank": True, "device_group": None, "cpu_group": None}
    for group in ("_WORLD", "_TP", "_PP", "_DP", "_EP", "_PCP", "_DCP"):
        size = ranks if group in ("_TP", "_EP") else 1
        process_group = SimpleNamespace(size=lambda size=size: size, rank=lambda size=size: size - 1)
        place = {
            "world_size": size,
            "rank_in_group": size - 1,
            "device_group": process_group,
            "all_reduce": all_reduce,
        }
        monkeypatch.setattr(parallel_state, group, SimpleNamespace(**alone | place))


@pytest.fixture
def without_repacking(monkeypatch):
    """For tests that only ask who has each layer. The kernels of those left to vLLM repack with compiled code."""
    monkeypatch.setattr(model_loader.base_loader, "process_weights_after_loading", lambda *arguments: None)


@pytest.fixture
def untested(monkeypatch):
    """Makes this vLLM call itself a nightly build."""
    monkeypatch.setattr("vllm.__version__", NIGHTLY)


@pytest.fixture
def load(serve, server, loaded_plans, monkeypatch, tmp_path):
    """load(fields) starts vLLM on a model with this config.json. Without a checkpoint, its weights are random."""

    def start(
        fields,
        checkpoint=None,
        card="12.0",
        variables=(),
        ranks=1,
        ep=False,
        block_size=None,
        jit=False,
        asks=None,
        **sections,
    ):
        """`asks` is the value of --quantization-config."""
        device = serve(card, **dict(variables))
        (tmp_path / "config.json").write_text(json.dumps(fields))
        if checkpoint:
            save_file(checkpoint, tmp_path / "model.safetensors")
        monkeypatch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())
        monkeypatch.setattr("gc.collect", lambda *generation: 0)
        monkeypatch.setattr(model_loader.DummyModelLoader, "load_weights", _random_weights)
        is_sparse = "index_topk" in fields
        sections = {
            "model_config": configs.ModelConfig(
                str(tmp_path),
                skip_tokenizer_init=True,
                enforce_eager=True,
                quantization_config=asks and QuantizationConfigArgs(**asks),
            ),
            "device_config": configs.DeviceConfig(device.type),
            "load_config": configs.LoadConfig(load_format="auto" if checkpoint else "dummy", use_tqdm_on_load=False),
            "cache_config": configs.CacheConfig(block_size=block_size, cache_dtype="fp8" if is_sparse else "auto"),
            "attention_config": configs.AttentionConfig(backend=None if is_sparse else "TRITON_ATTN"),
            "scheduler_config": configs.SchedulerConfig(
                max_model_len=4096, is_encoder_decoder=False, max_num_batched_tokens=64, max_num_seqs=4
            ),
        } | sections
        config = configs.VllmConfig(**sections)
        config.parallel_config.tensor_parallel_size, config.parallel_config.enable_expert_parallel = ranks, ep
        config.kernel_config.enable_jit_warmup = jit
        get_indexer_topk.cache_clear()
        selector._cached_get_attn_backend.cache_clear()
        stack.enter_context(vllm_layers.worker(device, monkeypatch))
        stack.enter_context(configs.set_current_vllm_config(config))
        _as_last_rank(monkeypatch, ranks)
        if device.type == "cpu":
            _without_cuda(monkeypatch)
        with (warm_ups := JitWarmupRegistry(config)).activate():
            model = model_loader.get_model(vllm_config=config)
        return Loaded(model, config, device, server.lines[-1], warm_ups)

    with ExitStack() as stack:
        yield start
