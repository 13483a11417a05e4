"""Manifests, tuning files and the cache, after full disks, editors, other runs and a strict umask."""

import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from typing import get_args

import pytest

from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.cli import main
from sm12x_gemm.core import calibration, manifest, planner, stored, tuned_plans
from sm12x_gemm.core.plan import Target
from sm12x_gemm.ops.gemm.problem import GemmProblem
from sm12x_gemm.ops.logits.problem import LogitsProblem
from sm12x_gemm.ops.quantise.problem import QuantiseProblem

PROBLEMS = [GemmProblem(1, n, 128) for n in (64, 128, 192)]


def line(problem):
    return json.dumps({"version": 1, "problem": stored.problem_to_json(problem)}) + "\n"


def dry_run(*files):
    return main(["prewarm", *(f"--manifest={file}" for file in files), "--gpu", "gb10", "--dry-run"])


@pytest.mark.parametrize("later_run", [False, True], ids=["concatenated", "recorded"])
def test_a_line_cut_at_any_byte_costs_only_itself(tmp_path, setenv, later_run):
    first, second, third = map(line, PROBLEMS)
    for cut in range(1, len(second) - 1):
        (file := tmp_path / str(cut)).write_text(first + second[:cut] + ("" if later_run else third))
        if later_run:
            setenv(RECORD=file)
            manifest.record(PROBLEMS[2])
        with pytest.warns(UserWarning, match="line 2 is cut short"):
            assert manifest.read(file) == PROBLEMS[::2]


@pytest.mark.parametrize("sound", [PROBLEMS[0], LogitsProblem(8), QuantiseProblem()], ids=lambda each: each.kind)
def test_any_value_of_a_field_has_a_kernel_or_gets_its_line_number(tmp_path, sound):
    for field in fields(sound):
        for choice in {bool: (False, True), int: (0, 3, 2**31 - 1)}.get(field.type) or get_args(field.type):
            for value in get_args(choice) or [choice] * (not isinstance(choice, type)):
                (tmp_path / "run").write_text("\n" + line(replace(sound, **{field.name: value})))
                try:
                    (problem,) = manifest.read(tmp_path / "run")
                except ValueError as error:
                    assert "run, line 2: " in str(error)
                else:
                    assert planner.plan(problem, GPUS["gb10"]).source(Target.of("sm_121a")).text


def test_too_many_problems_are_refused_at_once(tmp_path, capsys):
    lines = [line(GemmProblem(1, n, 128)) for n in range(1, manifest.MAX_PROBLEMS + 2)]
    for name, part in (("all", lines), ("most", lines[1:]), ("rest", lines[:1])):
        (tmp_path / name).write_text("".join(part))
    for names in (["all"], ["most", "rest"]):
        assert dry_run(*(tmp_path / name for name in names)) == 1
        assert f"supported is {manifest.MAX_PROBLEMS}" in capsys.readouterr().err


def test_tuning_runs_that_overlap_keep_each_others_results(tmp_path):
    file, problems = tmp_path / "tuning.json", [GemmProblem(16, n, 128) for n in range(1, 17)]
    choices = [tuned_plans.Choice("gb10", each, 9, {}) for each in problems]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda choice: tuned_plans.FILE.update(file, [choice]), choices))
    tuned_plans.FILE.update(file, dropped=[choices[0].key])
    assert {choice.problem for choice in tuned_plans.FILE.read(file)} == set(problems[1:])


def test_another_user_can_read_a_cache_made_under_a_strict_umask(tmp_path, setenv):
    setenv(CACHE_DIR=(root := tmp_path / "new" / "cache"))
    (tmp_path / "run").write_text(line(QuantiseProblem()))
    before = os.umask(0o077)
    try:
        assert main(["prewarm", "--manifest", str(tmp_path / "run"), "--gpu", "h100"]) == 0
    finally:
        os.umask(before)
    modes = {
        (path.is_dir(), stat.S_IMODE(path.stat().st_mode) & 0o777) for path in (root.parent, *root.parent.rglob("*"))
    }
    assert modes == {(True, 0o755), (False, 0o644)}


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664], ids=oct)
@pytest.mark.parametrize("kind", ["tuning", "calibration", "manifest"])
def test_an_update_keeps_a_files_mode_and_owners(tmp_path, setenv, kind, mode):
    def update(problem):
        if kind == "tuning":
            tuned_plans.FILE.update(file, [tuned_plans.Choice("gb10", problem, 1, {})])
        elif kind == "calibration":
            calibration.FILE.update(file, [calibration.Calibration.of(GPUS["gb10"], f"card {problem.n}")])
        else:
            manifest.record(problem)

    setenv(RECORD=(file := tmp_path / "results"))
    update(PROBLEMS[0])
    file.chmod(mode)
    if os.geteuid() == 0:
        os.chown(file, 1234, 5678)
    before = file.stat()
    update(PROBLEMS[1])
    after = file.stat()
    assert after.st_size > before.st_size
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)
