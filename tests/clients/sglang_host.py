"""Lets SGLang resolve its arguments, build a model and load it, on a GPU or the simulator.

Import this before SGLang.
"""

import importlib
import importlib.util
import json
import os
import sys
from contextlib import ExitStack
from importlib.metadata import EntryPoint
from types import SimpleNamespace
from unittest import mock

import pytest
import stand_ins
import torch
from transformers.utils import is_torchvision_available

from sm12x_gemm.base import settings
from sm12x_gemm.clients import alias, seams
from sm12x_gemm.clients.sglang import attention
from sm12x_gemm.clients.sglang.model import module as srt
from sm12x_gemm.clients.sglang.model import setting
from sm12x_gemm.core import runtime, warm_up

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # SGLang compiles its routers
is_torchvision_available()  # transformers keeps this answer, and so leaves the placeholder alone
stand_ins.ABSENT += (
    *(name for name in ("torchvision", "sentencepiece") if not importlib.util.find_spec(name)),
    *("tvm_ffi", "sgl_kernel", "gguf", "blake3", "dill"),
    *("openai", "fastapi", "uvicorn", "sglang.kernels.jit.utils.compile.paths"),
    *(f"sglang.srt.{name}" for name in ("entrypoints", "function_call", "parser", "utils.auth", "configs.utils")),
    *(f"sglang.srt.{name}" for name in ("multimodal.media_io", "models.registry", "layers.quantization.gguf")),
)
MODULES = {
    "Deepseek": "deepseek_v2",
    "DeepseekV4": "deepseek_v4",
    "Glm": "glm4_moe",
    "Llama": "llama",
    "Mixtral": "mixtral",
    "Qwen2": "qwen2",
    "Qwen3": "qwen3",
    "Qwen3Moe": "qwen3_moe",
    "Qwen3_5": "qwen3_5",
}


def _hide_the_gpu_from_sglang():
    """SGLang's compiled parts are missing, so it must take its PyTorch routes, which also work on a GPU's tensors."""
    torch.cuda.init()
    importlib.import_module("triton").runtime.driver.active.get_current_target()  # before any card is claimed
    torch.cuda.is_available = lambda: not sys._getframe(1).f_globals.get("__name__", "").startswith("sglang")


if stand_ins.ON_GPU:
    _hide_the_gpu_from_sglang()
srt("layers.quantization.gguf").GGUFConfig.override_quantization_method = lambda *args: None


def model_class(config):
    """SGLang's registry would import every model."""
    (name,) = config.hf_config.architectures
    return getattr(srt("models." + MODULES[max(filter(name.startswith, MODULES), key=len)]), name), name


def entry_points(group):
    """This checkout's, whichever one is installed."""
    lines = (stand_ins.ROOT / "pyproject.toml").read_text().splitlines()
    header = f'[project.entry-points."{group}"]'
    if header not in lines:
        return []
    name, value = lines[lines.index(header) + 1].split(" = ")
    return [EntryPoint(name, json.loads(value), group)]


def group(size, rank):
    """One rank of several, alone: an all-reduce leaves its share as it is."""
    return SimpleNamespace(
        cpu_group=None,
        device=runtime.current_device(),
        world_size=size,
        rank_in_group=rank,
        is_first_rank=True,
        is_last_rank=True,
        all_reduce=lambda x: x,
    )


