"""Every call under torch's tracers, tensor subclasses and autograd, and on tensors with no memory behind them."""

from types import SimpleNamespace

import pytest
import torch
from calls import SMALL, each_call, on_gpu, same_outputs, twin
from torch._inductor import config as inductor_config
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import sm12x_gemm
from sm12x_gemm import testing
from sm12x_gemm.base.encoding import FP8
from sm12x_gemm.base.formats import ScaleFormat
from sm12x_gemm.core import runtime
from sm12x_gemm.testing import Formats

pytest_plugins = "call_fixtures"
every_call = each_call(SMALL)
# The calls that have a gradient, or may have, and whose own tests check it.
DIFFERENTIABLE = ("linear",)


def through(case, how):
    """Runs the case with how(function, tensors) in place of function(*tensors), and returns the case."""

    def call(*args, **kwargs):
        leaves, structure = tree_flatten((args, kwargs))

        def function(*tensors):
            given = iter(tensors)
            args, kwargs = tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], structure)
            return getattr(sm12x_gemm, case.call)(*args, **kwargs)

        return how(function, [leaf for leaf in leaves if torch.is_tensor(leaf)])

    case.run(SimpleNamespace(**{case.call: call}))
    return case


def after_a_plain_run(make, device):
    """A case that has run, and its twin, which has not. A fault must not hide behind the look-up of repeated calls."""
    case = make(device)
    fresh = twin(case)
    case.run()
    return case, fresh


def launches_of(case, launches):
    launches.clear()
    case.run()
    return launches.copy()


def with_input(tensor, other):
    return lambda function, tensors: function(*[other if each is tensor else each for each in tensors])


def float_input(case):
    """The last input that can take a gradient on any device."""
    found = [x for x in case.inputs() if x.dtype in (torch.float32, torch.bfloat16, torch.float16)]
    if not found or case.call in DIFFERENTIABLE or not float_outputs(case):
        pytest.skip("no gradient is refused")
    return found[-1]


def float_outputs(case):
    return [output for output in case.outputs() if output.is_floating_point()]


@every_call
@pytest.mark.parametrize("options", [{}, on_gpu({"tracing_mode": "fake"}), on_gpu({"pre_dispatch": True})], ids=str)
def test_a_graph_from_make_fx_has_the_kernels(make, options, device, launches):
    def trace_and_run(function, tensors):
        graph = make_fx(function, **options)(*[x.new_empty_strided(x.shape, x.stride()).zero_() for x in tensors])
        launches.clear()
        return graph(*tensors)

    case, fresh = after_a_plain_run(make, device)
    eager = launches_of(case, launches)
    through(fresh, trace_and_run).check()
    assert launches == eager


@pytest.mark.parametrize("name", ["dense, 13 rows, float32", "linear, 13 rows, fp8", "top-k"])
@pytest.mark.parametrize("options", [{"tracing_mode": "fake"}, {"pre_dispatch": True}], ids=str)
def test_the_other_ways_to_trace_on_the_simulator(name, options, simulated, launches):
    """All calls share the code that meets a tracer, so without a GPU a few stand for them."""
    test_a_graph_from_make_fx_has_the_kernels(testing.samples(SMALL)[name], options, simulated, launches)


@every_call
def test_fake_tensors_give_shapes_and_launch_nothing(make, device, launches):
    case, fresh = after_a_plain_run(make, device)
    launches.clear()
    mode = FakeTensorMode()
    with mode:
        through(fresh, lambda function, tensors: function(*map(mode.from_tensor, tensors)))
    assert [x.shape for x in fresh.outputs()] == [x.shape for x in case.outputs()] and not launches


@every_call
def test_the_result_of_a_collective_is_waited_for_and_used(make, device):
    _, fresh = after_a_plain_run(make, device)
    through(fresh, lambda function, tensors: function(*map(AsyncCollectiveTensor, tensors)))
    fresh.result = tree_map_only(AsyncCollectiveTensor, AsyncCollectiveTensor.wait, fresh.result)
    fresh.check()


