"""What `check` does before it asks vLLM. tests/clients/in_vllm_check.py has the rest."""

import json
from pathlib import Path

import pytest
import torch

from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.cli import _serving, main
from sm12x_gemm.clients.vllm import dry_run


@pytest.fixture
def asked(monkeypatch):
    """Each question, with the files of its folder. vLLM then refuses."""
    questions = []

    def ask(question, verbose=False):
        files = {path.name: json.loads(path.read_text()) for path in Path(question.model).glob("*.json")}
        questions.append((question, files))
        raise ValueError("no such architecture")

    monkeypatch.setattr(_serving, "has_vllm", lambda: True)
    monkeypatch.setattr(dry_run, "ask", ask)
    return questions


@pytest.mark.parametrize("beside", ["big.hf_quant_config.json", "hf_quant_config.json"])
def test_a_lone_configuration_comes_with_its_quantisation(asked, tmp_path, beside):
    (tmp_path / "big.json").write_text('{"hidden_size": 8, "auto_map": {}}', encoding="utf-16")
    (tmp_path / beside).write_text('{"producer": 1}')
    flags = ["-tp", "8", "--gpu-memory-utilization", "0.5", "--speculative-config", '{"a_b": 1}', "--served-model-name"]
    assert main(["check", str(tmp_path / "big.json"), *flags, "a", "b", "--gpu", "DGX Spark", "--json"]) == 1
    ((question, files),) = asked
    assert question.flags == [*flags, "a", "b"] and question.gpu.name == "gb10"
    assert files == {"config.json": {"hidden_size": 8}, "hf_quant_config.json": {"producer": 1}}
    assert not Path(question.model).exists()


def test_a_folder_is_given_as_it_is(asked, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    for model in (tmp_path, tmp_path / "config.json"):
        main(["check", str(model), "--gpu", "5090"])
    assert [question.model for question, _ in asked] == [str(tmp_path)] * 2


def test_refusals(asked, tmp_path, capsys, monkeypatch, setenv):
    def refusal(*arguments):
        assert main(["check", *map(str, arguments)]) == 1
        return capsys.readouterr().err

    setenv(EMULATE=None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "with --gpu or SM12X_GEMM_EMULATE" in refusal(tmp_path)
    assert f"cannot read {tmp_path / 'config.json'}" in refusal(tmp_path, "--gpu", "gb10")
    monkeypatch.setattr(_serving, "has_vllm", lambda: False)
    assert "builds the model with vLLM, which this Python cannot find" in refusal(tmp_path)
    with pytest.raises(SystemExit):
        main(["check", "-tp", "8", str(tmp_path)])
    assert "MODEL must come before vLLM's flags" in capsys.readouterr().err and not asked


def test_a_child_that_dies_is_reported(monkeypatch):
    monkeypatch.setattr(dry_run, "_START", "import sys; print('out of memory'); sys.exit(9)")
    with pytest.raises(ValueError, match=r"ended with status 9\. out of memory"):
        dry_run.ask(dry_run.Question("model", [], GPUS["gb10"]))


def test_prewarm_goes_by_the_fields_if_vllm_cannot_tell(asked, tmp_path, capsys):
    fields = {"model_type": "qwen3_moe", "hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 128}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    command = ["prewarm", "--model", str(tmp_path), "--tp", "2", "--gpu", "gb10", "--dry-run"]
    with pytest.warns(UserWarning, match="fusions are left out: no such architecture"):
        assert main(command) == 0
    assert "qkv_proj" in capsys.readouterr().out and asked[0][0].flags == ["-tp", "2", "-dp", "1"]
    assert main([*command, "--", "--dtype", "half"]) == 1 and asked[1][0].flags[4:] == ["--dtype", "half"]
