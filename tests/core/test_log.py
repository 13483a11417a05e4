"""The log of plans and compiles."""

import logging

import pytest

from sm12x_gemm import testing
from sm12x_gemm.core import build
from sm12x_gemm.core.plan import Target
from sm12x_gemm.ops.logits.plan import SchedulePlan


@pytest.mark.parametrize("is_printed", [False, True])
def test_plans_and_compiles_go_to_the_logger_or_else_to_stderr(simulated, setenv, tmp_path, caplog, capsys, is_printed):
    setenv(LOG=int(is_printed), CACHE_DIR=tmp_path)
    case = testing.topk([5], 2, simulated)
    with caplog.at_level(logging.DEBUG, "sm12x_gemm"):
        for _ in range(2):
            case.run()
            build.cubin(SchedulePlan().source(Target.of("sm_120a")))
    printed, logged = capsys.readouterr().err.splitlines(), [f"sm12x_gemm: {line}" for line in caplog.messages]
    (plan, compiled), elsewhere = (printed, logged) if is_printed else (logged, printed)
    assert plan.startswith("sm12x_gemm: TopkProblem(m=1, width=5) runs as TopkPlan(")
    assert compiled.startswith("sm12x_gemm: compiled sm12x_schedule for sm_120a in ")
    assert not elsewhere
