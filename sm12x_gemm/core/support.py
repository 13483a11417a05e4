"""Whether the kernels can run here, known before any weight is loaded."""

from typing import NamedTuple

import torch

from ..base.environment import environment
from ..base.gpus import UnsupportedGpuError, gpu_for
from ..jit import nvrtc
from . import calibration, runtime, tuned_plans


class Support(NamedTuple):
    """True or false as `supported` is."""

    supported: bool
    reason: str = ""  # why not

    def __bool__(self) -> bool:
        return self.supported


def for_capability(capability: tuple[int, int]) -> Support:
    """The answer for a GPU of this compute capability. It does not initialise CUDA."""
    try:
        environment()
        gpu = gpu_for(capability, sms=1)
        nvrtc.working_compiler(gpu.arch)
        # A bad file would fail the first call.
        tuned_plans.FILE.in_force()
        calibration.FILE.in_force()
    except (ValueError, UnsupportedGpuError, nvrtc.NvrtcError) as error:
        return Support(False, str(error))
    return Support(True)


def _capability(device: torch.device) -> tuple[int, int]:
    if device in runtime.runtimes:
        return runtime.runtimes[device].device.capability
    if device.type != "cuda":
        raise UnsupportedGpuError(f"{device} is not a CUDA device")
    if torch.version.hip:
        raise UnsupportedGpuError(f"torch {torch.__version__} is built for AMD GPUs")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise UnsupportedGpuError(f"there is no {device}: torch {torch.__version__} sees {count} CUDA GPUs")
    return torch.cuda.get_device_capability(device)


def is_supported(device: torch.device | str | int | None = None) -> Support:
    """Whether `device`, or the current GPU, and this machine's driver, NVRTC and settings can run the kernels."""
    try:
        if isinstance(device, int):
            device = f"cuda:{device}"
        return for_capability(_capability(runtime.current_device() if device is None else torch.device(device)))
    except RuntimeError as error:  # torch's too, as for a driver that is too old for it
        return Support(False, str(error))
