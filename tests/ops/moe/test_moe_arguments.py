"""What moe refuses, before any launch."""

from dataclasses import replace

import pytest
import torch
from calls import int32, padded, shifted, unguarded
from layer_calls import FEW, both_paths, experts

from sm12x_gemm import testing

pytest_plugins = "call_fixtures"


@pytest.mark.parametrize(
    ("field", "change", "pattern"),
    [
        ("x", lambda x: x.float(), r"\bx\b.*float32.*bfloat16"),
        ("x", lambda x: x[None], r"\bx\b.*2 dimensions"),
        ("x", lambda x: x[:, :96], r"w13 holds.*x of shape \(\d+, 96\)"),
        ("w13", lambda w: w[0], "w13's scales"),
        ("w13", lambda w: None, "w13 is a NoneType.*values, scales"),
        ("w13", lambda w: (*w, *w), "w13 has 4 parts"),
        ("w13", lambda w: (w[0].half(), w[1]), "w13.*float16"),
        ("w13", lambda w: (w[0].bfloat16(), w[1]), "w13's scales must be None"),
        ("w13", lambda w: (w[0], w[1][:3]), r"w13's scales has shape \(3, 2, 1\).*\(4, 2, 1\)"),
        ("w13", lambda w: (w[0], w[1].double()), "w13's scales.*float64"),
        ("w13", lambda w: (*w, w[1][:, 0, 0]), "w13's global scales.*only NVFP4"),
        ("w13", lambda w: (shifted(w[0]), w[1]), "w13.*16"),
        ("w2", lambda w: (w[0][:3], w[1][:3]), r"w2 \(3, 128, 128\)"),
        ("w2", lambda w: (w[0].mT, w[1]), "w2.*contiguous"),
        ("w2", lambda w: (padded(w[0], 1, 8), w[1]), "w2.*16"),
        ("w2", lambda w: (w[0], w[1].to("meta")), "w2's scales.*meta"),
        ("topk_ids", lambda ids: ids.short(), "topk_ids.*int16.*int32"),
        ("topk_ids", lambda ids: ids[1:], "topk_ids.*a row for each"),
        ("topk_ids", lambda ids: ids[:, :0], "topk_ids.*1 to 32"),
        ("topk_ids", lambda ids: ids[:, :1].repeat(1, 33), "topk_ids.*1 to 32"),
        ("topk_ids", lambda ids: ids.tolist(), "topk_ids.*list"),
        ("topk_ids", lambda ids: ids.to("meta"), "topk_ids.*meta"),
        ("topk_weights", lambda weights: weights[:, :1], "topk_weights.*as topk_ids has"),
        ("topk_weights", lambda weights: weights.double(), "topk_weights.*float64"),
    ],
)
@both_paths
def test_bad_tensors(device, refuse, tokens, field, change, pattern):
    case = experts(tokens, device)
    refuse(replace(case, **{field: change(getattr(case, field))}), pattern)


@pytest.mark.parametrize(
    ("name", "value", "pattern"),
    [
        ("activation", "relu", "activation is 'relu'.*'silu'"),
        ("swiglu_limit", 0, "swiglu_limit is 0.*positive"),
        ("swiglu_limit", float("nan"), "swiglu_limit is nan"),
        ("swiglu_limit", "7", "swiglu_limit is a str"),
        ("output_scale", float("inf"), "output_scale is inf"),
        ("output_scale", None, "output_scale is a NoneType"),
        ("expert_map", torch.zeros(4, dtype=torch.int64), "expert_map.*int64.*int32"),
        ("expert_map", torch.zeros(2, 2, dtype=torch.int32), "expert_map.*dimension"),
        ("w13_bias", torch.zeros(4, 128), r"w13_bias.*\(4, 256\)"),
        ("w2_bias", torch.zeros(4, 128, dtype=torch.int32), "w2_bias.*int32"),
    ],
)
def test_bad_options(device, refuse, name, value, pattern):
    refuse(experts(FEW, device, **{name: value.to(device) if torch.is_tensor(value) else value}), pattern)


def test_squared_relu_takes_no_gate_rows_and_no_limit(device, refuse):
    case = experts(FEW, device)
    case.options["activation"] = "relu2"
    refuse(case, r"w13 holds \(4, 256, 128\).*\(experts, width, 128\)")
    refuse(experts(FEW, device, activation="relu2", swiglu_limit=7), "swiglu_limit is 7.*no gate")


def test_bad_sizes(device, refuse):
    refuse(testing.moe(FEW, 2, 1, 128, 48, device), "multiples of 32")
    refuse(testing.moe(FEW, 1025, 1, 32, 32, device), "1025 experts.*1 to 1024")
    case = experts(FEW, device, "nvfp4")
    refuse(replace(case, w2=(*case.w2[:2], case.w13[2])), r"w2's global scales has shape \(4, 2\).*\(4,\)")
    refuse(replace(case, w2=(case.w2[0], case.w2[1][..., :4], case.w2[2])), r"w2's scales.*\(4, 128, 8\)")
    case.options["expert_map"] = int32([0] * 8, device)[::2]
    refuse(case, "expert_map.*contiguous")


def test_bad_outputs(device, launches):
    case = experts(FEW + 1, device)
    rows, case.topk_ids, case.topk_weights = case.x, case.topk_ids[1:], case.topk_weights[1:]
    case.x = rows[1:]
    for out, pattern in (
        (rows[1:].float(), "out.*float32"),
        (rows.clone(), "out.*as x has"),
        (rows[:-1], "out overlaps x"),
    ):
        with pytest.raises((TypeError, ValueError), match=pattern):
            replace(case, output=unguarded(out)).run()
    assert not launches
