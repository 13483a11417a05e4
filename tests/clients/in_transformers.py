"""take_over on a small random Qwen3-MoE, which transformers loads from an FP8 checkpoint."""

import copy
import functools
import runpy

import pytest
import stand_ins
import tokenizers
import torch
import transformers
from expert_checkpoints import KINDS, LAYER, cases, named
from safetensors.torch import save_file
from transformers import core_model_loading
from transformers.integrations import accelerate
from transformers.integrations import finegrained_fp8 as fp8
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from sm12x_gemm import reference
from sm12x_gemm.clients.transformers import take_over
from sm12x_gemm.clients.vllm.trials.throwaway import Draws

# Every linear weight is 128 x 128, so that one kernel serves them all.
SIZE, EXPERTS, WORDS = 128, 4, 48
MODEL = {"hidden_size": SIZE, "moe_intermediate_size": SIZE, "intermediate_size": SIZE, "vocab_size": WORDS}
MODEL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64, "num_hidden_layers": 2}
MODEL |= {"num_experts": EXPERTS, "num_experts_per_tok": 2, "norm_topk_prob": True, "mlp_only_layers": [0]}
NOT_QUANTISED = "it is not quantised, or transformers has dequantised it"
PROMPT = [3, 14, 15, 9, 26]


def error(result, exact):
    return float((result.double().cpu() - exact.cpu()).norm() / exact.norm())


