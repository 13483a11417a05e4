"""The kernels of real models' blocks, which are shorter of registers than the samples'."""

import pytest
from every_op.test_machine_code import check

from sm12x_gemm.base.formats import FLOAT32_BLOCKS, NVFP4_SCALES
from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.core import planner
from sm12x_gemm.ops.expert_block.problem import BlockHalfProblem, Choice, RouterProblem
from sm12x_gemm.ops.matmul.matrix import Matrix
from sm12x_gemm.ops.matmul.norm import NormForm


@pytest.mark.parametrize(
    ("card", "tokens", "kind", "shared"),
    [
        ("rtx-pro-6000", 1, ("e4m3", FLOAT32_BLOCKS), ("e4m3", FLOAT32_BLOCKS)),
        ("h100", 16, ("e2m1", NVFP4_SCALES), ("bf16", None)),
    ],
)
def test_deepseeks_sizes(card, tokens, kind, shared):
    gpu, choice = GPUS[card], Choice(256, 8, "sigmoid", True, "f32", 8, 4)
    problems = [
        RouterProblem(tokens, 256, 7168, norm=NormForm()),
        BlockHalfProblem(
            tokens, 256, 8, Matrix(512, 7168, *kind), "silu", choice=choice, shared=Matrix(512, 7168, *shared)
        ),
        BlockHalfProblem(tokens, 256, 8, Matrix(7168, 256, *kind), None, shared=Matrix(7168, 256, *shared)),
    ]
    check([planner.plan(problem, gpu) for problem in problems], gpu)
