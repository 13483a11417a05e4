"""`linear` with a norm or an activation, with several weights, and with a batch of weights."""

import random

import pytest
import torch
from calls import on_gpu

import sm12x_gemm
from sm12x_gemm import Norm, reference
from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.core import planner, stored, survey
from sm12x_gemm.ops.matmul.activation import ACTIVATIONS
from sm12x_gemm.testing import Random
from sm12x_gemm.testing.staged_cases import staged
from sm12x_gemm.weights.schemes import SCHEMES

K, WHOLE_NORM = 256, ("residual", "residual_out", "out")
FP8, NVFP4, BF16, INT4 = (SCHEMES[name] for name in ("fp8", "nvfp4", "bf16", "int4-zeros"))
MIXED = [(144, FP8), (7, BF16), (40, NVFP4), (16, INT4)]


def kernels(case, launches):
    case.run()
    case.check()
    return [plan.kernel for plan in launches]


@pytest.mark.parametrize(
    ("rows", "expected"), [(2, ["linear_joined"]), (9, ["linear_tokens", "linear_joined"])], ids=["2", "9"]
)
def test_a_norm_and_weights_of_any_formats_share_a_launch(device, launches, rows, expected):
    assert kernels(staged(rows, K, MIXED, device, norm=WHOLE_NORM, bias=torch.float32), launches) == expected


@pytest.mark.parametrize("rows", [2, 21])
def test_a_gate_takes_no_launch_of_its_own(device, launches, rows):
    assert len(kernels(staged(rows, K, [(80, NVFP4)], device, activation="silu", bias=torch.float32), launches)) == 1


@pytest.mark.parametrize("name", ["fp8", "nvfp4", on_gpu("fp8-rows"), on_gpu("mxfp4")])
@pytest.mark.parametrize("stage", [{"norm": WHOLE_NORM}, {"input_activation": "silu"}], ids=["norm", "gate"])
def test_a_norm_or_a_gate_goes_into_the_quantiser(device, launches, stage, name):
    case = staged(21, 320, [(48, SCHEMES[name])], device, quantize_input=True, **stage)
    first, second = kernels(case, launches)
    assert first == "linear_tokens" and second.endswith("gemm")


def random_case(draw, device):
    dtype = draw.choice([torch.bfloat16, torch.bfloat16, torch.float16])
    plain = "bf16" if dtype == torch.bfloat16 else "fp16"
    names = draw.choices(
        ["fp8", "fp8-rows", "mxfp4", "nvfp4", "int4-32", "int8-rows", plain], k=draw.choice([1, 1, 2, 3])
    )
    layers = [(16 * draw.randint(1, 17), SCHEMES[name].for_tokens(dtype)) for name in names]
    options = {"quantize_input": draw.choice([False, "prefill"]), "bias": draw.choice([None, dtype])}
    stage = draw.choice(["norm", "norm", "both", "both", "activation", "input_activation", "none"])
    if stage in ("norm", "both"):
        options["norm"] = draw.choice([(), ("residual",), WHOLE_NORM[:2]]) + draw.choice(
            [(), ("offset",), ("float32",)]
        )
        # Quantised tokens are compared with those that the call itself rounded.
        options["norm"] += ("out",) * bool(options["quantize_input"] or draw.random() < 0.5)
    if stage in ("both", "activation", "input_activation"):
        activation = options["activation" if stage == "both" else stage] = draw.choice(ACTIVATIONS)
        options["swiglu_limit"] = None if activation == "relu2" else draw.choice([None, 0.75])
    sizes = draw.choice([1, 1, 2, 4, 7, 16, 30, 130]), draw.choice([64, 704, 2048, 4224])
    return staged(*sizes, layers, device, dtype=dtype, **options)


@pytest.mark.parametrize("seed", [seed if seed < 4 else on_gpu(seed) for seed in range(90)])
def test_any_stages_are_right_and_give_the_same_bits_each_time(device, seed):
    case = random_case(random.Random(seed), device)
    case.run()
    case.check()
    first = [each.clone() for each in case.outputs()]
    case.run()
    assert all(map(torch.equal, first, case.outputs()))


