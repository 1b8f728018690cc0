"""Named parameters and the forward pass's interface, which every model family gets from `engine/layers/`."""

import gc
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support.harness.thread_ranks import (
    PROMPTS,
    build_model,
    last_logits,
    logits_on_ranks,
    rank_of,
    runners_on_ranks,
)
from support.models.tiny_models import FAMILIES, reference_model, write_model
from twostroke.engine.kernels.interface import TorchLinear
from twostroke.engine.kernels.reference.backend import TorchKernels
from twostroke.engine.loader.checkpoint import Checkpoint
from twostroke.engine.models.tensor_dump import HiddenStates
from twostroke.engine.quantization.online import ONLINE_FP8


@pytest.fixture
def unpacked_gemms(monkeypatch):
    """Makes the CPU's GEMMs read the loaded matrices themselves, as a GPU's do."""
    monkeypatch.setattr(
        TorchKernels, "linear", lambda self, w, bias, shared=False: TorchLinear(self, w, bias)
    )


def addresses(model):
    return {name: each.data.data_ptr() for layer in model.walk() for name, each in layer.parameters.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_parameter_tables_name_every_tensor_of_the_checkpoint(tiny_model, unpacked_gemms, family):
    stored = {name for path in Path(tiny_model(family)).glob("*.safetensors") for name in load_file(path)}
    (runner,) = runners_on_ranks(tiny_model(family), 1)
    names = set(addresses(runner._model))
    if any(name.endswith("experts.down_proj") for name in stored):  # the checkpoint stacks its experts
        names = {re.sub(r"experts\.\d+\.(gate|up)_proj", "experts.0.gate_up_proj", name) for name in names}
        names = {re.sub(r"experts\.\d+\.(\w+)\.weight", r"experts.\1", name) for name in names}
        names = {re.sub(r"experts\.\d+\.(\w+)\.bias", r"experts.\1_bias", name) for name in names}
    assert names == stored


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "deepseek_v3"])
def test_loading_again_overwrites_the_weights_in_place(tiny_model, unpacked_gemms, tmp_path, family):
    """These families have a tied head, norms with an offset, and MLA with experts."""
    other = Path(write_model(tmp_path, family, seed=1))
    (runner,) = runners_on_ranks(tiny_model(family), 1)
    before = addresses(runner._model)
    runner._model.load_weights(Checkpoint(other, other))
    assert addresses(runner._model) == before
    torch.testing.assert_close(last_logits(runner), logits_on_ranks(other, 1), atol=1e-5, rtol=0)


def test_a_matrix_that_its_kernel_repacks_is_freed_and_can_be_loaded_again(model, tmp_path):
    other = Path(write_model(tmp_path, "llama", seed=1))
    (runner,) = runners_on_ranks(model, 1, ONLINE_FP8)
    assert not any(
        each.parameters or hasattr(each.method._parts[0], "matrix") for each in runner._model.linears()
    )
    runner._model.load_weights(Checkpoint(other, other))
    assert torch.equal(last_logits(runner), logits_on_ranks(other, 1, ONLINE_FP8))


def test_a_model_is_built_and_sized_without_allocating_a_tensor(tiny_model):
    def count_values():
        return sum(each.numel() for each in gc.get_objects() if type(each) is torch.Tensor)

    source, sharding, _ = rank_of(folder := tiny_model("deepseek_v3"), 0, 1)
    before, model = count_values(), build_model(folder, source, sharding)
    assert model.total_bytes() > 0 and count_values() <= before


def test_the_forward_pass_takes_embeddings_and_captures_the_chosen_layers(tiny_model):
    folder, captures = tiny_model("gemma3_text"), []
    (runner,) = runners_on_ranks(folder, 1)
    embeddings = torch.randn(320, 64, generator=torch.Generator().manual_seed(0))

    def forward(*args, real=runner._model.forward):
        captures.append(HiddenStates({1, 3}, torch.device("cpu")))
        return real(*args[:-2], captures[-1], args[-1])

    runner._model.embed, runner._model.forward = lambda tokens: embeddings[tokens], forward
    logits = last_logits(runner)
    with torch.no_grad():
        inputs = embeddings[torch.tensor(PROMPTS)]
        expected = reference_model(folder)(inputs_embeds=inputs, output_hidden_states=True)
    torch.testing.assert_close(logits, expected.logits[:, -1], atol=2e-4, rtol=1e-4)
    assert captures[-1].outputs.keys() == {1, 3}
    for index, ours in captures[-1].outputs.items():
        torch.testing.assert_close(ours, expected.hidden_states[index + 1][:, -1], atol=1e-3, rtol=1e-3)
