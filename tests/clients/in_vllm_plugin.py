"""What the plugin decides, seen through vLLM's own loader and gate."""

import logging
import os
import subprocess
import sys
from subprocess import PIPE, STDOUT
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from vllm_host import VERSION, Platform, envs, fp8_utils, gate, plugins

import sm12x_gemm
from sm12x_gemm.base.environment import environment
from sm12x_gemm.clients.vllm import deep_gemm_calls, plugin
from sm12x_gemm.clients.vllm.model import LOADER
from sm12x_gemm.core import runtime
from sm12x_gemm.jit import nvrtc

CARD = "12.0"
since_35 = pytest.mark.skipif(VERSION < "0.35", reason="came with 0.35")
QWEN = ("qwen3_5_text", "qwen3_5_moe_text")
REQUANTISER = fp8_utils.requant_weight_ue8m0_inplace


def is_ours():
    return getattr(sys.modules.get("deep_gemm"), "fp8_gemm_nt", None) is sm12x_gemm.fp8_gemm_nt


def requantises():
    return fp8_utils.requant_weight_ue8m0_inplace is REQUANTISER


def compile_key():
    return str(envs.compile_factors())


@pytest.fixture
def install_other(server, tmp_path):
    """Another DeepGEMM, with this source, and an nvcc of this release."""

    def install(source="def fp8_gemm_nt(*args, **kwargs): pass", nvcc="13.0"):
        (tmp_path / "site/deep_gemm").mkdir()
        (tmp_path / "site/deep_gemm/__init__.py").write_text(source)
        if nvcc:
            (tmp_path / "bin").mkdir()
            (tmp_path / "bin/nvcc").write_text(f"#!/bin/sh\necho release {nvcc}\n")
            (tmp_path / "bin/nvcc").chmod(0o755)

    return install


@pytest.mark.parametrize("card", ["12.0", "12.1"])
def test_takes_over_on_sm12x(server, card):
    server.claim(card)
    assert not gate.is_deep_gemm_supported()
    assert all(map(gate.should_auto_disable_deep_gemm, QWEN))
    line = server.start(card)
    assert line.startswith(f"INFO sm12x_gemm {sm12x_gemm.__version__} replaces DeepGEMM, with weights and scales as")
    assert is_ours() and gate.is_deep_gemm_supported() and not requantises()
    assert not any(map(gate.should_auto_disable_deep_gemm, QWEN))
    assert gate.is_deep_gemm_e8m0_used()  # which keeps small MoE batches here


@pytest.mark.parametrize("variables", [{}, {"SM12X_GEMM_TAKEOVER": "1"}])
def test_old_version_must_be_upgraded_for_sm12x(server, monkeypatch, variables):
    monkeypatch.setattr(Platform, "support_deep_gemm", lambda self: False)
    line = server.start("12.0", **variables)
    assert line.startswith("WARNING") and "Upgrade vLLM to 0.24" in line
    assert not is_ours() and requantises()


@pytest.mark.parametrize(
    ("other", "taken"),
    [
        (None, True),
        ({}, False),
        ({"nvcc": None}, True),
        ({"source": "raise ImportError('undefined symbol')"}, True),
        pytest.param({"nvcc": "12.4"}, True, marks=since_35),
    ],
)
def test_takes_over_on_hopper_unless_deep_gemm_works(server, install_other, monkeypatch, other, taken):
    # The copy inside vLLM has no binary here, and finding that out takes seconds.
    monkeypatch.setitem(sys.modules, "vllm.third_party.deep_gemm", None)
    if other is not None:
        install_other(**other)
    line = server.start("9.0")
    assert ("replaces DeepGEMM" if taken else "DeepGEMM works here") in line
    assert is_ours() == taken != requantises()
    assert taken or "deep_gemm" not in sys.modules
    assert gate.is_deep_gemm_supported()


@pytest.mark.parametrize(
    ("card", "setting", "said"),
    [
        ("10.0", "", "only with SM12X_GEMM_TAKEOVER=1"),
        ("10.0", "1", "replaces DeepGEMM"),
        ("9.0", " On ", "replaces DeepGEMM"),
        (CARD, "0", "SM12X_GEMM_TAKEOVER is 0"),
        ("8.9", "1", "8.9 is not supported"),
    ],
)
def test_takeover_by_hand(server, install_other, card, setting, said):
    install_other()
    assert said in server.start(card, SM12X_GEMM_TAKEOVER=setting)
    assert is_ours() == (said == "replaces DeepGEMM") != requantises()


