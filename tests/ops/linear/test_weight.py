"""`Weight`, in both calls."""

import pytest
import torch
from calls import K, N
from layer_calls import FEW, FORMS, experts

import sm12x_gemm
from sm12x_gemm import Weight, reference, testing
from sm12x_gemm.testing import same_bits

NAMES = ["fp8", "mxfp4", "nvfp4", "bf16"]


def as_weight(name, tensors):
    return FORMS[name].weight([tensors] if isinstance(tensors, torch.Tensor) else tensors)


@pytest.mark.parametrize("name", NAMES)
def test_a_weight_gives_what_its_bare_tensors_give(device, name):
    case = testing.linear(FEW, N, K, device, FORMS[name], bias=torch.float32)
    layer, weight = experts(FEW, device, name), as_weight(name, case.weight)
    assert weight.format == name
    weights, routing = (as_weight(name, layer.w13), as_weight(name, layer.w2)), (layer.topk_ids, layer.topk_weights)
    for library in (sm12x_gemm, reference):
        assert same_bits(library.linear(case.x, weight, **case.options), case.run(library))
        assert same_bits(library.moe(layer.x, *weights, *routing), layer.run(library))


def test_a_weight_can_be_compiled_and_exported(device):
    class Layer(torch.nn.Module):
        def forward(self, x, weight):
            return sm12x_gemm.linear(x, weight)

    case = testing.linear(FEW, N, K, device, FORMS["nvfp4"], bias=None)
    inputs = case.x, as_weight("nvfp4", case.weight)
    torch.compiler.reset()
    assert same_bits(torch.compile(Layer(), fullgraph=True, backend="aot_eager")(*inputs), case.run())
    assert same_bits(torch.export.export(Layer(), inputs).module()(*inputs), case.result)


@pytest.mark.parametrize(
    ("named", "held", "pattern"),
    [
        ("fp8", "mxfp4", "(weight|w13) is torch.uint8, but must be torch.float8_e4m3fn"),
        ("nvfp4", "mxfp4", "scales is torch.uint8, but must be torch.float8_e4m3fn"),
        ("mxfp4", "nvfp4", "scales is torch.float8_e4m3fn, but must be torch.float32"),
        ("bf16", "fp8", "(weight|w13) is torch.float8_e4m3fn, but must be torch.bfloat16"),
    ],
)
def test_tensors_of_another_format_are_refused(device, launches, named, held, pattern):
    case, layer = testing.linear(FEW, N, K, device, FORMS[held]), experts(FEW, device, held)
    with pytest.raises(TypeError, match=pattern):
        sm12x_gemm.linear(case.x, Weight(named, *case.weight[:2]))
    with pytest.raises(TypeError, match=pattern):
        sm12x_gemm.moe(layer.x, Weight(named, *layer.w13[:2]), layer.w2, layer.topk_ids, layer.topk_weights)
    assert not launches


def test_bad_arguments():
    values = torch.zeros(8, 8, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="format is 'NVFP4', but must be one of 'fp8', 'mxfp4', 'nvfp4', 'bf16'"):
        Weight("NVFP4", values)
    with pytest.raises(ValueError, match="zeros is given"):
        Weight("bf16", values, zeros=values)
    with pytest.raises(TypeError, match=r"weight_scales is given.*bias by name"):
        sm12x_gemm.linear(values, Weight("bf16", values), values[0])
