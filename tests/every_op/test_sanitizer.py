"""Every operation's samples under NVIDIA's compute-sanitizer, which runs this file as a program."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import sm12x_gemm
from sm12x_gemm import testing
from sm12x_gemm.core import manifest, planner, runtime
from sm12x_gemm.testing.cases import sampled_operations

SMALL = testing.Sizes(n=520, k=1056, few_rows=5, many_rows=300, keys=1500)


def check_clean(tool, arguments, success):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("needs compute-sanitizer")
    options = ["--tool", tool, "--kernel-name", "kns=sm12x_", "--error-exitcode", "9", "--print-limit", "40"]
    # Without torch's pool each tensor is an allocation of its own, whose edges memcheck knows.
    variables = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = [sanitizer, *options, "--report-api-errors", "no", sys.executable, *arguments]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and success in done.stdout and " 0 errors" in done.stdout.replace("(", " "), (
        done.stdout[-20000:] + done.stderr[-2000:]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("operation", sampled_operations())
@pytest.mark.parametrize("tool", ["racecheck", "memcheck", "synccheck"])
def test_it_finds_nothing(tool, operation):
    check_clean(tool, [__file__, operation], "all right")


@pytest.mark.gpu
def test_no_count_index_length_or_schedule_leads_out_of_bounds():
    ops = Path(__file__).parents[1] / "ops"
    tests = Path(__file__).with_name("test_properties.py"), ops / "attention/test_attention.py", ops / "topk"
    check_clean("memcheck", ["-m", "pytest", "-q", *tests, "-k", "any_grouping or any_ranges"], " passed")


def main(operation):
    """Runs each sample, and one plan of each other kind, which the planner keeps for other sizes."""
    device = torch.device("cuda", 0)
    sm12x_gemm.set_num_sms(8)  # so that blocks go round their rings and take several tiles
    gpu, kinds_run = runtime.runtime_for(device).gpu, set()
    for name, make in testing.samples(SMALL, operation).items():
        print(name, flush=True)
        case = make(device)
        runtime.forget_calls()
        with mock.patch.object(manifest, "record") as record:
            case.run()
        case.check()
        for plan in [plan for call in record.call_args_list for plan in planner.possible(call.args[0], gpu)]:
            switches = [value for value in vars(plan).values() if isinstance(value, bool)]
            shares_k = plan.kernel == "linear_tile" and plan.warps_k > 1 and 1 + (plan.block_m > 32)
            if (kind := (plan.kernel, plan.cluster > 1, plan.threads > 256, shares_k, *switches)) not in kinds_run:
                kinds_run.add(kind)
                with planner.forced(plan):
                    case.run()
                case.check()
    print("all right")


if __name__ == "__main__":
    main(sys.argv[1])
