"""vLLM on a platform that claims any card, with torch in place of its compiled operations."""

import importlib
import logging
import os
import re
import sys

import pytest
import stand_ins
import torch

from sm12x_gemm import reference
from sm12x_gemm.base import encoding, settings
from sm12x_gemm.base.environment import environment
from sm12x_gemm.clients import alias, seams
from sm12x_gemm.clients.vllm import deep_gemm_calls, plugin
from sm12x_gemm.core import runtime, warm_up

VERSION = stand_ins.CLIENT.name.removeprefix("vllm-")
# The simulator has no wgmma, so there the B200's plans stand in for Hopper's. They take the same layouts.
CARDS = {"12.0": "rtx-pro-6000", "12.1": "gb10", "9.0": "h100" if stand_ins.ON_GPU else "b200"}
HOPPER_ON_GPU = pytest.param("9.0", marks=pytest.mark.gpu)

_libraries = {name: torch.library.Library(name, "FRAGMENT") for name in ("_C", "_moe_C", "_C_cache_ops")}


def _operation(schema, library="_C"):
    def register(function):
        _libraries[library].define(schema)
        _libraries[library].impl(schema.partition("(")[0], function, "CompositeExplicitAutograd")
        return function

    return register


for _kind in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
    _operation(f"cutlass_{_kind}(int capability) -> bool")(lambda capability: True)
_operation("cutlass_scaled_mm_supports_fp4(int capability) -> bool")(lambda capability: capability >= 100)


def _quantise_into(x, values, scales, *recipe):
    for into, result in zip((values, scales), reference.per_token_cast_to_fp8(x.flatten(0, -2), *recipe), strict=True):
        into.copy_(result.reshape(into.shape))


@_operation(
    "per_token_group_fp8_quant(Tensor x, Tensor(a!) values, Tensor(b!) scales, int group, float eps, float low, "
    "float high, bool ue8m0, bool column_major=False, bool aligned=False) -> ()"
)
def _quantise(x, values, scales, group, eps, low, high, ue8m0, *layout):
    _quantise_into(x, values, scales, ue8m0, group)


@_operation(
    "per_token_group_fp8_quant_packed(Tensor x, Tensor(a!) values, Tensor(b!) scales, int group, float eps, float low, "
    "float high) -> ()"
)
def _quantise_packed(x, values, scales, group, *limits):
    _quantise_into(x, values, scales, True, group, True)


@_operation("static_scaled_fp8_quant(Tensor(a!) out, Tensor x, Tensor scale, int[]? group=None) -> ()")
def _quantise_by(out, x, scale, group=None):
    out.copy_((x.float() / scale).clamp(-448, 448))


@_operation("dynamic_per_token_scaled_fp8_quant(Tensor(a!) out, Tensor x, Tensor(b!) scale, Tensor? most) -> ()")
def _quantise_rows(out, x, scale, most):
    _quantise_by(out, x, scale.copy_(x.float().abs().amax(1, keepdim=True) / 448))


@_operation("dynamic_scaled_fp8_quant(Tensor(a!) out, Tensor x, Tensor(b!) scale) -> ()")
def _quantise_whole(out, x, scale):
    _quantise_by(out, x, scale.copy_(x.float().abs().max() / 448))


@_operation("cutlass_scaled_mm(Tensor(a!) out, Tensor a, Tensor b, Tensor sa, Tensor sb, Tensor? bias) -> ()")
def _scaled_product(out, a, b, sa, sb, bias):
    """For scales by tensor or row, with what CUTLASS asks of its operands."""
    assert b.stride(0) == 1 and sb.is_contiguous() and sa.numel() in (1, len(a)) and sb.numel() in (1, b.shape[1])
    out.copy_(a.float() @ b.float() * sa.view(-1, 1) * sb.view(1, -1) + (0 if bias is None else bias))


