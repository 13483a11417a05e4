"""Every kernel family under NVIDIA's compute-sanitizer, which runs this file as a program."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

import sm12x_gemm
from sm12x_gemm import plans, runtime, selftest, testing
from sm12x_gemm.problems import GemmProblem

SMALL = selftest.Sizes(n=520, k=1056, few_rows=5, many_rows=300, keys=1500)


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_it_finds_nothing(tool):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("needs compute-sanitizer")
    options = ["--tool", tool, "--kernel-name", "kns=sm12x_", "--error-exitcode", "9", "--print-limit", "40"]
    # Without torch's pool each tensor is an allocation of its own, whose edges memcheck knows.
    variables = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = [sanitizer, *options, "--report-api-errors", "no", sys.executable, __file__]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and "all right" in done.stdout and " 0 errors" in done.stdout.replace("(", " "), (
        done.stdout[-20000:] + done.stderr[-2000:]
    )


def main():
    device, selftest.SIZES = torch.device("cuda", 0), SMALL
    sm12x_gemm.set_num_sms(8)  # so that blocks go round their rings and take several tiles
    assert not [result for result in selftest.run(device) if result.failure]

    # The options that the planner keeps for other sizes.
    size = SMALL.many_rows, SMALL.n, SMALL.k
    possible = plans.possible(GemmProblem(*size), runtime.runtime_for(device).gpu)
    kinds = {(p.kernel, p.split > 1, getattr(p, "paired", 0), getattr(p, "staged", 0)): p for p in possible}
    for plan in kinds.values():
        with plans.forced(plan):
            (case := testing.dense(*size, device)).run()
        case.check(plan)
    print("all right")


if __name__ == "__main__":
    main()
