"""Compares the files of `--debug-tensor-dump-output-folder` with transformers' hidden states."""

import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from support.harness.real_engine import LocalEngine
from support.models.tiny_models import is_greedy_answer, random_prompts, reference_model
from twostroke.common.errors import SetupError
from twostroke.engine.models import tensor_dump


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_layers_output_is_saved_for_every_token(tiny_model, tmp_path, device):
    path, (prompt,) = tiny_model("qwen3_moe"), random_prompts(30)
    engine = LocalEngine(
        path, device=device, chunked_prefill_size=20, debug_tensor_dump_output_folder=str(tmp_path)
    )
    (answer,) = engine.generate([prompt], 3)
    assert is_greedy_answer(path, prompt, answer)

    files = sorted(tmp_path.glob("*/pass-*.safetensors"))
    with safe_open(files[0], "pt") as file:
        assert file.metadata() == {"twostroke_tensor_dump": "1"}
    passes = [load_file(file) for file in files]
    saved = {name: torch.cat([each[name] for each in passes]) for name in passes[0]}
    assert [len(each["tokens"]) for each in passes] == [20, 10, 1, 1]
    assert saved["tokens"].tolist() == prompt + answer[:2] and saved["positions"].tolist() == [*range(32)]
    with torch.no_grad():
        model = reference_model(path).model
        _, first, last = model(saved["tokens"][None].long(), output_hidden_states=True).hidden_states
        torch.testing.assert_close(saved["layers.0"], first[0], atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(model.norm(saved["layers.1"]), last[0], atol=1e-3, rtol=1e-3)


def test_a_dump_is_bounded_and_its_failure_fails_no_request(tiny_model, tmp_path, monkeypatch, caplog):
    path, (prompt,) = tiny_model("llama"), random_prompts(5)
    monkeypatch.setattr(tensor_dump, "MAX_PASSES", 2)
    folders = tmp_path / "kept", tmp_path / "lost"
    engines = [LocalEngine(path, debug_tensor_dump_output_folder=str(folder)) for folder in folders]
    shutil.rmtree(folders[1])
    assert all(is_greedy_answer(path, prompt, engine.generate([prompt], 6)[0]) for engine in engines)
    assert len([*folders[0].glob("*/*")]) == 2 and caplog.text.count("the tensor dump has stopped") == 1

    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="cannot write to --debug-tensor-dump-output-folder"):
        LocalEngine(path, debug_tensor_dump_output_folder=str(tmp_path / "file"))