def _unswizzled(scales, rows):
    tiles = scales.view(torch.uint8).view(-(-rows // 128), -1, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten(0, 2).flatten(1)[:rows].view(torch.float8_e4m3fn)


_libraries["_C"].define("scaled_fp4_quant(Tensor x, Tensor scale, bool swizzled) -> (Tensor, Tensor)")


@_operation(
    "scaled_fp4_quant.out(Tensor x, Tensor scale, bool swizzled, *, Tensor(a!) output, Tensor(b!) output_scale) -> ()"
)
def _quantise_to_fp4(x, scale, swizzled, *, output, output_scale):
    blocks = (x.float() * scale).unflatten(1, (-1, 16))
    scales = (blocks.abs().amax(2) / 6).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    output.copy_(encoding.encode_fp4((blocks / scales.float()[..., None]).flatten(1)).view(torch.uint8))
    if swizzled:
        padded = torch.nn.functional.pad(scales.view(torch.uint8), (0, 0, 0, -len(x) % 128))
        scales = padded.view(-1, 4, 32, scales.shape[1] // 4, 4).permute(0, 3, 2, 1, 4)
    output_scale.view(torch.uint8).view(-1).copy_(scales.view(torch.uint8).flatten())


@_operation(
    "cutlass_scaled_fp4_mm(Tensor(a!) out, Tensor a, Tensor b, Tensor sa, Tensor sb, Tensor alpha, "
    "Tensor? bias=None) -> ()"
)
def _fp4_product(out, a, b, sa, sb, alpha, bias=None):
    a, b = (dequantised(values, _unswizzled(scales, len(values)), (1, 16)) for values, scales in ((a, sa), (b, sb)))
    out.copy_(a @ b.T * alpha + (0 if bias is None else bias))


@_operation("silu_and_mul_with_clamp(Tensor(a!) out, Tensor x, float limit, float alpha=1., float beta=0.) -> ()")
def _clamped_swiglu(out, x, limit, alpha=1.0, beta=0.0):
    gate, up = x.float().chunk(2, -1)
    gate = gate.clamp(max=limit)
    out.copy_(gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta))


_operation("silu_and_mul(Tensor(a!) out, Tensor x) -> ()")(lambda out, x: _clamped_swiglu(out, x, torch.inf))


@_operation("gelu_tanh_and_mul(Tensor(a!) out, Tensor x) -> ()")
def _gated_gelu(out, x):
    gate, up = x.float().chunk(2, -1)
    out.copy_(torch.nn.functional.gelu(gate, approximate="tanh") * up)


@_operation(
    "topk_softmax(Tensor(a!) weights, Tensor(b!) ids, Tensor(c!) sources, Tensor logits, bool renormalize, "
    "Tensor? bias, Tensor? is_padding) -> ()",
    "_moe_C",
)
def _topk_softmax(weights, ids, sources, logits, renormalize, bias, is_padding):
    best = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
    ids.copy_(best.indices)


@_operation(
    "topk_softplus_sqrt(Tensor(a!) weights, Tensor(b!) ids, Tensor(c!) sources, Tensor logits, bool renormalize, "
    "float scale, Tensor? bias, Tensor? tokens, Tensor? table, Tensor? is_padding, Tensor? bias_vl, int first) -> ()",
    "_moe_C",
)
def _topk_softplus_sqrt(weights, ids, sources, logits, renormalize, scale, bias, tokens, table, *unused):
    scores = torch.nn.functional.softplus(logits.float()).sqrt()
    ids.copy_((scores + bias).topk(ids.shape[1]).indices if table is None else table[tokens])
    chosen = scores.gather(1, ids.long())
    weights.copy_(scale * (chosen / chosen.sum(-1, keepdim=True) if renormalize else chosen))


@_operation(
    "top_k_per_row_prefill(Tensor logits, Tensor starts, Tensor ends, Tensor(a!) out, int rows, int row_stride, "
    "int stride, int k) -> ()"
)
def _top_k_per_row(logits, starts, ends, out, rows, row_stride, stride, k):
    out.fill_(-1)
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        out[row, : min(k, end - start)] = logits[row, start:end].topk(min(k, end - start)).indices


@_operation(
    "concat_and_cache_mla(Tensor latent, Tensor rope, Tensor(a!) cache, Tensor slots, str kind, Tensor scale, "
    "bool skip_scale) -> ()",
    "_C_cache_ops",
)
def _cache_keys(latent, rope, cache, slots, kind, *unused):
    assert kind == "fp8_ds_mla"
    parts = (*reference.per_token_cast_to_fp8(latent, False), rope)
    keys = torch.cat([part.contiguous().view(torch.uint8) for part in parts], 1)
    cache[slots // cache.shape[1], slots % cache.shape[1]] = keys


def _claim_platform():
    from vllm import platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    class Platform(CudaPlatformBase):
        capability = (12, 0)
        dispatch_key = "CUDA" if stand_ins.ON_GPU else "CPU"
        simple_compile_backend = "eager"

        @classmethod
        def get_device_capability(cls, device_id=0):
            return DeviceCapability(*cls.capability)

        @classmethod
        def get_device_name(cls, device_id=0):
            return "NVIDIA test card"

        @classmethod
        def get_device_total_memory(cls, device_id=0):
            return 80 << 30

        @classmethod
        def is_pin_memory_available(cls):
            return stand_ins.ON_GPU

        @classmethod
        def num_compute_units(cls, device_id=0):
            return runtime.get_num_sms()

    platforms._current_platform = Platform()
    return Platform


Platform = _claim_platform()
envs, plugins = map(importlib.import_module, ("vllm.envs", "vllm.plugins"))
gate, fp8_utils = map(
    importlib.import_module, (deep_gemm_calls.GATE, deep_gemm_calls.REQUANTISER.target.partition(":")[0])
)


def install_entry_point(folder):
    """What pip would make of pyproject.toml, which need not have been installed."""
    project = (stand_ins.ROOT / "pyproject.toml").read_text()
    group, name, value = re.search(r'\[project\.entry-points\."(.+)"\]\n(\w+) = "(.+)"', project).groups()
    (info := folder / "sm12x_gemm-0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: sm12x-gemm\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {value}\n")
    return folder


class Server(logging.Handler):
    """One start of vLLM, as far as its plugins. `lines` is what ours logged."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.monkeypatch, self.lines = monkeypatch, []

    def emit(self, record):
        self.lines.append(f"{record.levelname} {record.getMessage()}")

    def claim(self, card):
        self.monkeypatch.setattr(Platform, "capability", tuple(map(int, card.split("."))))

    def start(self, card, **variables):
        self.claim(card)
        os.environ.update(variables)
        environment.cache_clear()
        plugins.plugins_loaded = plugin._done = False
        plugins.load_general_plugins()
        return self.lines[-1]


def _forget():
    for name in [name for name in sys.modules if name.partition(".")[0] == "deep_gemm"]:
        del sys.modules[name]
    deep_gemm_calls.forget_deep_gemm()
    environment.cache_clear()


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A vLLM with no nvcc that has not loaded its plugins. All that the plugin changes is put back afterwards."""
    for module, name in ((envs, "environment_variables"), (gate, deep_gemm_calls.EXCLUDED)):
        monkeypatch.setattr(module, name, getattr(module, name).copy())
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    monkeypatch.setattr(settings.state, "pdl", None)
    monkeypatch.setattr(sys, "path", [str(install_entry_point(tmp_path / "site")), *sys.path])
    variables, result = os.environ.copy(), Server(monkeypatch)
    os.environ.update(CUDA_HOME=str(tmp_path), VLLM_CACHE_ROOT=str(tmp_path))
    # Otherwise each test would build its layers' kernels for every M.
    os.environ["VLLM_DEEP_GEMM_WARMUP"] = "skip"
    monkeypatch.setattr(warm_up, "predictors", [])
    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [logging.NullHandler()])
    monkeypatch.setattr(log := logging.getLogger("vllm.sm12x_gemm"), "handlers", [result])
    log.setLevel(logging.INFO)
    _forget()
    yield result
    seams.unhook(*seams.live)
    os.environ.clear()
    os.environ.update(variables)
    _forget()


@pytest.fixture
def serve(server, play):
    """serve("12.0") starts vLLM and the library as on that card, and gives the device to put tensors on."""

    def start(card, **variables):
        if card == "9.0" and stand_ins.ON_GPU and torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs Hopper")
        device = play(CARDS[card])
        assert "replaces DeepGEMM" in server.start(card, **variables)
        assert sys.modules["deep_gemm"].__file__.startswith(alias.FOLDER)
        return device

    return start


def error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()


def dequantised(values, scales, block):
    """In float64, for float scales that each cover `block` values."""
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    if values.dtype == torch.uint8:
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=values.device)
        values = torch.cat([magnitudes, -magnitudes])[torch.stack([values & 15, values >> 4], -1).flatten(-2).long()]
    spread = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return values.float().double() * spread[..., : values.shape[-2], :]


def as_quantised(x):
    """The values that vLLM's activation quantiser leaves of x."""
    return dequantised(*reference.per_token_cast_to_fp8(x, True), (1, 128))


def checkpoint(n, k, device, seed=0, ue8m0=False):
    """A weight and its scales, as a block-FP8 checkpoint holds them."""
    weight = torch.randn(n, k, generator=torch.Generator(device).manual_seed(seed), device=device) / k**0.5
    return reference.per_block_cast_to_fp8(weight, ue8m0)