def test_stays_out_without_an_nvidia_gpu(server, monkeypatch):
    monkeypatch.setattr(Platform, "is_cuda", lambda self: False)
    assert "sees no NVIDIA GPU" in server.start(CARD)
    assert not is_ours()


def test_stays_out_without_nvrtc(server, monkeypatch):
    monkeypatch.setattr(nvrtc, "installed", tuple)
    assert "pip install 'nvidia-cuda-nvrtc" in server.start(CARD)
    assert not is_ours() and requantises()


def test_replaces_a_deep_gemm_that_vllm_has_loaded(server, install_other):
    install_other()
    server.claim(CARD)
    assert gate.is_deep_gemm_e8m0_used() and not is_ours()
    server.start(CARD, SM12X_GEMM_TAKEOVER="1")
    assert gate.get_mk_alignment_for_contiguous_layout() == [128, 128]
    assert gate._fp8_gemm_nt_impl is sm12x_gemm.fp8_gemm_nt


def test_twice_is_once(server):
    server.start(CARD)
    key, module = compile_key(), sys.modules["deep_gemm"]
    plugins.plugins_loaded = False
    plugins.load_general_plugins()
    assert len(server.lines) == 1 and compile_key() == key and sys.modules["deep_gemm"] is module


def test_line_is_printed_before_vllm_sets_up_its_log(server, monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [])
    server.lines.append(None)
    assert server.start(CARD) is None
    assert capsys.readouterr().err.count("replaces DeepGEMM") == 1


def test_compiled_graphs_are_not_shared_between_modes(server):
    os.environ["VLLM_USE_DEEP_GEMM_E8M0"] = "1"
    keys = [compile_key()]
    for requantise in "10":
        server.start(CARD, **{plugin.REQUANTISE: requantise})
        keys.append(compile_key())
    assert len(set(keys)) == 3


def test_a_vllm_with_only_a_hash_of_its_variables_gets_the_mark_too():
    old = SimpleNamespace(compute_hash=lambda: "theirs")
    assert deep_gemm_calls.mark_compile_cache(old, "exact") is None
    assert old.compute_hash() == "theirs sm12x_gemm exact"


def test_users_switch_wins(server):
    assert "VLLM_USE_DEEP_GEMM=0" in server.start(CARD, VLLM_USE_DEEP_GEMM="0")
    assert not gate.is_deep_gemm_supported()
    assert is_ours()  # for the indexer, which has no other kernel


def test_user_may_ask_for_requantised_weights(server):
    assert "requantised, as VLLM_USE_DEEP_GEMM_E8M0=1 asks" in server.start(CARD, VLLM_USE_DEEP_GEMM_E8M0="1")
    assert is_ours() and requantises()
    assert all(map(gate.should_auto_disable_deep_gemm, QWEN))


def test_user_may_turn_e8m0_off(server):
    server.start(CARD, VLLM_USE_DEEP_GEMM_E8M0="0")
    assert gate.is_deep_gemm_supported() and not gate.is_deep_gemm_e8m0_used()


def test_workers_know_that_vllm_and_not_the_user_set_e8m0(server):
    first = server.start(CARD)
    assert server.start(CARD, VLLM_USE_DEEP_GEMM_E8M0="1") == first


def test_vllms_batch_invariance_becomes_ours(server):
    server.start(CARD, VLLM_BATCH_INVARIANT="1")
    assert environment().batch_invariant


def test_ray_workers_get_our_settings(server):
    from vllm.ray.ray_env import get_env_vars_to_copy

    server.start(CARD)
    assert {"SM12X_GEMM_CACHE_DIR", plugin.REQUANTISE} <= get_env_vars_to_copy()


@since_35
def test_nvcc_check_renamed(server, monkeypatch):
    monkeypatch.delattr(gate, "_deep_gemm_nvcc_path")
    monkeypatch.setattr(gate, "is_deep_gemm_supported", lambda: False)
    line = server.start(CARD)
    assert line.startswith("WARNING") and "there is no vllm.utils.deep_gemm._deep_gemm_nvcc_path" in line
    assert requantises() and not gate.is_deep_gemm_e8m0_used()


