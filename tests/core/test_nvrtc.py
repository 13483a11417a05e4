import os
from pathlib import Path

import pytest
import torch

from sm12x_gemm.core import build
from sm12x_gemm.jit import driver, nvrtc
from sm12x_gemm.jit.nvrtc import Compiler, NvrtcError
from sm12x_gemm.jit.source import Source

V12_4, V12_8, V12_9, V13 = (Compiler(v, Path()) for v in ((12, 4, 127), (12, 8, 93), (12, 9, 86), (13, 0, 88)))
SOURCE = Source("fill", "sm_120a", "plain", 'extern "C" __global__ void fill(float* x) { *x = 1; }')


@pytest.mark.parametrize(
    ("arch", "compilers", "driver_cuda", "torch_cuda", "chosen"),
    [
        ("sm_120a", [V13, V12_8], (12, 8), "12.8", V12_8),
        ("sm_120a", [V13, V12_9], (12, 8), "12.9", V12_9),
        ("sm_120a", [V12_8, V13], (13, 0), "12.8", V13),
        ("sm_90a", [V13], (14, 1), "13.0", V13),
        ("sm_120a", [V13, V12_8], None, "12.8", V12_8),
        ("sm_120a", [V13, V12_8], None, None, V13),
        ("sm_121a", [V13, V12_8], None, "12.8", V13),
        ("sm_90a", [V13, V12_4], None, "12.4", V13),
    ],
)
def test_the_choice_follows_the_driver_and_then_torch(arch, compilers, driver_cuda, torch_cuda, chosen):
    assert nvrtc.choose(arch, compilers, driver_cuda, torch_cuda) == chosen


@pytest.mark.parametrize(
    ("arch", "compilers", "driver_cuda", "message"),
    [
        ("sm_121a", [V12_8], (13, 0), r"needs NVRTC 12\.9.*Found: NVRTC 12\.8\.93.*'nvidia-cuda-nvrtc>=13\.0,<14'"),
        ("sm_120a", [V13, V12_4], (12, 8), r"CUDA 12\.8.*13\.0\.88, NVRTC 12\.4\.127.*'nvidia-cuda-nvrtc-cu12>=12\.8,"),
        ("sm_90a", [V13, V12_8], (12, 4), r"driver runs CUDA 12\.4.*needs CUDA 12\.8"),
        ("sm_90a", [], None, "Found: none"),
    ],
)
def test_what_is_too_old_is_named_with_what_is_needed(arch, compilers, driver_cuda, message):
    with pytest.raises(NvrtcError, match=message):
        nvrtc.choose(arch, compilers, driver_cuda, None)


def test_a_folder_without_a_wheel_is_named(tmp_path):
    with pytest.raises(NvrtcError, match=str(tmp_path)):
        Compiler.at(tmp_path)


@pytest.fixture
def machine(monkeypatch, setenv, tmp_path):
    """machine(driver_cuda, torch_cuda) plays one that has the real NVRTC 12.8 and 13."""
    found = [Compiler.at(folder) for folder in os.environ.get("TEST_NVRTC_DIRS", "").split(os.pathsep) if folder]
    found += nvrtc.installed()
    if {compiler.major for compiler in found} != {12, 13}:
        pytest.skip("needs an NVRTC 12 and an NVRTC 13, installed or in TEST_NVRTC_DIRS")
    setenv(CACHE_DIR=tmp_path)
    monkeypatch.setattr(nvrtc, "installed", lambda: found)

    def play(driver_cuda, torch_cuda):
        monkeypatch.setattr(driver, "driver_version", lambda: driver_cuda)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)

    return play


def test_a_driver_for_cuda_12_8_never_gets_a_cuda_13_cubin(machine):
    machine((13, 0), "12.8")
    assert b"release 13." in build.cubin(SOURCE)
    machine((12, 8), "12.8")
    assert b"release 12.8" in build.cubin(SOURCE)


@pytest.mark.parametrize("driver_cuda", [(12, 8), (13, 0)])
def test_a_cache_built_with_no_driver_hits_under_either_driver(machine, setenv, driver_cuda):
    machine(None, "12.8")
    image = build.cubin(SOURCE)
    setenv(NO_COMPILE=1)
    machine(driver_cuda, "12.8")
    assert build.cubin(SOURCE) == image


def test_an_old_driver_does_not_stop_a_build_for_another_machine(machine):
    machine((12, 8), "12.8")
    assert b"release 13." in build.cubin(Source("fill", "sm_121a", "plain", SOURCE.text))


def test_a_record_is_computed_again_under_another_compiler(machine):
    machine((13, 0), None)
    assert build.kept("verdict", "sm_120a", "card", lambda: b"13") == b"13"
    machine((12, 8), None)
    assert build.kept("verdict", "sm_120a", "card", lambda: b"12") == b"12"
