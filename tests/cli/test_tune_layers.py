"""Tuning `linear` and `moe`."""

import pytest
from layer_calls import EXPERT_FORMS, FEW, FORMS, INTEGER_FORMS, checked, experts

from sm12x_gemm import testing
from sm12x_gemm.cli import main
from sm12x_gemm.core import build, launch, manifest, planner, runtime, tuned_plans
from sm12x_gemm.tuning import tuner


@pytest.fixture(autouse=True)
def file(tmp_path, setenv):
    setenv(TUNING=tmp_path / "tuning.json", RECORD=tmp_path / "run", EMULATE=None)
    tuned_plans.FILE.update(tmp_path / "tuning.json")
    return tmp_path / "tuning.json"


@pytest.mark.parametrize(
    ("name", "n", "k"),
    [
        *((name, *size) for name in EXPERT_FORMS for size in ((256, 384), (160, 96))),
        *((name, 256, k) for name in ("int4", "int4-zeros", "int8-32-zeros") for k in (384, 2048)),
    ],
)
def test_a_timed_case_has_the_problem_that_it_stands_for(simulated, monkeypatch, name, n, k):
    def problems_of(case):
        met.clear(), runtime.forget_calls()
        case.run()
        return list(met)

    met, form = [], (EXPERT_FORMS | INTEGER_FORMS)[name]
    monkeypatch.setattr(manifest, "record", met.append)
    monkeypatch.setattr(runtime.Runtime, "launcher", lambda *_: lambda *_: None)
    monkeypatch.setattr(launch.BoundLaunch, "parameters", lambda *_: b"")
    # One packed word does not tell its depth, so the calls refuse it. The first half of such a layer may still have it.
    is_refused = "packed" in name and k <= 128
    cases = [testing.moe(8, 4, 2, n, k, simulated, form, activation="gelu_tanh")]
    if is_refused:
        cases[0].w2 = testing.moe(8, 4, 2, n, k, simulated).w2
    elif name in FORMS | INTEGER_FORMS:
        cases += [testing.linear(8, n, k, simulated, form, quantize_input=each) for each in (None, False)]
    tunable = [problem for case in cases for problem in problems_of(case) if tuner.can_tune(problem)]
    assert tunable or is_refused
    for problem in tunable:
        assert problem in problems_of(tuner.benchmark_for(problem, simulated).make())


@pytest.mark.parametrize(
    "make",
    [
        lambda device: testing.linear(FEW, 128, 256, device),
        lambda device: testing.linear(FEW, 128, 256, device, FORMS["nvfp4"]),
        lambda device: experts(FEW, device, "nvfp4"),
    ],
    ids=["fp8", "nvfp4", "moe"],
)
def test_later_calls_run_what_tune_stored(simulated, file, monkeypatch, launches, make):
    def two_candidates(problem, gpu):
        default = planner.plan(problem, gpu)
        rival = next(plan for plan in candidates(problem, gpu) if plan not in planner.all_plans(problem, gpu))
        fast.add(rival)
        return default, rival

    case, candidates, fast = make(simulated), planner.candidates, set()
    checked(case)
    monkeypatch.setattr(planner, "candidates", two_candidates)
    monkeypatch.setattr(tuner, "microseconds", lambda case, rivals, *_: [5 if p in fast else 10 for p in rivals])
    monkeypatch.setattr(build, "build_all", lambda *_, **__: None)
    assert main(["tune", "--manifest", str(file.with_name("run")), "--max-m", "8"]) == 0
    launches.clear(), runtime.forget_calls()
    checked(case)
    assert launches and set(launches) <= fast


@pytest.mark.gpu
def test_tune_on_the_gpu(device, file, capsys):
    cases = [testing.linear(20, 512, 1024, device, FORMS[name]) for name in ("fp8", "nvfp4")]
    cases.append(testing.moe(20, 16, 4, 1024, 256, device, FORMS["mxfp4"]))
    for case in cases:
        checked(case)
    assert main(["tune", "--manifest", str(file.with_name("run")), "--max-m", "32"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if "->" in line]
    assert len(lines) == 5 * 3  # three ranges for FP8 on either side of the crossing, NVFP4 and each half
    assert len(tuned_plans.FILE.read(file)) == sum("tuned" in line for line in lines)
    for case in cases:
        checked(case)
