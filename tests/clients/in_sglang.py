"""SGLang's deep_gemm_wrapper, in a process that `sm12x-gemm run` started."""

import importlib
import sys
import time

import pytest
import stand_ins
import torch

import sm12x_gemm
from sm12x_gemm import testing
from sm12x_gemm.testing import BF16, FORMATS

WRAPPER = "sglang.srt.layers.deep_gemm_wrapper"
N, K = 192, 256
GPUS = {120: "rtx-pro-6000", 90: "h100"}


@pytest.fixture(params=[120, pytest.param(90, marks=pytest.mark.gpu)])
def wrapper(request, device, play, monkeypatch, tmp_path):
    """SGLang decides whether it has DeepGEMM as this module is imported."""
    if request.param == 90 and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    play(GPUS[request.param])
    for variable in ("SGLANG_CACHE_DIR", "SGLANG_DG_CACHE_DIR", "DG_JIT_CACHE_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    importlib.import_module(WRAPPER)
    from sglang.srt import runtime_context, utils

    monkeypatch.setattr(utils, "is_cuda", lambda: True)
    monkeypatch.setattr(utils, "get_device_sm", lambda: request.param)
    with runtime_context.override_platform(is_sm100=False):
        _, compile_utils, entrypoint = (
            importlib.reload(sys.modules[f"{WRAPPER}.{name}"]) for name in ("configurer", "compile_utils", "entrypoint")
        )
    assert entrypoint.ENABLE_JIT_DEEPGEMM and entrypoint.deep_gemm.fp8_gemm_nt is sm12x_gemm.fp8_gemm_nt
    assert (request.param == 120) == entrypoint.DEEPGEMM_SCALE_UE8M0
    # Its warm-up allocates on "cuda".
    monkeypatch.setattr(compile_utils, "_ENABLE_JIT_DEEPGEMM_PRECOMPILE", False)
    if not stand_ins.ON_GPU:
        monkeypatch.setattr(entrypoint, "_ensure_cuda", lambda pair: pair)
    return entrypoint


def test_dense(wrapper, device, launches):
    case = testing.dense(5, N, K, device)
    wrapper.gemm_nt_f8f8bf16((case.a[0], wrapper.get_mn_major_tma_aligned_tensor(case.a[1])), case.b, case.d)
    case.check(*launches)


def test_mxfp8(wrapper, device, launches):
    case = testing.dense(5, N, K, device, FORMATS["mxfp8"])
    wrapper.gemm_nt_mxfp8_f8f8bf16(case.a, case.b, case.d)
    case.check(*launches)


def test_bf16(wrapper, device, launches):
    case = testing.dense(5, N, K, device, BF16, dtype=torch.float32)
    wrapper.gemm_nt_bf16bf16f32(case.a, case.b, case.d)
    case.check(*launches)


def test_contiguous(wrapper, device, launches):
    alignment = wrapper.get_contiguous_layout_alignment(12, 3)
    with wrapper.contiguous_layout_alignment_scope(alignment):
        case = testing.contiguous([3, 0, 9], N, K, device)
        wrapper.grouped_gemm_nt_f8f8bf16_contig(case.a, case.b, case.d, *case.after)
        case.check(launches[-1], padding=False)  # it is zeroed unless the plugin has seen a model built
    assert alignment < 128 == sm12x_gemm.get_mk_alignment_for_contiguous_layout()


def test_masked(wrapper, device, launches):
    case = testing.masked([3, 0, 9], 16, N, K, device)
    with wrapper.configure_deep_gemm_num_sms(2):
        assert wrapper.grouped_gemm_nt_f8f8bf16_masked(case.a, case.b, case.d, *case.after) is None
    case.check(*launches)


def test_prenorm(wrapper, device, launches):
    case = testing.prenorm(5, 24, K, device, splits=2)
    wrapper.tf32_hc_prenorm_gemm(case.a, case.b, case.output.tensor, case.squares.tensor, 2)
    case.check(*launches)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dense", "masked"])
def test_warm_up_over_every_m_from_a_cold_cache(wrapper, device, kind, setenv, launches, tmp_path, record_property):
    setenv(CACHE_DIR=tmp_path / "cold")
    wrapper.compile_utils._ENABLE_JIT_DEEPGEMM_PRECOMPILE = True
    assert list(range(1, 16385)) == wrapper.compile_utils._BUILTIN_M_LIST
    if kind == "dense":
        case, call = testing.dense(5, 2112, 7168, device), wrapper.gemm_nt_f8f8bf16
    else:
        case, call = testing.masked([3, 0, 9], 16, 4096, 7168, device), wrapper.grouped_gemm_nt_f8f8bf16_masked
    start = time.perf_counter()
    call(case.a, case.b, case.d, *case.after)
    record_property("seconds", seconds := time.perf_counter() - start)
    case.check(*launches)  # which takes only one
    assert len(launches) == 1 and len(list(tmp_path.glob("cold/**/*.cubin"))) > 1 and seconds < 10
