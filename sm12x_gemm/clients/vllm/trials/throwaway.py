"""What every trial needs: a configuration that its layer may write to, and random values that disturb no other draw."""

import copy
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ....core import runtime
from ....prewarm.trials import HIDDEN
from ....weights.conversion import quantised
from ....weights.schemes import Scheme
from ...seams import ChangedSeamError, Seam
from .. import warm_up
from ..model import Model

TOKENS = 3
MOST_TOKENS, MOST_REQUESTS = 64, 4  # vLLM sizes its buffers by these
PROCESS_WEIGHTS = Seam("vllm.model_executor.model_loader.utils:process_weights_after_loading")


def changed(section: Any, **values: object) -> Any:
    """A copy of one of vLLM's configurations, with these values and with lists, sets and dicts of its own."""
    result = copy.copy(section)
    containers = {name: copy.copy(each) for name, each in vars(section).items() if isinstance(each, dict | list | set)}
    vars(result).update(containers | values)
    return result


@contextmanager
def configuration(model: Model, **sections: object) -> Iterator[Any]:
    """Makes a copy of the model's configuration the current one, since a new layer registers itself there."""
    real = model.config
    own = {
        "compilation_config": changed(real.compilation_config, static_forward_context={}, static_all_moe_layers=[]),
        "kernel_config": changed(real.kernel_config, enable_jit_warmup=False),
        "parallel_config": changed(real.parallel_config, data_parallel_size=1),
        "scheduler_config": changed(
            real.scheduler_config, max_num_batched_tokens=MOST_TOKENS, max_num_seqs=MOST_REQUESTS
        ),
        "speculative_config": None,
    }
    config = changed(real, **own | sections)
    with (
        importlib.import_module("vllm.config").set_current_vllm_config(config),
        warm_up.nothing_ahead(),
        torch.no_grad(),
    ):
        yield config


@contextmanager
def forward_pass(config: Any, metadata: object = None, **step: Any) -> Iterator[None]:
    """vLLM builds a model with the GPU as torch's default device, but does not run it so."""
    with (
        torch.device("cpu"),
        importlib.import_module("vllm.forward_context").set_forward_context(metadata, config, **step),
    ):
        yield


def require_same_method(tiny: Any, real: Any) -> None:
    if type(tiny.quant_method) is not type(real.quant_method):
        raise ChangedSeamError(f"vLLM gave it {type(tiny.quant_method).__name__}")


def finish_loading(model: Model, layer: torch.nn.Module) -> None:
    PROCESS_WEIGHTS.find()(torch.nn.ModuleList([layer]), model.model_config, runtime.current_device())


class Draws:
    """Seeded values on the CPU."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")

    def tokens(self, size: float = 1.0) -> Tensor:
        return (self.normal(TOKENS, HIDDEN) * size).bfloat16()

    def weight(self, scheme: Scheme, n: int, k: int, size: float) -> dict[str, Tensor]:
        """A checkpoint's tensors by their names' ends. Blocks and parts differ in size, so a misplaced scale shows."""
        sizes = (self.normal(n // 128, 1, k // 128, 1) / 2).exp2() * size / k**0.5
        with torch.device("cpu"):
            tensors = quantised(scheme, (self.normal(n // 128, 128, k // 128, 128) * sizes).view(n, k))
            specs = scheme.tensors(n, k)
            if scheme.scales and scheme.scales.is_ue8m0:
                name = list(specs)[1]
                tensors[name] = tensors[name].to(torch.float8_e8m0fnu)
            if scheme.type == "bf16":
                return {"weight": tensors["weight"].bfloat16()}
            return {name: tensor.view(specs[name].dtype) for name, tensor in tensors.items()}