@pytest.mark.parametrize(
    ("module", "name"),
    [(fp8_utils, REQUANTISER.__name__), (gate, deep_gemm_calls.EXCLUDED), (envs, "compile_factors")],
    ids=["requantiser", "exclusions", "compile key"],
)
def test_other_names_gone(server, monkeypatch, module, name):
    monkeypatch.delattr(module, name)
    line = server.start(CARD)
    assert line.startswith("WARNING") and name in line
    assert is_ours() and gate.is_deep_gemm_supported()
    if module is fp8_utils:
        assert all(map(gate.should_auto_disable_deep_gemm, QWEN))
    assert (module is envs) == envs.VLLM_DISABLE_COMPILE_CACHE


def test_gate_module_gone(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, deep_gemm_calls.GATE, None)
        line = server.start(CARD)
    assert line.startswith("WARNING") and deep_gemm_calls.GATE in line
    assert not is_ours() and requantises()


@pytest.fixture
def loader(monkeypatch):
    """In place of vLLM's module, which is slow to import. A test says how `load_model` calls `initialize_model`."""
    module = SimpleNamespace(initialize_model=Mock())
    module.BaseModelLoader = type("BaseModelLoader", (), {"load_model": lambda self, build: build()})
    monkeypatch.setitem(sys.modules, LOADER, module)
    return module


def test_without_parts_the_logits_are_still_loaded_with_the_model(loader, serve, server, monkeypatch):
    """With --enforce-eager nothing else would load them before the first request."""
    monkeypatch.setattr(runtime.Runtime, "load_all", lambda self, wanted: plans.update(wanted))
    plans, fields = set(), SimpleNamespace(index_n_heads=32, index_head_dim=128, index_topk=2048)
    options = {"vllm_config": object(), "model_config": SimpleNamespace(hf_text_config=fields, dtype=torch.float32)}
    build = loader.initialize_model
    serve(CARD, VLLM_DEEP_GEMM_WARMUP="relax")
    model = loader.BaseModelLoader().load_model(lambda: loader.initialize_model(**options))
    assert model is build.return_value and loader.initialize_model is build
    build.assert_called_once_with(**options)
    reason = "the model's dtype is torch.float32" if VERSION >= "0.35" else f"0.35 or newer, and this is {VERSION}"
    assert server.lines[-1].startswith("INFO") and reason in server.lines[-1]
    assert {plan.page for plan in plans if plan.template == "logits/logits.cu"} == {0, 64}


def test_a_configuration_that_has_changed_still_loads(loader, serve, server):
    serve(CARD)
    options = {"vllm_config": object(), "model_config": SimpleNamespace(hf_text_config=object(), dtype=torch.bfloat16)}
    model = loader.BaseModelLoader().load_model(lambda: loader.initialize_model(**options))
    assert model is loader.initialize_model.return_value and "runs no part of this model" in server.lines[-1]


def test_a_loader_that_has_changed_still_loads(loader, server):
    server.start(CARD)
    model = loader.BaseModelLoader().load_model(lambda: loader.initialize_model("by position"))
    assert model is loader.initialize_model.return_value
    assert server.lines[-1].startswith("WARNING") and "initialize_model build it" in server.lines[-1]


def test_a_loader_without_the_name_is_left_alone(loader, server):
    del loader.initialize_model
    load_model = loader.BaseModelLoader.load_model
    assert "replaces DeepGEMM" in server.start(CARD) and loader.BaseModelLoader.load_model is load_model
    assert server.lines[0].startswith("WARNING") and "initialize_model cannot be found" in server.lines[0]


def test_torch_is_not_asked_to_initialise_cuda(server, monkeypatch):
    monkeypatch.setattr(torch.cuda, "_lazy_init", initialise := Mock(side_effect=RuntimeError))
    assert "replaces DeepGEMM" in server.start(CARD)
    assert not initialise.called


@pytest.mark.gpu
@since_35
def test_driver_is_not_initialised(server):
    """In a new process, since the fixtures have initialised it in this one."""
    script = """if True:
        import vllm_host
        from cuda.bindings import driver
        print("before", driver.cuDeviceGetCount()[0].name)
        vllm_host.plugins.load_general_plugins()
        print("after", driver.cuDeviceGetCount()[0].name)
    """
    variables = os.environ | {"PYTHONPATH": os.pathsep.join((sys.path[0], os.environ["PYTHONPATH"]))}
    said = subprocess.run([sys.executable, "-c", script], env=variables, stdout=PIPE, stderr=STDOUT, text=True).stdout
    assert "replaces DeepGEMM" in said and "after CUDA_ERROR_NOT_INITIALIZED" in said, said