@every_call
@pytest.mark.parametrize("repeated", [False, True])
def test_a_tensor_whose_storage_was_freed_or_cut_is_refused(make, repeated, device, launches):
    case, fresh = after_a_plain_run(make, device)
    launches.clear()
    for tensor in [leaf for leaf in tree_leaves(fresh.arguments()) if torch.is_tensor(leaf)]:
        for share in (0, 0.5):
            if not repeated:
                runtime.forget_calls()
            hollow = tensor.new_empty_strided(tensor.shape, tensor.stride())
            hollow.untyped_storage().resize_(int(hollow.untyped_storage().nbytes() * share))
            with pytest.raises(ValueError, match=f"^{case.call}: .* bytes of memory behind it"):
                through(fresh, with_input(tensor, hollow))
    assert not launches


@every_call
@pytest.mark.parametrize("wrap", [lambda x: x, AsyncCollectiveTensor], ids=["plain", "in a subclass"])
def test_a_view_that_torch_negates_lazily_is_refused(make, wrap, device, monkeypatch):
    """The view has the address, shape and strides of a tensor that has just been taken, as z.conj().imag has."""
    monkeypatch.setattr(runtime.Runtime, "launcher", lambda *_: lambda *_: None)
    case = make(device)
    for tensor in [leaf for leaf in tree_leaves(case.arguments()) if torch.is_tensor(leaf)]:
        if tensor.element_size() > 1:  # torch cannot view a negated tensor as bytes, which some calls do
            through(case, with_input(tensor, wrap(tensor)))
            with pytest.raises(ValueError, match=f"^{case.call}: .* negates lazily"):
                through(case, with_input(tensor, wrap(torch._neg_view(tensor))))


@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_scales_from_the_conjugate_of_a_complex_tensor_are_refused(device, backend):
    def product(scales):
        d = torch.empty(2, 128, dtype=torch.bfloat16, device=device)
        sm12x_gemm.fp8_gemm_nt((ones[:2], scales), (ones, torch.ones(1, 2, device=device)), d)
        return d

    ones, z = torch.ones(128, 256, device=device).to(FP8), torch.full((2, 2), 1j, device=device)
    call = torch.compile(product, backend=backend, fullgraph=True) if backend else product
    assert (call(z.imag) == 256).all() and (call(z.conj().imag.resolve_neg()) == -256).all()
    # A compiler wraps the error in one of its own.
    with pytest.raises((ValueError, RuntimeError), match="a's scales is a view that torch negates lazily"):
        call(z.conj().imag)


@every_call
@pytest.mark.filterwarnings("ignore")
def test_a_nested_tensor_in_a_repeated_call_raises(make, device, monkeypatch):
    monkeypatch.setattr(runtime.Runtime, "launcher", lambda *_: lambda *_: None)
    case, fresh = after_a_plain_run(make, device)
    for tensor in case.inputs():
        nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], device=device)
        with pytest.raises((TypeError, ValueError, RuntimeError)):
            through(fresh, with_input(tensor, nested))


@every_call
@pytest.mark.filterwarnings("ignore")
def test_transforms_that_cannot_be_served_are_refused(make, device, launches):
    case, fresh = after_a_plain_run(make, device)
    launches.clear()
    with pytest.raises(NotImplementedError, match=f"^{case.call}: .*vmap"):
        through(fresh, lambda function, tensors: torch.vmap(function)(*[x[None] for x in tensors]))
    assert not launches


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_sparse_tensors_and_a_stray_meta_tensor_are_refused(device, refuse):
    case = testing.dense(5, 200, 672, device)
    with pytest.raises(NotImplementedError, match=r"^fp8_gemm_nt: torch\.jit\.trace"):
        through(case, torch.jit.trace)
    values, scales = case.a
    case.a = (values, scales.to_sparse())
    refuse(case, "a's scales is torch.sparse_coo")
    case.a = (values.to("meta"), AsyncCollectiveTensor(scales))
    refuse(case, "a is on meta")


