"""vLLM's own layers, loaded from random checkpoints, each with the float64 result that it should give."""

import importlib.util
import os
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from vllm_host import Platform, as_quantised, checkpoint, dequantised

from sm12x_gemm import reference

# isort: split
from vllm.config import CompilationConfig, DeviceConfig, KernelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.warmup import deep_gemm_warmup
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

# vLLM prefers Triton for FP8 experts on Hopper.
KERNELS = {"12.0": {}, "9.0": {"moe_backend": "deep_gemm"}}
ALONE = SimpleNamespace(world_size=1, rank=0, rank_in_group=0, is_first_rank=True, device_communicator=None)


def _round_as_a_gpu_does(monkeypatch):
    """Triton's interpreter truncates, and multiplies bf16 values as integers."""
    import triton.language as tl
    from triton.runtime import interpreter

    types = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}
    plain = interpreter.InterpreterBuilder.binary_op

    def convert(data, source, target, rounding_mode):
        values = torch.frombuffer(bytearray(data.tobytes()), dtype=types[source.name]).to(types[target.name])
        return values.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(data.shape)

    def binary_op(self, x, y, op):
        if x.dtype.scalar != tl.bfloat16:
            return plain(self, x, y, op)
        return self.cast_impl(plain(self, self.cast_impl(x, tl.float32), self.cast_impl(y, tl.float32), op), x.dtype)

    monkeypatch.setattr(interpreter, "_convert_float", convert)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "binary_op", binary_op)


@contextmanager
def worker(device, monkeypatch, model_type="deepseek_v3", **kernels):
    """The state in which a single worker builds and runs its model."""
    for group in ("_WORLD", "_TP", "_PP", "_DP", "_EP", "_PCP", "_DCP"):
        monkeypatch.setattr(parallel_state, group, ALONE)
    for name in filter(lambda name: name.endswith("_WARMUP_CACHE"), list(vars(deep_gemm_warmup))):
        monkeypatch.setattr(deep_gemm_warmup, name, set())
    if device.type == "cpu":
        monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
        _round_as_a_gpu_does(monkeypatch)
    config = VllmConfig(
        device_config=DeviceConfig(device.type),
        compilation_config=CompilationConfig(mode=0, custom_ops=["all"]),
        kernel_config=KernelConfig(**kernels),
    )
    fields = SimpleNamespace(model_type=model_type)
    config.model_config = SimpleNamespace(
        dtype=torch.bfloat16, hf_config=fields, hf_text_config=fields, is_moe=True, quantization_config=None
    )
    init_workspace_manager(device)
    try:
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.inference_mode():
            yield config
    finally:
        reset_workspace_manager()


def fp8_config():
    return Fp8Config(weight_block_size=[128, 128])


def v4_config():
    # The package's __init__ imports the whole model, with attention kernels that are not here.
    package = importlib.util.find_spec("vllm.models.deepseek_v4")
    sys.modules.setdefault(package.name, importlib.util.module_from_spec(package))
    module = importlib.import_module(f"{package.name}.quant_config")
    return module.DeepseekV4FP8Config(weight_block_size=[128, 128])


def tokens(count, width, device):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(count)).bfloat16().to(device)


class Linear:
    tolerance = 4e-3

    def __init__(self, n, k, device, quant_config, ue8m0=False):
        with device:
            self.layer = layer = ReplicatedLinear(k, n, bias=False, quant_config=quant_config, return_bias=False)
        scale_type = layer.weight_scale_inv.dtype
        weight, scales = checkpoint(n, k, device, ue8m0=ue8m0 or scale_type != torch.float32)
        self.stored, self.k = (weight, scales), k
        layer.weight_loader(layer.weight, weight)
        layer.weight_loader(layer.weight_scale_inv, scales.to(scale_type))
        layer.quant_method.process_weights_after_loading(layer)

    def run(self, x):
        return self.layer(x)

    def exact(self, x):
        return as_quantised(x) @ dequantised(*self.stored, (128, 128)).T


class Experts:
    """Gated SiLU experts. Each token goes to the `chosen` ones with the largest of its first values."""

    # A few activations between the two GEMMs round the other way. Requantised weights would give over 4e-2.
    tolerance = 2e-2

    def __init__(self, count, hidden, width, device, quant_config, config, ue8m0=False, chosen=2):
        options = {"quant_config": quant_config, "prefix": "moe", "custom_routing_function": self.route}
        with device:
            self.layer = FusedMoEFactory(count, chosen, hidden, width, **options)
        self.count, self.chosen, self.k, self.config, self.stored = count, chosen, hidden, config, {}
        routed = self.layer.routed_experts
        self.fp4 = routed.w13_weight.dtype == torch.uint8
        suffixes = ("weight", "weight_scale" if self.fp4 else "weight_scale_inv")
        for expert in range(count):
            for shard, shape in (("w1", (width, hidden)), ("w3", (width, hidden)), ("w2", (hidden, width))):
                self.stored[expert, shard] = parts = self._checkpoint(*shape, device, len(self.stored), ue8m0)
                for suffix, part in zip(suffixes, parts, strict=True):
                    parameter = getattr(routed, name := f"{'w2' if shard == 'w2' else 'w13'}_{suffix}")
                    parameter.weight_loader(parameter, part, name, shard, expert)
        routed.quant_method.process_weights_after_loading(routed)

    def _checkpoint(self, n, k, device, seed, ue8m0):
        weight, scales = checkpoint(n, k, device, seed, ue8m0)
        if not self.fp4:
            return weight, scales
        values, scales = reference.per_token_cast_to_fp4(dequantised(weight, scales, (128, 128)).float(), True, 32)
        return values.view(torch.uint8), scales.to(torch.float8_e8m0fnu).view(torch.uint8)

    def route(self, gating_output, **_):
        weights, experts = gating_output.float().topk(self.chosen)
        return weights.softmax(-1), experts.int()

    def run(self, x):
        with set_forward_context(None, self.config, num_tokens=len(x)):
            return self.layer(x.clone(), x[:, : self.count].contiguous())

    def exact(self, x):
        """Rounded wherever vLLM stores a tensor between two kernels."""
        weights, experts = self.route(x[:, : self.count])
        a, result = as_quantised(x), 0
        for expert in range(self.count):
            w1, w3, w2 = (
                dequantised(*self.stored[expert, shard], (1, 32) if self.fp4 else (128, 128))
                for shard in ("w1", "w3", "w2")
            )
            gate, up = ((a @ w.T).bfloat16().float() for w in (w1, w3))
            gate = torch.nn.functional.silu(gate)
            hidden = as_quantised(((gate.bfloat16() if Platform.capability == (9, 0) else gate) * up).bfloat16())
            result += (weights * (experts == expert)).sum(-1, keepdim=True) * (hidden @ w2.T)
        return result


def warm_up(layers, max_tokens):
    os.environ["VLLM_DEEP_GEMM_WARMUP"] = "relax"  # the `server` fixture puts it back
    deep_gemm_warmup.deep_gemm_warmup(torch.nn.ModuleList(each.layer for each in layers), max_tokens)
