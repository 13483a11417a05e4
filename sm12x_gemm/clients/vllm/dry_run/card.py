"""A card that is not there: what vLLM, torch and this library's runtime answer in its place."""

import importlib
import importlib.abc
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ....base.environment import environment
from ....base.gpus import Gpu
from ....core import runtime
from ....core.build import CacheMissError
from ....core.plan import Plan, Target
from .. import imports

DEVICE, META = torch.device("cuda", 0), torch.device("meta")
MEMORY_BYTES = 96 << 30  # vLLM chooses only its default batch sizes by this
MOST_GPUS = 1 << 16
HUMMING = "humming.utils.device"
EXTENSIONS = (
    "vllm._C_stable_libtorch",
    "vllm._moe_C_stable_libtorch",
    "vllm._flashmla_C",
    "vllm._flashmla_extension_C",
    "vllm._flashkda_C",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
)
# What vLLM asks its compiled code while it builds a model. Most take a compute capability.
QUERIES: dict[str, Callable[..., object]] = {
    "cutlass_scaled_mm_supports_fp8": lambda capability: capability >= 89,
    "cutlass_scaled_mm_supports_block_fp8": lambda capability: capability >= 90,
    "cutlass_group_gemm_supported": lambda capability: capability >= 90,
    "cutlass_scaled_mm_supports_fp4": lambda capability: capability >= 100,
    "mxfp4_experts_quant_supported": lambda capability: capability >= 100,
    "get_workspace_size": lambda *sizes: 0,
}


def capability_of(gpu: Gpu) -> tuple[int, int]:
    return divmod(int(gpu.arch.removeprefix("sm_").removesuffix("a")), 10)


class DryRuntime(runtime.Runtime):
    """Plans as the card would, and loads nothing. `warm` then has the problems that the plugin has asked for."""

    def __init__(self, gpu: Gpu) -> None:
        device: Any = SimpleNamespace(capability=capability_of(gpu), sms=gpu.sms, name=gpu.name, tensor_map=print)
        super().__init__(device)
        self.card = self.profile = gpu
        self.max_cluster, self.target = gpu.max_cluster, Target.of(gpu.arch)

    def function(self, plan: Plan) -> None:
        if environment().no_compile and not self.is_built(plan):
            raise CacheMissError

    def load_all(self, plans: Sequence[Plan]) -> None:
        for plan in plans:
            self.function(plan)


def _off_the_card(value: Any) -> Any:
    return META if isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda" else value


class OnMeta(TorchFunctionMode):
    """Puts the tensors that a model's code asks for on the GPU on the meta device, and pins none."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is torch.Tensor.cuda:
            return arguments[0].to(META)
        if function is torch.Tensor.pin_memory:
            return arguments[0]
        options = dict(options or {})
        if function is torch.Tensor.to:
            arguments = map(_off_the_card, arguments)
        if "device" in options:
            options["device"] = META if isinstance(options["device"], int) else _off_the_card(options["device"])
        if options.get("pin_memory"):
            options["pin_memory"] = False
        return function(*arguments, **options)


class _Idle:
    """A stream or an event. It is a class, as vLLM names those in annotations."""

    cuda_stream = 0

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1

    def record(self, *stream: object) -> None:
        pass


def _always(value: object) -> Callable[..., Any]:
    return lambda *arguments, **options: value


def _claim_in_torch(gpu: Gpu) -> None:
    """torch still says that CUDA is not available, so that no library tries to start it."""
    major, minor = capability_of(gpu)
    properties = SimpleNamespace(
        name=gpu.name,
        major=major,
        minor=minor,
        multi_processor_count=gpu.sms,
        total_memory=MEMORY_BYTES,
        is_integrated=gpu.name == "gb10",
        L2_cache_size=gpu.l2_mb << 20,
        shared_memory_per_block_optin=gpu.smem_bytes,
    )
    vars(torch.cuda).update(
        get_device_properties=_always(properties),
        get_device_capability=_always((major, minor)),
        get_device_name=_always(gpu.name),
        current_device=_always(DEVICE.index),
        current_stream=_always(_Idle()),
        set_stream=_always(None),
        is_current_stream_capturing=_always(False),
        Stream=_Idle,
        Event=_Idle,
    )
    vars(torch.accelerator).update(
        current_device_index=_always(DEVICE.index), current_stream=_always(_Idle()), empty_cache=_always(None)
    )
    vars(torch).update(Stream=_Idle, Event=_Idle)


def _claim_in_humming(gpu: Gpu) -> None:
    """Humming, one of vLLM's kernel libraries, asks the driver itself."""
    major, minor = capability_of(gpu)
    sizes = {"sm_count": gpu.sms, "max_smem_size": gpu.smem_bytes, "l2_cache_size": gpu.l2_mb << 20}
    info = SimpleNamespace(
        index=0, name=gpu.name, is_ppu=False, sm_major=major, sm_minor=minor, sm_version=10 * major + minor, **sizes
    )
    vars(sys.modules[HUMMING])["_get_device_info_extension"] = _always(SimpleNamespace(_DeviceInfo=_always(info)))