def quantised(*shape):
    """Blocks differ in size, so that a scale in the wrong place shows."""
    sizes = (1 + torch.rand(*shape[:-2], shape[-2] // 128, 1)).repeat_interleave(128, -2)
    return reference.per_block_cast_to_fp8(torch.randn(shape) * sizes / shape[-1] ** 0.5, use_ue8m0=False)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """One model, as published FP8 checkpoints hold it and with its weights dequantised."""
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**MODEL)
    plain = transformers.Qwen3MoeForCausalLM(config).bfloat16().state_dict()
    plain = {name: tensor for name, tensor in plain.items() if "_proj" not in name}
    plain["model.embed_tokens.weight"].normal_()
    stored, matrices = dict(plain), ["gate_proj", "up_proj", "down_proj"]
    names = [f"{layer}.self_attn.{each}_proj" for layer in range(2) for each in "qkvo"]
    names += [f"0.mlp.{each}" for each in matrices]
    names += [f"1.mlp.experts.{expert}.{each}" for expert in range(EXPERTS) for each in matrices]
    for key in (f"model.layers.{name}.weight" for name in names):
        stored[key], stored[f"{key}_scale_inv"] = weight = quantised(SIZE, SIZE)
        plain[key] = reference.dequantise_weight(*weight).float()

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(WORDS)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    folders = tmp_path_factory.mktemp("plain"), tmp_path_factory.mktemp("fp8")
    for folder, tensors in zip(folders, (plain, stored), strict=True):
        if tensors is stored:
            config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
            config.quantization_config["modules_to_not_convert"] = ["lm_head"]
        config.save_pretrained(folder)
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folders


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def load(checkpoints, device, monkeypatch):
    """With no GPU transformers would dequantise the model. It asks for accelerate, which one device does not need."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **kwargs: None)
    monkeypatch.setattr(accelerate, "is_accelerate_available", lambda *args: True)
    # On a CPU the weights would stay in the mapped file, where they are not aligned as a GPU's copies are.
    materialise = core_model_loading._materialize_copy
    monkeypatch.setattr(core_model_loading, "_materialize_copy", lambda *args: materialise(*args).clone())

    def load_model(is_fp8=True, dtype=torch.bfloat16):
        # The reference does not depend on which kernel transformers would pick for float32 experts on a GPU.
        options = {"dtype": dtype, "device_map": device} | ({} if is_fp8 else {"experts_implementation": "eager"})
        return transformers.AutoModelForCausalLM.from_pretrained(checkpoints[is_fp8], **options)

    return load_model


def test_it_generates_as_the_dequantised_model_does(load, device, launches, record_property):
    model, plain = load(), load(is_fp8=False, dtype=torch.float32)
    before = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    done = take_over(model)
    assert len(done.taken) == 12 and "model.layers.1.mlp.experts" in done.taken
    assert done.left == {"lm_head": NOT_QUANTISED} and not launches
    assert before == {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    assert take_over(model) == done

    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(torch.tensor([PROMPT], device=device), **options)
    assert len(launches) == 4 * (11 + 2)
    with torch.no_grad():
        exact = plain(result.sequences).logits[0, len(PROMPT) - 1 : -1]
    record_property("error of the logits", round(found := error(torch.cat(result.logits), exact), 4))
    assert found < 0.02  # so few tokens stay in bf16
    plain.model.layers[1].mlp.experts.down_proj.data.copy_(plain.model.layers[1].mlp.experts.down_proj.roll(1, 0))
    with torch.no_grad():
        assert error(plain(result.sequences).logits[0, len(PROMPT) - 1 : -1], exact) > 0.2  # wrong experts would show


def test_the_example(load, checkpoints, device, capsys):
    main = runpy.run_path(str(stand_ins.ROOT / "examples/transformers_generate.py"))["main"]
    main(checkpoints[True], "w3 w14", str(device), new_tokens=1)
    take_over(model := load())
    first = int(model(torch.tensor([[3, 14]], device=device)).logits[0, -1].argmax())
    assert capsys.readouterr().out.splitlines() == [
        "sm12x_gemm runs 12 of 13 linear and expert layers.",
        f"Left to transformers: lm_head ({NOT_QUANTISED}).",
        f"w3 w14 w{first}",
    ]


def test_a_linear_layer_passes_a_gradient_to_its_input(load, device):
    attention = load().model.layers[0].self_attn
    assert take_over(attention).taken == ("q_proj", "k_proj", "v_proj", "o_proj")
    layer = copy.deepcopy(attention.q_proj)
    layer.weight_scale_inv *= 2  # the copy must read its own weights
    x = torch.randn(1, SIZE, dtype=torch.bfloat16, device=device, requires_grad=True)
    layer(x).sum().backward()
    assert error(x.grad[0], reference.dequantise_weight(layer.weight, layer.weight_scale_inv).sum(0)) < 0.01


def test_a_hook_that_moves_tensors_stays(load, device, launches):
    layer, calls = load().model.layers[0].mlp.up_proj, []
    # This is how accelerate attaches the hooks of a device map.
    layer._old_forward, layer.forward = layer.forward, lambda x: calls.append(x) or layer._old_forward(x)
    take_over(layer)
    layer(torch.randn(1, SIZE, dtype=torch.bfloat16, device=device))
    assert len(calls) == len(launches) == 1


def test_a_grouped_linear_layer(device):
    layer = fp8.FP8GroupedLinear(SIZE, 2 * SIZE, 2, block_size=(128, 128)).to(device)
    layer.weight.data, layer.weight_scale_inv.data = (each.to(device) for each in quantised(2 * SIZE, SIZE))
    take_over(layer)
    x = torch.randn(1, 3, 2, SIZE, dtype=torch.bfloat16, device=device)
    weight = reference.dequantise_weight(layer.weight, layer.weight_scale_inv).view(2, SIZE, SIZE)
    assert error(layer(x), torch.einsum("btgk,gnk->btgn", x.double(), weight)) < 0.04


def make_experts(device, block_size=(128, 128), has_gate=True, **settings):
    config = transformers.Qwen3MoeConfig(**MODEL | settings)
    layer = fp8.FP8Experts(config, block_size, has_gate=has_gate).to(device)
    layer.has_gate = has_gate  # a decorator has overwritten it, which transformers applies again for each model
    return layer


EXPERT_FORMS = {
    "a limit": {"swiglu_limit": 0.5},
    "one scale for each matrix": {"block_size": None},
    "GELU": {"hidden_act": "gelu"},
    "MiniMax-M3's gate": {"swiglu_alpha": 1.702, "swiglu_limit": 0.5},
    "no gate": {"has_gate": False, "hidden_act": "relu2"},
}


@pytest.mark.parametrize("form", EXPERT_FORMS)
def test_experts_equal_transformers_own_loop(form, device, monkeypatch):
    layer = make_experts(device, **EXPERT_FORMS[form])
    for name, rows in (("gate_up_proj", 2 * SIZE) if layer.has_gate else ("up_proj", SIZE), ("down_proj", SIZE)):
        weight = [each.to(device) for each in quantised(EXPERTS, rows, SIZE)]
        getattr(layer, name).data.copy_(weight[0])
        getattr(layer, f"{name}_scale_inv").data.copy_(weight[1])
    x, weights = torch.randn(3, SIZE, device=device).bfloat16(), torch.rand(3, 2, device=device)
    ids = torch.tensor([[0, 3], [2, EXPERTS], [1, 0]], device=device)  # EXPERTS marks another rank's

    def exact_linear(x, weight, scales, **options):
        return x @ reference.dequantise_weight(weight, scales).T

    monkeypatch.setattr(layer, "linear", exact_linear)
    with torch.no_grad():
        exact = layer(x.double(), ids, weights)
    take_over(layer)
    assert error(layer(x, ids, weights), exact) < 0.01


@pytest.fixture
def load_compressed(load, device, tmp_path):
    """Gives a dense model whose MLP is compressed, and the same model with its values in float32."""

    def load_both(kind, width=SIZE):
        config = transformers.Qwen3Config(**MODEL | {"hidden_size": 256, "num_hidden_layers": 1})
        config.intermediate_size, draws = width, Draws()
        plain = transformers.Qwen3ForCausalLM(config).bfloat16().float()
        stored = {name: tensor.bfloat16() for name, tensor in plain.state_dict().items() if ".mlp." not in name}
        for name, layer in plain.model.layers[0].mlp.named_children():
            if name.endswith("_proj"):
                tensors, exact = KINDS[kind].module(draws, *layer.weight.shape)
                layer.weight.data.copy_(exact)
                stored |= {f"{LAYER}mlp.{name}.{key}": torch.atleast_1d(each) for key, each in tensors.items()}
        config.quantization_config = KINDS[kind].config | {"quantization_status": "compressed"}
        config.save_pretrained(tmp_path)
        save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
        return transformers.Qwen3ForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16, device_map=device), plain

    return load_both


def logits_error(model, plain):
    with torch.no_grad():
        return error(model(torch.tensor([PROMPT], device=model.device)).logits, plain(torch.tensor([PROMPT])).logits)


@pytest.mark.parametrize(
    "kind", cases(named("ct-*", but="*-a16 *-a8 ct-int4 ct-int4-32 ct-int8-rows"), on_gpu="*-tensor *-128 ct-int8")
)
def test_compressed_layers_stay_compressed(load_compressed, launches, kind):
    model, plain = load_compressed(kind)
    before = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    assert len((done := take_over(model)).taken) == 3 and take_over(model) == done, done
    assert logits_error(model, plain) < 0.02 and len(launches) == 3
    assert before == {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}


def test_a_compressed_layer_follows_its_parameters(load_compressed):
    model, plain = load_compressed("ct-nvfp4")
    with pytest.raises(ValueError, match="first call would dequantise it, so pass that model"):
        take_over(model.model)
    take_over(model)
    scale = f"{LAYER}mlp.up_proj.weight_global_scale"
    model.load_state_dict({scale: -model.state_dict()[scale]}, strict=False)
    plain.model.layers[0].mlp.up_proj.weight.data.neg_()
    assert logits_error(model, plain) < 0.02


def test_a_compressed_layer_that_is_left_still_runs(load_compressed, launches):
    model, plain = load_compressed("ct-fp8-a16", width=72)
    assert "K must be a multiple of 16" in take_over(model).left[f"{LAYER}mlp.down_proj"]
    assert logits_error(model, plain) < 0.02 and len(launches) == 2


def test_transformers_own_layer_for_fp8_by_row(load_compressed, monkeypatch, launches):
    """It is chosen by `use_optimized_inference`, on a GPU."""
    monkeypatch.setattr(
        CompressedTensorsHfQuantizer, "validate_environment", lambda self, **_: setattr(self, "use_fp8_kernel", True)
    )
    model, plain = load_compressed("ct-fp8-rows")
    assert type(model.model.layers[0].mlp.up_proj).__name__ == "CompressedTensorsFP8Linear"
    assert len(take_over(model).taken) == 3 and logits_error(model, plain) < 0.02 and len(launches) == 3


def wrapped_linear(device):
    layer = fp8.FP8Linear(SIZE, SIZE, (128, 128)).to(device)
    layer.forward = functools.partial(layer.forward)
    return layer


REFUSALS = {
    "its gate is not SiLU": lambda device: make_experts(device, swiglu_alpha=1.5, swiglu_limit=7.0),
    "is not squared ReLU": lambda device: make_experts(device, has_gate=False),
    # These two have scales of the shape that blocks of 128 x 128 have.
    "matrices of 224 rows": lambda device: make_experts(device, moe_intermediate_size=224),
    "blocks are 96 x 128": lambda device: fp8.FP8Linear(SIZE, 192, (96, 128)).to(device),
    "K must be a multiple of 16": lambda device: fp8.FP8Linear(72, SIZE, (128, 128)).to(device),
    "meta is not a CUDA device": lambda device: fp8.FP8Linear(SIZE, SIZE, (128, 128)).to("meta"),
    "forward has been replaced": wrapped_linear,
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_what_the_kernels_cannot_run_is_left_by_name(reason, device):
    odd = REFUSALS[reason](device)
    before = odd.forward
    done = take_over(torch.nn.ModuleDict({"usual": make_experts(device, hidden_act="gelu_pytorch_tanh"), "odd": odd}))
    assert done.taken == ("usual",) and reason in done.left["odd"] and odd.forward == before


def test_bad_input(load):
    with pytest.raises(TypeError, match=r"model is a str, but must be a torch\.nn\.Module"):
        take_over("Qwen/Qwen3-30B-A3B-FP8")
    with pytest.raises(ValueError, match=r"model\.dtype is torch\.float32, but must be"):
        take_over(load(dtype=torch.float32))
    with pytest.raises(ValueError, match=r"(?s)no quantised layer.*q_proj and 12 more \(it is not quantised"):
        take_over(load(is_fp8=False))
