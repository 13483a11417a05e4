"""A manifest that recorded one size of a GEMM's form prewarms every kernel that the form takes at other sizes."""

import argparse
import json

import pytest

from sm12x_gemm import testing
from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.core import launch, manifest, planner, runtime, stored
from sm12x_gemm.prewarm import inputs
from sm12x_gemm.testing import FORMATS, FP4_TOKEN_FORMATS, WEIGHT_FORMATS
from sm12x_gemm.testing import gemm_order_cases as orders

GPU, BF16, NVFP4 = GPUS["rtx-pro-6000"], FORMATS["bf16"], WEIGHT_FORMATS["nvfp4"]
FORMS = {
    "FP4 tokens": lambda m: testing.dense(m, 256, 512, "cpu", FP4_TOKEN_FORMATS["mxfp4-mxfp4"]),
    "NVFP4 tokens": lambda m: testing.dense(m, 256, 512, "cpu", FP4_TOKEN_FORMATS["nvfp4"]),
    "tn": lambda m: orders.ordered("tn", m, 256, 512, "cpu"),
    "bf16 tt": lambda m: orders.ordered("tt", m, 256, 512, "cpu", BF16),
    "groups along K": lambda m: orders.k_grouped("nt", [128, 256], m, 256, "cpu"),
    "einsum": lambda m: orders.expression("bhd,hdr->bhr", 2, m, 256, 256, "cpu", BF16),
    "sum of products": lambda b: orders.expression("bmk,bnk->mn", b + 8, 256, 1536, 8, "cpu", BF16),
    "a gap in each head": lambda m: orders.skipping_heads((128, 64, 128), m, 2, 256, "cpu"),
    "linear": lambda m: testing.linear(m, 256, 512, "cpu", NVFP4, quantize_input=True),
    "moe": lambda m: testing.moe(m, 4, 2, 256, 128, "cpu", NVFP4, quantize_input=True),
}


@pytest.mark.parametrize("form", FORMS)
def test_one_size_has_the_kernels_of_all(simulated, setenv, monkeypatch, tmp_path, form):
    setenv(EMULATE=GPU.name, BATCH_INVARIANT=None)
    met, used = [], set()
    monkeypatch.setattr(manifest, "record", met.append)
    monkeypatch.setattr(runtime.Runtime, "launcher", lambda _, plan, *__: used.add(plan) or (lambda *_: None))
    monkeypatch.setattr(launch.BoundLaunch, "parameters", lambda *_: b"")
    FORMS[form](40).run()
    lines = [json.dumps({"version": 1, "problem": stored.problem_to_json(each.for_any_m())}) for each in met]
    (tmp_path / "run").write_text("\n".join(lines))
    inputs.add_arguments(parser := argparse.ArgumentParser())
    work = inputs.Inputs(parser.parse_args(["--manifest", str(tmp_path / "run")])).work(GPU, GPU)
    built = {plan for each in work for plan in planner.all_plans(each.problem, GPU)}
    for m in (2, 18, 301, 1000):
        FORMS[form](m).run()
    assert used and used - built == set()
