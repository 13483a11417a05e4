"""What lets a client's Python files run without its compiled parts. Import this before the client.

test_clients.py starts a process for each client, with its folder in TEST_CLIENT.
"""

import importlib.abc
import importlib.machinery
import os
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import pytest
import torch

from sm12x_gemm.base.settings import state
from sm12x_gemm.core import runtime
from sm12x_gemm.jit import nvrtc

ROOT = Path(__file__).absolute().parents[2]
CLIENT = Path(os.environ["TEST_CLIENT"])
ON_GPU = torch.cuda.device_count() > 0  # is_available() would initialise the driver

ABSENT = (
    "vllm._C",
    "vllm._C_stable_libtorch",
    "vllm._moe_C",
    "vllm._moe_C_stable_libtorch",
    "vllm._qutlass_C",
    "vllm.vllm_flash_attn",
    "vllm.entrypoints.mcp",
    "vllm.reasoning",
    "llguidance",
    "meteorjson",
    "xgrammar",
)


class Placeholder(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, type(name, (), {}) if name[0].isupper() else MagicMock(name=name))
        return getattr(self, name)


class Placeholders(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{absent}.") for absent in ABSENT):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Placeholder(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Placeholders())
sys.path += [str(CLIENT), str(CLIENT.parent / "dependencies")]
if not ON_GPU:
    # With no GPU named, vLLM keeps Triton, whose interpreter then runs its kernels.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


# Each start of a plugin would compile a sample again.
_working_compiler = cache(nvrtc.working_compiler)


@pytest.fixture
def loaded_plans(monkeypatch):
    """The plans that were loaded ahead. To save time, each is really built only if it is launched."""
    plans, function = set(), runtime.Runtime.function
    monkeypatch.setattr(runtime.Runtime, "load_all", lambda self, wanted: plans.update(wanted))
    monkeypatch.setattr(runtime.Runtime, "function", lambda self, plan: state.compile_only or function(self, plan))
    monkeypatch.setattr(nvrtc, "working_compiler", _working_compiler)
    return plans


def pytest_terminal_summary(terminalreporter):
    """The errors and times that tests measured."""
    for report in (*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")):
        for name, value in report.user_properties:
            terminalreporter.write_line(f"{report.head_line}: {name} {value}")