class Engine:
    def __init__(self, stack, folder, play, caplog, monkeypatch):
        self.stack, self.folder, self.play, self.caplog, self.monkeypatch = stack, folder, play, caplog, monkeypatch

    def patch(self, owner, **values):
        self.stack.enter_context(mock.patch.multiple(owner, create=True, **values))

    def claim(self, card):
        self.device = self.play(card)
        major, minor = capability = {"h100": (9, 0), "rtx-pro-6000": (12, 0), "gb10": (12, 1)}[card]
        facts = {"is_sm90": major == 9, "is_sm120": major == 12, "is_blackwell": major == 12, "is_cuda": True}
        facts |= {"device_sm": 10 * major + minor, "device_capability": capability, "has_flashinfer": True}
        self.stack.enter_context(srt("runtime_context").override_platform(**facts))
        self.patch(torch.cuda, get_device_capability=lambda device=None: capability, Stream=mock.Mock)
        for name in ("modelopt_quant", "fp4_utils"):
            self.patch(srt(f"layers.quantization.{name}"), is_cuda=lambda: True)
        for name in ("fp4_utils", "marlin_utils", "moe_wna16"):
            self.patch(srt(f"layers.quantization.{name}"), get_device_capability=lambda: capability)
        self.patch(srt("layers.quantization.modelopt_quant"), _worker_device_capability=lambda: capability)
        self.patch(srt("layers.quantization.modelopt_quant"), get_cuda_version=lambda: (13, 0))
        self.patch(srt("layers.quantization.mxfp4_flashinfer_cutlass_moe"), is_flashinfer_available=lambda: True)
        for name in ("marlin_utils", "awq.awq"):
            self.patch(srt(f"layers.quantization.{name}"), _is_cuda=True)
        self.patch(srt("layers.moe.token_dispatcher.standard"), get_device=lambda: self.device)
        self.patch(srt("layers.rotary_embedding.base"), _is_cuda=True)

    def build(self, config, card="rtx-pro-6000", rank=0, **arguments):
        """The steps of a scheduler process, up to the loading of weights. `line` is then what the plugin logged."""
        self.stack.close()
        self.stack.enter_context(mock.patch.dict(os.environ))
        self.stack.callback(srt("runtime_context").reset_context)
        self.stack.callback(warm_up.predictors.clear)
        earlier = set(seams.live)
        self.stack.callback(lambda: seams.unhook(*seams.live.keys() - earlier))
        self.claim(card)
        (self.folder / "config.json").write_text(json.dumps(config))
        context, loader = srt("runtime_context"), srt("model_loader.loader")
        self.patch(loader, get_model_architecture=model_class)

        server_args = srt("server_args").ServerArgs(model_path=str(self.folder), device="cuda", **arguments)
        server_args.resolve_once()
        context.publish(server_args, role="scheduler", ranks=context.SpawnRanks(world_rank=rank, gpu_id=0))
        parallel = context.get_parallel()
        groups = {
            f"{name}_group": group(getattr(parallel, f"{name}_size"), getattr(parallel, f"{name}_rank"))
            for name in ("tp", "pp", "attn_tp", "attn_cp", "moe_ep", "moe_tp")
        }
        self.stack.enter_context(parallel.override(**groups))
        srt("layers.moe.utils").initialize_moe_config()
        srt("layers.quantization.fp8_utils").initialize_fp8_gemm_config()
        srt("layers.quantization.fp4_utils").initialize_fp4_gemm_config()

        self.config = srt("configs.model_config").ModelConfig.from_server_args(server_args)
        load_config = srt("configs.load_config").LoadConfig()
        shared = loader.resolve_model_shared_experts(self.config, load_config)
        self.stack.enter_context(context.get_model().override(shared_experts=shared))
        self.caplog.clear()
        with srt("model_loader.utils").set_default_torch_dtype(self.config.dtype), self.device:
            quantisation = loader._get_quantization_config(self.config, load_config)
            self.model = loader._initialize_model(self.config, load_config, quantisation)
        (record,) = [each for each in self.caplog.records if each.name == "sm12x_gemm"]
        self.line, self.warned = record.getMessage(), record.levelname == "WARNING"
        return self.model

    def load_whole(self, tensors):
        loader = srt("model_loader.loader").DefaultModelLoader
        loader.load_weights_and_postprocess(self.model, tensors.items(), self.device)

    def load(self, tensors):
        """For a checkpoint of only some layers. The others are zeroed, so the plugin finds nothing missing."""
        for name, parameter in self.model.named_parameters():
            if "input_scale" not in name:
                parameter.view(-1).view(torch.uint8).zero_()
        self.load_whole(tensors)

    def ask_for_takeover(self):
        """The tests run under `sm12x-gemm run`, which has set the switch."""
        self.monkeypatch.delenv(alias.IMPLIED)

    def run_block(self, block, x):
        """SGLang's routers and activations take their PyTorch forms, and the block scales as it does on CUDA."""

        def clamped_silu(both, out, limit):
            gate, up = both.chunk(2, -1)
            out.copy_(torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit))

        deepseek = srt("models.deepseek_v2")
        with (
            mock.patch.multiple(deepseek, _is_cuda=True, silu_and_mul_clamp=clamped_silu),
            mock.patch.object(deepseek.MoEGate, "forward", lambda gate, x, *_: x.float() @ gate.weight.float().T),
        ):
            return block(x.clone())

    def sparse_backend(self, keys):
        """SGLang's backend for the model, on a pool that holds these keys in the layout that SGLang now chooses."""
        dtype = torch.float8_e4m3fn if setting("kv_cache_dtype") == "fp8_e4m3" else torch.bfloat16
        width = srt("mem_cache.kv_cache_configurator").calculate_mla_kv_cache_dim(
            model_config=self.config, kv_cache_dtype=dtype
        )
        backends = srt("layers.attention.dsa_backend")
        pool = (keys if dtype == torch.bfloat16 else backends.quantize_k_cache(keys)).view(-1, 1, width)
        runner = mock.MagicMock(device=self.device, page_size=64, model_config=self.config, kv_cache_dtype=dtype)
        runner.configure_mock(is_draft_worker=False, hisparse_coordinator=None, runner_ids=None, max_running_requests=4)
        runner.token_to_kv_pool = SimpleNamespace(
            dsa_kv_cache_store_fp8=dtype != torch.bfloat16, kv_scale_ue8m0=False, kv_cache_dim=width, dtype=dtype
        )
        self.patch(backends, concat_mla_absorb_q_general=lambda *parts: torch.cat(parts, -1))
        layers = SimpleNamespace(read=lambda layer: SimpleNamespace(key=lambda: pool))
        self.patch(backends.DeepseekSparseAttnBackend, kv_layers=layers)
        return backends.DeepseekSparseAttnBackend(runner), pool

    def attend_v4(self, layer, case, hooked=True):
        """SGLang's V4 backend on the caches of a case. Without the hook it runs its PyTorch form."""
        backends, (window, extra) = srt("layers.attention.deepseek_v4_backend"), case.keys
        pool = mock.Mock(backends.DeepSeekV4TokenToKVPool)
        pool.get_swa_key_buffer_radix.return_value = window.cache.flatten(1)
        pool.get_extra_key_buffer.return_value = extra.cache.flatten(1)
        pool.get_swa_key_page_size.return_value = window.cache.shape[1]
        pool.get_extra_key_page_size.return_value = extra.cache.shape[1]
        pool.get_swa_key_bytes_per_token.return_value = pool.get_extra_key_bytes_per_token.return_value = 584
        metadata = mock.Mock(backends.DSV4AttnMetadata, swa_page_indices=window.indices[:, 0])
        metadata.swa_topk_lengths = window.lengths
        metadata.sparse_page_indices.return_value = extra.indices[:, 0]
        metadata.sparse_topk_lengths.return_value = extra.lengths
        backend = mock.Mock(token_to_kv_pool=pool, mtp_enabled=False, trtllm_attn=False, is_dsv41=False, head_dim_v=512)
        backend.softmax_scale, backend.forward_metadata.core_attn_metadata = case.scale, metadata
        backend._use_sparse_prefill.return_value = False
        if not hooked:
            self.patch(seams, live={})
            self.patch(importlib.import_module(attention.SM120), _sm120_default_backend="torch")
        forward = backends.DeepseekV4AttnBackend._forward_attention
        return forward(backend, case.q[:, 0], None, None, layer, mock.Mock(), 128, False, case.sink)


@pytest.fixture(scope="session")
def plugin():
    with mock.patch.object(srt("plugins"), "entry_points", entry_points):
        srt("plugins").load_plugins()


@pytest.fixture
def engine(plugin, loaded_plans, play, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(settings.state, "pdl", None)
    caplog.set_level("INFO", "sm12x_gemm")
    with ExitStack() as stack, torch.no_grad():
        yield Engine(stack, tmp_path, play, caplog, monkeypatch)


@pytest.fixture
def kernels(loaded_plans):
    """Gives the kernels that are loaded so far."""
    return lambda: loaded_plans | set(runtime.runtime_for(runtime.current_device()).functions)
