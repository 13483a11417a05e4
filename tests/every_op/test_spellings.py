"""One call in its other spellings: under another name, and with equal values of other types."""

import pickle

import numpy as np
import pytest
import torch
from calls import SMALL, K, N, each_call, same_outputs, twin
from torch.utils._pytree import tree_map

import sm12x_gemm
from sm12x_gemm import testing, utils
from sm12x_gemm.core import runtime
from sm12x_gemm.core.dispatch import Dispatcher

pytest_plugins = "call_fixtures"


def outcome(case, respell):
    args, kwargs = tree_map(lambda x: respell(x) if type(x) is int else x, case.arguments())
    try:
        getattr(sm12x_gemm, case.call)(*args, **kwargs)
    except (TypeError, ValueError) as error:
        return str(error)
    return "taken"


@each_call(SMALL)
@pytest.mark.parametrize("respell", [np.int64, float])
def test_a_number_fares_the_same_in_a_first_and_in_a_repeated_call(make, respell, device):
    case = make(device)
    runtime.forget_calls()
    first = outcome(case, respell)
    runtime.forget_calls()
    case.run()
    assert outcome(case, respell) == first
    assert first == "taken" or respell is float


def test_numpy_numbers_are_recorded_as_plain_ones(device, setenv, tmp_path):
    setenv(RECORD=tmp_path / "run")
    case = testing.prenorm(13, 24, 704, device, 3)
    case.splits = np.int64(3)
    case.run()
    case.check()
    assert '"prenorm"' in (tmp_path / "run").read_text()


def test_a_recipe_in_a_list_is_looked_up_as_a_tuple_is(device, monkeypatch):
    case = testing.dense(13, N, K, device)
    other = twin(case)
    case.options, other.options = {"recipe": (1, 128, 128)}, {"recipe": [1, 128, 128]}
    case.run()
    monkeypatch.setattr(Dispatcher, "_check_and_plan", None)
    other.run()
    assert same_outputs(case, other)


def test_views_at_one_address_are_told_apart_and_each_prepared_once(device):
    seen, x, out = [], torch.ones(4, 4, device=device), torch.ones(1, device=device)
    dispatcher = Dispatcher(("x",), ("out",), lambda arguments: seen.append(arguments.tensors["x"]) or [])
    views = [x, x.T, x.view(2, 8), x[:, :2], x[:, ::2], x.view(torch.int32), x[:2], x.flatten()[1:9].view(2, 4)]
    for view in (*views, *views, x[2:]):
        dispatcher.run("call", [view], [out], (), ())
    assert list(map(id, seen)) == list(map(id, views))


def test_an_input_that_is_absent_or_given_twice_makes_a_call_of_another_kind(device):
    seen, x, y, out = [], *(torch.ones(4, device=device) for _ in range(3))
    dispatcher = Dispatcher(("x", "y"), ("out",), lambda arguments: seen.append(arguments.tensors["y"]) or [])
    seconds = [x, None, y, y[:2], y[:0]]
    for order in (seconds, seconds[::-1]):
        runtime.forget_calls(), seen.clear()
        for second in order * 2:
            dispatcher.run("call", [x, second], [out], (), ())
        assert list(map(id, seen)) == list(map(id, order))


def test_any_operation_looks_up_options_that_hold_lists(device):
    seen, x = [], torch.ones(1, device=device)
    dispatcher = Dispatcher(("x",), (), lambda arguments, *values: seen.append(values) or [])
    for size, option in ((3.0, [1, [np.int32(2)]]), (3, (1, (2,))), (np.int8(3), (1.0, [2]))):
        dispatcher.run("call", [x], [], (option,), (size,))
    assert repr(seen) == "[(3, (1, (2,)))]"


@pytest.mark.parametrize("name", [name for name in sm12x_gemm.__all__ if "gemm" in name or name.endswith("_logits")])
def test_an_error_has_the_name_that_was_called(name):
    call = getattr(sm12x_gemm, name)
    required = call.__code__.co_argcount - len(call.__defaults__ or ())
    with pytest.raises(TypeError, match=f"^{name}: "):
        call(*[None] * required)
    assert pickle.loads(pickle.dumps(call)) is call and call.__doc__


@pytest.mark.parametrize(
    ("module", "name", "advice"),
    [
        (sm12x_gemm, "fp4_gemm_nt", "fp8_fp4"),
        (sm12x_gemm, "k_grouped_fp4_gemm_nt_contiguous", "FP8 or bf16"),
        (sm12x_gemm, "fp8_fp4_mega_moe", "m_grouped"),
        (sm12x_gemm, "get_deterministic_algorithms", "SM12X_GEMM_BATCH_INVARIANT"),
        (utils, "per_custom_dims_cast_to_fp8", "per_block_cast_to_fp8"),
        (utils.layout, "get_col_major_tma_aligned_tensor", "get_mn_major_tma_aligned_tensor"),
        (sm12x_gemm, "nonsense", "no attribute 'nonsense'$"),
    ],
)
def test_an_absent_name_says_what_to_use(module, name, advice):
    assert not hasattr(module, name)
    with pytest.raises(AttributeError, match=advice):
        getattr(module, name)
