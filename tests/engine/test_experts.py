"""Models with experts: divided among ranks, stored in FP8, and in bf16 on a GPU."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from support.engines import LocalEngine
from support.thread_ranks import PROMPTS, last_logits, logits_on_ranks, rank_of
from support.tiny_models import reference_model
from twostroke.engine.models.tensors import weight_bytes


def expected_logits(folder):
    with torch.no_grad():
        return reference_model(str(folder))(torch.tensor(PROMPTS)).logits[:, -1]


@pytest.mark.parametrize(("ranks", "ep_size"), [(2, 1), (4, 2), (4, 4)])
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v2", "deepseek_v3"])
def test_any_division_gives_transformers_logits(tiny_model, family, ranks, ep_size):
    logits = logits_on_ranks(tiny_model(family), ranks, ep_size=ep_size)
    torch.testing.assert_close(logits, expected_logits(tiny_model(family)), atol=1e-4, rtol=1e-4)


def test_the_planned_bytes_are_those_of_the_checkpoint(tiny_model):
    folder = tiny_model("deepseek_v3")
    tensors = reference_model(folder).state_dict()
    stored = sum(t.nbytes for name, t in tensors.items() if t.dim() > 1 and ".gate." not in name)
    assert weight_bytes(rank_of(folder, 0, 1)[1], torch.float32, None, None) == stored


def test_experts_and_latent_expansions_stored_in_fp8_are_widened_as_they_load(tiny_model, tmp_path):
    narrow, wide = (
        shutil.copytree(tiny_model("deepseek_v3"), tmp_path / name) for name in ("narrow", "wide")
    )
    for path in wide.glob("*.safetensors"):
        widened, stored = load_file(path), load_file(narrow / path.name)
        for name in [name for name in stored if ".experts." in name or "kv_b_proj" in name]:
            scales = torch.rand([size // 8 for size in stored[name].shape]) / 100 + 0.01
            each = scales.repeat_interleave(8, 0).repeat_interleave(8, 1)
            stored[name], stored[f"{name}_scale_inv"] = (stored[name] / each).to(torch.float8_e4m3fn), scales
            widened[name] = stored[name].float() * each
        for folder, tensors in ((narrow, stored), (wide, widened)):
            save_file({n: t.clone() for n, t in tensors.items()}, folder / "new", {"format": "pt"})
            (folder / "new").replace(folder / path.name)
    config = json.loads((narrow / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    (narrow / "config.json").write_text(json.dumps(config))
    torch.testing.assert_close(logits_on_ranks(narrow, 2), expected_logits(wide), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v2", "deepseek_v3"])
def test_bf16_logits_are_within_twice_the_error_of_transformers(tiny_model, family):
    """Of the median prompt, since rounding now and then chooses another expert, on either side."""
    folder = tiny_model(family)
    ours = last_logits(LocalEngine(folder, device="cuda", dtype="bfloat16").loaded.runner)
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
        theirs = model(torch.tensor(PROMPTS).cuda()).logits[:, -1].float().cpu()
    error, allowed = ((each - expected_logits(folder)).norm(dim=1).median() for each in (ours, theirs))
    assert error <= 2 * allowed
