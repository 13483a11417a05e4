"""What a release promises. Each folder here holds the documented interface of one commit, and files that it wrote."""

import importlib
import json
import pkgutil
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import interface
import pytest

from sm12x_gemm.base.environment import VARIABLES
from sm12x_gemm.base.gpus import gpu_named
from sm12x_gemm.cli import main
from sm12x_gemm.core import calibration, costs, manifest, stored, tuned_plans

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/interface.json"))
ERRORS = ("build:CacheMissError", "jit.nvrtc:NvrtcError", "jit.driver:DriverError")

# Defaults that have changed on purpose, from and to. The changelog has the upgrade step for each.
CHANGED_DEFAULTS = {"ensure_zero_padding": ("False", "True")}


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def promised(release, part):
    return json.loads((release / "interface.json").read_text())[part]


def json_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def choices_in(file):
    return json.loads(file.read_text())["choices"]


def broken_calls(before, now):
    """The ways in which a call that suited the parameters `before` could fail or change its meaning `now`."""
    kinds, defaults = {name: kind for name, kind, _ in now}, {name: default for name, _, default in now}
    for place, (name, kind, default) in enumerate(before):
        if kinds.get(name) != kind or (kind == "POSITIONAL_OR_KEYWORD" and now[place][0] != name):
            yield f"{name} has moved or gone"
        elif default not in (None, defaults[name]) and CHANGED_DEFAULTS.get(name) != (default, defaults[name]):
            yield f"{name} has another default"
    for name in kinds.keys() - {name for name, _, _ in before}:
        if defaults[name] is None and not kinds[name].startswith("VAR_"):
            yield f"{name} is new and has no default"


def test_every_name_takes_the_arguments_that_it_took(release):
    broken = {}
    for path, before in promised(release, "names").items():
        module, _, name = path.rpartition(".")
        now = interface.parameters(getattr(importlib.import_module(module), name))
        if before is not None and (faults := list(broken_calls(before, now))):
            broken[path] = faults
    assert not broken


@pytest.mark.parametrize("now", [lambda b, a=1: 0, lambda a, b=2: 0, lambda a, *, b=1: 0, lambda a, b=1, *, c: 0])
def test_a_changed_signature_is_noticed(now):
    assert list(broken_calls(interface.parameters(lambda a, b=1: 0), interface.parameters(now)))


@pytest.mark.parametrize("path", ERRORS)
def test_errors_can_be_caught_by_their_documented_paths(path):
    assert issubclass(pkgutil.resolve_name(f"sm12x_gemm.{path}"), RuntimeError)


def test_every_flag_and_variable_is_still_taken(release):
    now = interface.flags()
    for command, flags in promised(release, "flags").items():
        for flag, choices in flags.items():
            assert set(choices) <= set(now[command][flag])
    assert set(promised(release, "variables")) <= set(VARIABLES)


def test_its_manifest_opens_whole(release, capsys):
    file = release / "manifest.jsonl"
    for line, problem in zip(json_lines(file), manifest.read(file), strict=True):
        assert line["problem"].pop("kind") == problem.kind
        assert stored.is_stored_as(problem, line["problem"])
    assert main(["prewarm", "--manifest", str(file), "--gpu", "h100", "--dry-run", "--json"]) == 0
    work = json.loads(capsys.readouterr().out)["work"]
    assert len(work) >= len(json_lines(file))
    assert all(item["kernels"] for item in work)


def test_each_of_its_tuned_plans_is_used_or_passed_over_with_a_warning(release, setenv):
    setenv(TUNING=release / "tuning.json")
    used = set()
    for entry in choices_in(release / "tuning.json"):
        problem = stored.problem_from_json(entry["problem"])
        for m in (entry["from_m"], problem.m):
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                plan = tuned_plans.tuned(replace(problem, m=m), gpu_named(entry["gpu"]))
            assert ["does not offer" in str(each.message) for each in warned] == ([] if plan else [True])
            if plan:
                settings = {name: value for name, value in entry["plan"].items() if not isinstance(value, dict)}
                assert settings.items() <= tuned_plans.plan_to_json(plan).items()
                used.add(plan.kernel)
    # Both GEMM kernels still exist, so a reader that matched no stored plan at all would be at fault.
    assert used >= {"stream_gemm", "tile_gemm"}


def test_a_later_tuning_run_keeps_all_its_choices_even_those_whose_kernel_is_gone(release, tmp_path):
    before = choices_in(release / "tuning.json")
    before[0]["plan"] = {"kernel": "one_that_is_gone", "a_field_that_is_gone": 1}
    (file := tmp_path / "tuning.json").write_text(json.dumps({"version": 1, "choices": before}))
    tuned_plans.FILE.update(file)
    for old, new in zip(before, choices_in(file), strict=True):
        assert stored.problem_from_json(old.pop("problem")) == stored.problem_from_json(new.pop("problem"))
        assert old == new


@pytest.mark.parametrize("file", sorted(HERE.glob("*/calibration.json")), ids=lambda file: file.parent.name)
def test_its_calibrations_stay_in_force_and_outlast_a_later_run(file, setenv, tmp_path):
    setenv(CALIBRATION=(copy := shutil.copy(file, tmp_path / "calibration.json")))
    calibration.FILE.update(copy)
    content = json.loads(file.read_text())
    assert json.loads(copy.read_text()) == content
    for card in content["cards"]:
        name, _, host = card["gpu"].partition(" on ")
        gpu = calibration.applied(gpu_named(name).run_on(gpu_named(host or name)), card["device"])
        assert (gpu.l2_mb, gpu.read_gb_s, gpu.fp8_tflops) == (card["l2_mb"], card["read_gb_s"], card["fp8_tflops"])
        assert {(name, value) for name, value in costs.all_in_force(gpu).items() if name in card["costs"]} == {
            (name, value) for name, value in card["costs"].items() if name not in costs.all_retired()
        }


def test_its_cache_is_listed_verified_and_cleared(release, setenv, tmp_path, capsys):
    setenv(CACHE_DIR=(root := shutil.copytree(release / "cache", tmp_path / "cache")))

    def output(action):
        assert main(["cache", action]) == 0
        return capsys.readouterr().out

    assert "1 kernels in" in (listed := output("list")) and "damaged" not in listed
    (cubin,) = root.rglob("*.cubin")
    cubin.write_bytes(b"\0" + cubin.read_bytes()[1:])
    assert "1 damaged" in output("list")
    assert "Removed 1 kernels" in output("clear")
    assert not list(root.iterdir())
