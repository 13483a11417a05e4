"""A model as the parts see it, and how they read SGLang's settings."""

import importlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ..parts import named_backend
from ..report import Flag

SRT = "sglang.srt"
# SGLang's models reach into their layers, each in ways of its own. The code of these is known to suit the parts.
ARCHITECTURES = (
    "DeepseekV3ForCausalLM",
    "DeepseekV32ForCausalLM",
    "DeepseekV4ForCausalLM",
    "GlmMoeDsaForCausalLM",
    "LlamaForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration",
)


def why_unread(config: Any, architecture: str) -> str | None:
    # V4.1 runs in V4's class, with other caches and other hyper-connections.
    if config.hf_config.model_type == "deepseek_v41":
        return "not tested with DeepSeek V4.1"
    return None if architecture in ARCHITECTURES else f"not tested with {architecture}"


@dataclass
class Model:
    """A model that SGLang has built, and has yet to load."""

    root: torch.nn.Module
    config: Any  # SGLang's ModelConfig
    device: torch.device
    capability: tuple[int, int]  # as SGLang sees it

    @property
    def is_sm12x(self) -> bool:
        return self.capability[0] == 12

    @cached_property
    def modules(self) -> dict[str, Any]:
        """Vision and audio towers are left out: they only see many rows, and call their layers in other ways."""
        return {name: each for name, each in self.root.named_modules() if not re.search("visual|vision|audio", name)}

    @property
    def why_unread(self) -> str | None:
        return why_unread(self.config, type(self.root).__name__)

    @property
    def must_load_every_layer(self) -> bool:
        """A model whose code has not been read may build layers that it neither loads nor calls."""
        return not self.why_unread and setting("load_format") != "dummy"

    def one_row(self, k: int) -> torch.Tensor:
        return torch.empty((1, k), dtype=self.config.dtype, device=self.device)


def module(name: str) -> Any:
    return importlib.import_module(f"{SRT}.{name}")


def _flag(name: str) -> str:
    return "--" + name.replace("gemm_runner", "gemm").replace("_", "-")


def setting(name: str) -> Any:
    """A server argument, after SGLang has filled in its defaults."""
    return module("runtime_context").get_context().config_leaf(name)


def typed_backend(*names: str) -> Flag | None:
    """The first of these server arguments with which the user, and not SGLang, has chosen a kernel."""
    arguments = module("runtime_context").get_server_args()
    return named_backend({_flag(name): getattr(arguments, name) for name in names})


def variable(name: str) -> Any:
    """One of SGLang's environment variables, which has get() and is_set()."""
    return getattr(module("environ").envs, name)


def why_untested(tested: Mapping[str, tuple[object, ...]]) -> str | None:
    """Names the first server argument that is on and has none of its tested values."""
    for name, values in tested.items():
        if (value := setting(name)) and value not in values:
            shown = f" {value}" if type(value) in (str, int, float) else ""
            return f"not tested with {_flag(name)}{shown}"
    return None