def test_the_reference_and_the_call_agree_on_gemmas_norm(device):
    """h is [3, 4] over and over, whose root mean square is 3.54."""
    x = torch.tensor([1.0, 2.0], dtype=torch.bfloat16, device=device).repeat(1, 1, K // 2)
    weight = torch.eye(K, dtype=x.dtype, device=device)[:7]
    for library in (sm12x_gemm, reference):
        norm = Norm(x.new_ones(K), 0, offset=1, residual=torch.full_like(x, 2), residual_out=torch.empty_like(x))
        y = library.linear(x, weight, norm=norm)
        assert y.shape == (1, 1, 7) and y[0, 0, :2].tolist() == [1.6953125, 2.265625]
        assert norm.residual_out[0, 0, :2].tolist() == [3, 4]


def test_a_nan_stays_in_its_row(device):
    case = staged(2, K, MIXED, device, norm=WHOLE_NORM, bias=torch.float32)
    case.x[1, 5] = torch.nan
    for result in case.run():
        assert result.isnan().all(1).tolist() == [False, True] and not result[0].isnan().any()


def test_a_batch_of_weights_takes_strided_heads(device):
    random = Random(device)
    x, weight = random.normal((3, 4, 192), torch.bfloat16)[..., :128], random.normal((4, 64, 128), torch.bfloat16)
    out = x.new_zeros((3, 4, 96))
    assert sm12x_gemm.linear(x, weight, out=out[..., :64]).shape == (3, 4, 64) and not out[..., 64:].any()
    torch.testing.assert_close(out[..., :64], reference.linear(x, weight), atol=0.01, rtol=0.01)


@pytest.mark.parametrize("card", ["h100", "rtx-5090"])
def test_one_survey_tells_the_problems_of_every_number_of_rows(card):
    def problems(rows):
        x = torch.empty((rows, 7168), dtype=torch.bfloat16, device="meta")
        weights = [SCHEMES[name].on_meta((n, 7168)) for name, n in (("fp8", 2112), ("bf16", 192), ("nvfp4", 64))]
        norm = Norm(x[0], residual=x, residual_out=x.clone())
        call = lambda: sm12x_gemm.linear(x, weights, norm=norm, quantize_input="prefill")  # noqa: E731
        return set(survey.problems_of(call, GPUS[card]))

    first = problems(1)
    assert all(problems(rows) == first for rows in (2, 16, 44, 60, 4096))
    for problem in first:
        assert stored.problem_from_json(stored.problem_to_json(problem)) == problem and not problem.unmet_requirement()
        assert all(plan.smem_bytes <= GPUS[card].smem_bytes for plan in planner.all_plans(problem, GPUS[card]))


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda x, w: {"norm": Norm(x[0, :8].clone())}, r"norm.weight has shape \(8,\)"),
        (lambda x, w: {"norm": Norm(x[0].half())}, "norm.weight .*torch.float16"),
        (lambda x, w: {"norm": Norm(x[0].clone(), -1)}, "norm.eps is -1"),
        (lambda x, w: {"norm": Norm(x[0].clone(), residual_out=x.clone())}, "there is no norm.residual"),
        (
            lambda x, w: {"norm": Norm(x[0].clone(), residual=(r := x.clone()), residual_out=r)},
            "overlaps norm.residual",
        ),
        (lambda x, w: {"norm": x[0]}, "norm is a Tensor"),
        (lambda x, w: {"activation": "tanh"}, "activation is 'tanh'"),
        (lambda x, w: {"activation": "silu", "out_dtype": torch.float32}, "must have 16 bits"),
        (lambda x, w: {"activation": "silu", "weight": w[:8]}, "multiple of 16"),
        (lambda x, w: {"input_activation": "silu"}, "must end in 512"),
        (lambda x, w: {"swiglu_limit": 7}, "there is no activation"),
        (lambda x, w: {"weight": [w] * 5}, "1 to 4 weights"),
        (lambda x, w: {"weight": [w, w[:, :8]]}, r"weight\[1\] holds 32 x 8"),
        (lambda x, w: {"weight": [w, w], "bias": [None]}, "bias has 1 entries"),
        (lambda x, w: {"weight": w[None], "bias": w[0]}, "bias is given, but must be None with a batch"),
    ],
)
def test_what_is_refused(device, launches, change, pattern):
    x, weight = (torch.ones(rows, K, dtype=torch.bfloat16, device=device) for rows in (2, 32))
    with pytest.raises((TypeError, ValueError), match=pattern):
        sm12x_gemm.linear(x, **{"weight": weight} | change(x, weight))
    assert not launches
