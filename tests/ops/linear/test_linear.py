"""linear: activations as a model has them, weights as a checkpoint stores them."""

import re
from pathlib import Path

import pytest
import torch
from calls import K, N, on_gpu, padded, shifted

import sm12x_gemm
from sm12x_gemm import reference, testing
from sm12x_gemm.base.formats import ScaleFormat
from sm12x_gemm.testing import FORMATS, Random
from sm12x_gemm.testing.cases import absolute

pytest_plugins = "call_fixtures"


def check(x, weight, bias, block, stored=None, by_row=False):
    y = sm12x_gemm.linear(x, *stored or weight, bias, quantize_input=True)
    assert (y.shape, y.dtype) == ((*x.shape[:-1], N), x.dtype)
    a = reference.dequantise(reference.per_token_cast_to_fp8(x.reshape(-1, K), False), (1, 128))
    if by_row:
        scales = x.float().abs().amax(1, keepdim=True) * (1 / 448)
        a = (x.float() * (1 / scales)).to(torch.float8_e4m3fn).double() * scales
    exact = a @ reference.dequantise(weight, block).T
    magnitude = a.abs() @ reference.dequantise(absolute(weight), block).T
    if bias is not None:
        exact, magnitude = exact + bias.to(x.dtype), magnitude + bias.abs()
    for result in (y, reference.linear(x, *stored or weight, bias, quantize_input=True)):
        testing.check(result.reshape(-1, N), exact, magnitude, testing.core_for(x.device))


@pytest.mark.parametrize("shape", [(), (3,), (2, 1, 3), (0,), (2, 0), (150,)])
def test_any_leading_shape(device, shape):
    random = Random(device)
    check(random.normal((*shape, K), torch.bfloat16), random.operand((N, K), testing.FP8_BLOCKS.sfb), None, (128, 128))


@pytest.mark.parametrize("rows", [3, on_gpu(150)])
def test_float16_with_a_bias_and_a_transposed_input(device, rows):
    random = Random(device)
    x, bias = random.normal((K, rows), torch.float16).T, random.normal((N,)) * 8
    for dtype in (torch.float16, torch.float32):
        check(x, random.operand((N, K), testing.FP8_BLOCKS.sfb), bias.to(dtype), (128, 128))


@pytest.mark.parametrize("name", ["float32-bfloat16", "float32-packed", "float32-fp4", on_gpu("float32-32x32")])
def test_the_block_size_is_read_from_the_scales(device, name):
    random, form = Random(device), FORMATS[name]
    weight = random.operand((N, K), form.sfb, form.b_type, "row")
    check(random.normal((3, K), torch.bfloat16), weight, None, (form.sfb.rows, form.sfb.depth))


@pytest.mark.parametrize("shape", [(), (1,), (N,), (N, 1)])
def test_one_scale_for_the_weight_or_for_each_row(device, shape):
    random = Random(device)
    values, scales = random.values((N, K)), random.normal(shape).abs() / 64
    weight = values, scales.reshape(-1, 1).expand(N, 6)
    check(random.normal((3, K), torch.bfloat16), weight, None, (1, 128), (values, scales), by_row=True)


def test_mxfp4_stored_as_plain_bytes(device):
    random = Random(device)
    weight = random.operand((N, K), ScaleFormat("e8m0", 1, 32), "e2m1", "row")
    check(random.normal((3, K), torch.bfloat16), weight, None, (1, 32), [part.view(torch.uint8) for part in weight])


def test_the_readmes_example(device):
    (example,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[3] / "README.md").read_text(), re.DOTALL)
    exec(example.replace('"cuda"', f'"{device}"'), made := {})
    assert (made["y"] - made["d"]).norm() < 0.05 * made["y"].norm()
    torch.testing.assert_close(
        made["y"], reference.linear(made["x"], made["weight"], made["scales"]), atol=0.01, rtol=0.01
    )


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda x, w, s: (x.int(), w, s), r"\bx\b.*int32"),
        (lambda x, w, s: (x[:, :640], w, s), "640"),
        (lambda x, w, s: (x, w.bfloat16(), s), "weight.*bfloat16"),
        (lambda x, w, s: (x, w, s[:, :3]), r"scales.*\(2, 3\)"),
        (lambda x, w, s: (x, w, s, x[0, :7]), "bias"),
        (lambda x, w, s: (x, shifted(w), s), "weight.*starts 1 bytes past"),
        (lambda x, w, s: (x, padded(w, 0, 8), s), r"weight.*\(680, 1\)"),
        (lambda x, w, s: (x, w[:1].expand(N, K), s), r"weight.*\(0, 1\)"),
        (lambda x, w, s: (x, w, s.to("meta")), "weight_scales.*meta"),
        (lambda x, w, s: [part.to("meta") for part in (x, w, s)], r"\bx\b.*meta.*CUDA"),
        (lambda x, w, s: (x[:, :128], w[:, :128], s.new_zeros(N, 1).int()), "weight_scales.*one scale or one for each"),
    ],
)
def test_bad_arguments(device, launches, change, pattern):
    random = Random(device)
    arguments = change(random.normal((3, K), torch.bfloat16), *random.operand((N, K), testing.FP8_BLOCKS.sfb))
    with pytest.raises((TypeError, ValueError), match=pattern):
        sm12x_gemm.linear(*arguments)
    assert not launches