class _Operations(torch._ops._OpNamespace):
    """Declares each of vLLM's operations when it is first named. A model names them as it is built, and calls none."""

    def __init__(self, name: str) -> None:
        super().__init__(name)  # type: ignore[no-untyped-call]
        self.library = torch.library.Library(name, "FRAGMENT")  # type: ignore[no-untyped-call]
        self.declared: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        if name in QUERIES:
            return QUERIES[name]
        with suppress(AttributeError):
            return super().__getattr__(name)
        if not name.startswith("__") and name not in self.declared:
            self.declared.add(name)  # torch looks the name up again as it defines it
            for overload in (name, f"{name}.out"):
                self.library.define(f"{overload}(Tensor x) -> Tensor")  # type: ignore[no-untyped-call]
        return super().__getattr__(name)


def _without_a_driver() -> None:
    """vLLM's compiled modules link against the driver, so on a machine with none they cannot be imported."""
    with suppress(ImportError):
        importlib.import_module(EXTENSIONS[0])
    if not hasattr(torch.ops._C, "rotary_embedding"):
        for name in EXTENSIONS:
            sys.modules.setdefault(name, ModuleType(name))
        for name in ("_C", "_moe_C", "_flashkda_C"):
            setattr(torch.ops, name, _Operations(name))


def _claim_in_vllm(gpu: Gpu) -> None:
    platforms, cuda = map(importlib.import_module, ("vllm.platforms", "vllm.platforms.cuda"))
    answers = {
        "get_device_capability": cuda.DeviceCapability(*capability_of(gpu)),
        "get_device_name": f"NVIDIA {gpu.name.upper().replace('-', ' ')}",
        "get_device_total_memory": MEMORY_BYTES,
        "device_count": MOST_GPUS,
        "logical_device_id_to_visible_device_id": DEVICE.index,
        "is_fully_connected": False,
        "is_pin_memory_available": True,
        "is_confidential_compute": False,
    }
    members = {name: staticmethod(_always(value)) for name, value in answers.items()}
    kind = type("CudaPlatform", (cuda.CudaPlatformBase,), members)
    # Modules that have imported the platform by name keep that object, so it changes its class.
    platform = vars(platforms)["_current_platform"] = platforms._current_platform or kind()
    platform.__class__ = kind


def claim(gpu: Gpu) -> DryRuntime:
    """For the rest of the process. Call it before vLLM is imported, which asks about the card as it loads."""
    dry = runtime.runtimes[DEVICE] = runtime.runtimes[META] = DryRuntime(gpu)
    vars(runtime)["current_device"] = _always(DEVICE)
    imports.when_imported(HUMMING, partial(_claim_in_humming, gpu))
    importlib.import_module("vllm")
    _without_a_driver()
    _claim_in_torch(gpu)
    _claim_in_vllm(gpu)
    return dry
