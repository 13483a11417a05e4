"""What the engines' plugins share."""

import pytest
import torch

import sm12x_gemm
from sm12x_gemm.base.environment import PARTS
from sm12x_gemm.clients import parts
from sm12x_gemm.core import build, planner, runtime
from sm12x_gemm.ops.mhc.problem import MhcProblem
from sm12x_gemm.ops.topk.problem import TopkProblem


@pytest.mark.parametrize(
    ("typed", "off"),
    [("moe", {"moe"}), (" Top-K, BF16-linear ;mHC,", {"topk", "bf16_linear", "mhc"}), ("ALL", set(PARTS)), ("", set())],
)
def test_parts_are_turned_off_as_people_type_them(setenv, typed, off):
    setenv(DISABLE=typed)
    assert {part for part in PARTS if parts.why_unwanted(part)} == off


def test_an_unknown_part_is_answered_with_the_known_ones(setenv):
    setenv(DISABLE="moe,experts")
    with pytest.raises(ValueError, match=r"SM12X_GEMM_DISABLE='moe,experts' is not valid.*moe, linear, bf16_linear"):
        parts.why_unwanted("moe")


def test_a_named_backend_wins(setenv):
    setenv()
    assert parts.why_unwanted("moe", {"--a": None, "--b": " Auto"}) is None
    assert parts.why_unwanted("moe", {"--a": "auto", "--b": "triton"}) == "--b is triton"


def test_loading_builds_every_size_and_launches_nothing(simulated, launches, monkeypatch):
    here = runtime.runtime_for(simulated)
    assert here.target.block_scaled and here.max_cluster > 1  # the probes have then run
    monkeypatch.setattr(here.device, "load", lambda *args: None)
    monkeypatch.setattr(build, "build_all", lambda sources: None)
    assert parts.load_kernels(lambda: sm12x_gemm.indexer_topk(torch.zeros(1, 8), torch.ones(1).int(), 4)) is None
    assert set(here.functions) == set(planner.all_plans(TopkProblem(), here.gpu))
    assert not launches
    assert not sm12x_gemm.get_compile_mode()


def test_a_refusal_is_the_reason(simulated):
    x, weight = torch.zeros(1, 12).bfloat16(), torch.zeros(8, 12).to(torch.float8_e4m3fn)
    assert "K must be a multiple" in parts.load_kernels(lambda: sm12x_gemm.linear(x, weight, torch.ones(1)))
    assert "hidden size must be" in parts.load_problems([MhcProblem(1, 100, "pre")], simulated)
    assert not sm12x_gemm.get_compile_mode()


def test_kernels_that_may_not_be_compiled_are_the_reason(simulated, setenv, monkeypatch, tmp_path):
    setenv(NO_COMPILE=1, CACHE_DIR=tmp_path)
    monkeypatch.setattr(runtime.runtime_for(simulated).device, "load", lambda source, cubin, _: cubin(source))
    assert parts.load_problems([TopkProblem()], simulated) == parts.NOT_CACHED


def test_the_line_gives_each_reason_once():
    report = parts.Report("vLLM")
    assert report.line() == "runs no part of this model"
    outcomes = [("moe", None), ("linear", None), ("linear", "odd"), ("topk", "off"), ("mhc", "off")]
    assert [report.note(*outcome) for outcome in outcomes] == [True, True, False, False, False]
    assert report.line() == "runs moe, linear (1 of 2 layers). Left to vLLM: linear (odd); topk, mhc (off)"