@every_call
def test_backward_raises_and_names_the_call(make, device, launches):
    case, fresh = after_a_plain_run(make, device)
    source, eager = float_input(case), launches_of(case, launches)
    through(fresh, with_input(source, source.detach().requires_grad_()))
    assert launches == eager * 2
    with torch.no_grad():
        fresh.check()
    for output in float_outputs(fresh):
        with pytest.raises(NotImplementedError, match=f"^{case.call}: this call has no gradient"):
            output.float().sum().backward(retain_graph=True)


@every_call
def test_a_tangent_is_not_dropped(make, device):
    case, fresh = after_a_plain_run(make, device)
    source = float_input(case)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=f"^{case.call}: this call has no gradient"):
        through(fresh, with_input(source, forward_ad.make_dual(source, torch.ones_like(source))))


@every_call
def test_overwriting_what_autograd_saved_is_noticed(make, device):
    case, _ = after_a_plain_run(make, device)
    given = list(map(id, tree_leaves(case.arguments())))
    written = [output for output in float_outputs(case) if id(output) in given]
    if not written:
        pytest.skip("it writes into no argument")
    losses = [(torch.ones_like(output, requires_grad=True) * output).sum() for output in written]
    case.run()
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_every_kind_of_output_still_takes_a_forward_pass_with_grad_mode_on(device):
    case, fresh = after_a_plain_run(lambda device: testing.dense(5, 200, 672, device), device)
    a = (case.a[0], case.a[1].detach().requires_grad_())
    whole = case.d.new_empty(2, 5, 200)
    with torch.inference_mode():
        made_for_inference = torch.empty_like(case.d)
    for d in (*whole.unbind(), made_for_inference):
        sm12x_gemm.fp8_gemm_nt(a, case.b, d)
        assert torch.equal(d, case.d)
    with pytest.raises(NotImplementedError, match=r"^fp8_gemm_nt"):
        whole.sum().backward()

    leaf = torch.zeros_like(case.d, requires_grad=True)
    with pytest.raises(ValueError, match="d is a leaf that requires grad"):
        sm12x_gemm.fp8_gemm_nt(a, case.b, leaf)
    assert not leaf.any()
    sm12x_gemm.fp8_gemm_nt(case.a, case.b, leaf)
    assert torch.equal(leaf, case.d)

    with torch.no_grad():
        through(fresh, with_input(case.a[1], a[1]))
    assert same_outputs(case, fresh) and not fresh.d.requires_grad


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_a_compiled_graph_runs_forward_and_raises_backward(backend, device):
    def layer(x):
        d = x.new_empty(len(x), 200)
        sm12x_gemm.fp8_gemm_nt(sm12x_gemm.per_token_cast_to_fp8(x, False), b, d)
        return d + x[:, :200]

    b, x = testing.dense(5, 200, 672, device).b, testing.Random(device).normal((5, 672), torch.bfloat16)
    expected = layer(x)
    result = torch.compile(layer, backend=backend, fullgraph=True)(x.requires_grad_())
    assert torch.equal(result, expected)
    with pytest.raises(NotImplementedError, match=r"^fp8_gemm_nt: this call has no gradient"):
        result.sum().backward()


def test_inductor_takes_ue8m0_scales(device):
    scales = ScaleFormat("e8m0", 1, 128)
    case = testing.dense(5, 200, 672, device, Formats(scales, scales))
    assert case.a[1].dtype == case.b[1].dtype == torch.float8_e8m0fnu
    through(case, lambda function, tensors: torch.compile(function, fullgraph=True)(*tensors)).check()


# On a CPU, finding vector instructions and precompiling headers would take five times as long as the test.
@inductor_config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False})
def test_inductor_lays_out_ue8m0_scales(device):
    def layouts(sf):
        transform = sm12x_gemm.transform_sf_into_required_layout
        return [transform(sf, 8, 256, (1, 128), disable_ue8m0_cast=disabled) for disabled in (False, True)]

    sf = torch.arange(120, 136, dtype=torch.uint8, device=device).view(8, 2).view(torch.float8_e8m0fnu)
    assert all(map(testing.same_bits, torch.compile(layouts, fullgraph=True)(sf), layouts(sf)))
