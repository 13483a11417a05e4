import re
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch

from sm12x_gemm.cli import info, main
from sm12x_gemm.jit import driver, nvrtc

VERSION_OF = info._version


@pytest.fixture
def report(monkeypatch, setenv, tmp_path, capsys):
    """Runs `info` on a healthy RTX 5070, and gives its status and the lines that tell of problems."""
    setenv(CACHE_DIR=tmp_path)
    monkeypatch.setattr(info, "_cards", lambda: [("RTX 5070", (12, 0), 48)])
    monkeypatch.setattr(info, "_version", {"sm12x-gemm": "1"}.get)
    monkeypatch.setattr(driver, "driver_version", lambda: (13, 0))
    monkeypatch.setattr(torch.version, "cuda", "13.0")

    def run():
        status, text = main(["info"]), capsys.readouterr().out
        return status, text, [line for line in text.splitlines() if "PROBLEM" in line]

    return run


def test_a_healthy_machine_has_no_problem(report, tmp_path):
    status, text, problems = report()
    assert (status, problems) == (0, [])
    assert all(fact in text for fact in ("--gpu rtx-5070", "sm_120a compiles with NVRTC 13", f"{tmp_path}: 0 kernels"))


@pytest.mark.parametrize(
    ("break_it", "advice"),
    [
        (lambda patch, folder: patch.setattr(info, "_cards", lambda: [("RTX 4090", (8, 9), 128)]), "8.9 is not supp"),
        (lambda patch, folder: patch.setattr(torch.version, "cuda", None), "Install a CUDA build"),
        (lambda patch, folder: patch.setattr(torch.version, "cuda", "14.0"), "Update the driver"),
        (lambda patch, folder: patch.setattr(nvrtc, "installed", tuple), "pip install 'nvidia-cuda-nvrtc"),
        (lambda patch, folder: patch.setenv("SM12X_GEMM_LOG", "loud"), "SM12X_GEMM_LOG='loud'"),
        (lambda patch, folder: patch.setenv("SM12X_GEMM_LOGS", "1"), "nearest is SM12X_GEMM_LOG"),
        (lambda patch, folder: folder.chmod(0o777), "chmod o-w"),
        (lambda patch, folder: (folder / "tuning.json").write_text("{"), "not valid JSON"),
        (lambda patch, folder: (folder / "calibration.json").write_text("{}"), "not a calibration file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_problem_is_told_once_with_its_fix(report, monkeypatch, tmp_path, break_it, advice):
    break_it(monkeypatch, tmp_path)
    status, _, (problem,) = report()
    assert status == 1
    assert advice in problem


@pytest.fixture
def install(monkeypatch, tmp_path):
    """install("vllm", "0.36.0") puts that engine's metadata on the path, beside this checkout's entry points."""
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    pattern = r'\[project\.entry-points\."(.+)"\]\n(\w+) = "(.+)"'
    points = [EntryPoint(name, value, group) for group, name, value in re.findall(pattern, project)]

    def install_engine(name, version):
        (file := tmp_path / "site" / f"{name}-{version}.dist-info/METADATA").parent.mkdir(parents=True)
        file.write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path / "site")
        monkeypatch.setattr(info, "_version", VERSION_OF)
        monkeypatch.setattr(info.metadata, "entry_points", lambda group: [p for p in points if p.group == group])
        return points

    return install_engine


BOTH, ASKED = "will take DeepGEMM's calls, and the layers that it can run", {"SM12X_GEMM_TAKEOVER": "1"}


@pytest.mark.parametrize(
    ("engine", "capability", "variables", "said"),
    [
        ("vllm 0.36.0", (12, 0), {}, f"{BOTH}\n"),
        ("vllm 0.35.0+cu130", (12, 1), {}, f"{BOTH}\n"),
        ("vllm 0.36.1rc1.dev5+g1a2b", (12, 1), {}, f"{BOTH}. This version is untested"),
        ("vllm 0.30.1", (12, 0), {}, "only DeepGEMM's calls: the parts need vLLM 0.35 or newer"),
        ("vllm 0.11.2", (12, 0), {}, "PROBLEM: this vLLM sends nothing to DeepGEMM on SM12x. Upgrade"),
        ("vllm 0.36.0", (9, 0), {}, "calls if DeepGEMM itself does not work: this GPU needs SM12X_GEMM_TAKEOVER=1"),
        ("vllm 0.36.0", (9, 0), ASKED, f"{BOTH}\n"),
        ("vllm 0.36.0", (10, 0), {}, "will not act: on compute capability 10.0 it runs only with"),
        ("vllm 0.36.0", None, {}, "will not act: vLLM sees no NVIDIA GPU"),
        ("vllm 0.36.0", (12, 0), {"VLLM_USE_DEEP_GEMM": "0"}, "=0 leaves on, and the layers that it can run"),
        ("vllm 0.36.0", (12, 0), {"SM12X_GEMM_DISABLE": "All"}, "and no layers, because of SM12X_GEMM_DISABLE"),
        ("vllm 0.36.0", (12, 0), {"SM12X_GEMM_TAKEOVER": "off"}, "PROBLEM: SM12X_GEMM_TAKEOVER turns the plugin off"),
        ("vllm 0.36.0", (12, 0), {"VLLM_PLUGINS": "other,sm12x_gemm"}, BOTH),
        # vLLM does not strip the names, and takes an empty list to allow none. SGLang differs in both.
        ("vllm 0.36.0", (12, 0), {"VLLM_PLUGINS": "other, sm12x_gemm"}, "PROBLEM: VLLM_PLUGINS leaves the plugin out"),
        ("vllm 0.36.0", (12, 0), {"VLLM_PLUGINS": ""}, "PROBLEM: VLLM_PLUGINS leaves the plugin out"),
        ("sglang 1.0.1", (12, 0), {"SGLANG_PLUGINS": "other, sm12x_gemm"}, "will take the layers that it can run"),
        ("sglang 1.0.1", (12, 0), {"SGLANG_PLUGINS": "other"}, "PROBLEM: SGLANG_PLUGINS leaves the plugin out"),
        ("sglang 1.0.1", (12, 0), {"SGLANG_ENABLE_JIT_DEEPGEMM": "False"}, "which costs the plugin no layer"),
        ("sglang 1.0.1", (12, 0), {"SM12X_GEMM_DISABLE": "moe,mhc"}, "only linear, bf16_linear, attention, topk,"),
        ("sglang 1.0.1", (9, 0), {}, "will not act: on Hopper the parts need SM12X_GEMM_TAKEOVER=1"),
        ("sglang 1.1.0", (12, 0), {}, "will not act: the parts are written for SGLang 1.0, and this is 1.1.0"),
        ("sglang 1.0.1", None, {}, "will not act: SGLang sees no NVIDIA GPU"),
    ],
)
def test_it_says_whether_the_plugin_will_act(report, install, monkeypatch, engine, capability, variables, said):
    install(*engine.split())
    monkeypatch.setattr(info, "_cards", lambda: [("a card", capability, 48)] if capability else [])
    monkeypatch.setattr(info, "_compilers", tuple)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    status, text, _ = report()
    assert engine in text and said in text and status == ("PROBLEM" in said)


@pytest.mark.parametrize("module", [None, "sm12x_gemm.clients.moved:register"], ids=["absent", "stale"])
def test_an_entry_point_that_leads_nowhere_is_a_problem(report, install, module):
    install("vllm", "0.36.0")[:] = [EntryPoint("sm12x_gemm", module, "vllm.general_plugins")] if module else []
    (problem,) = report()[2]
    assert "vLLM will not find the plugin. Install" in problem


def test_the_deep_gemm_inside_vllm_is_found(report, install, tmp_path):
    install("vllm", "0.35.0")
    (folder := tmp_path / "site/vllm/third_party/deep_gemm").mkdir(parents=True)
    (folder / "__init__.py").touch()
    assert f"vLLM bundles DeepGEMM in {folder}" in report()[1]
