"""The logits of MTP and EAGLE-3 heads against references, and the errors for heads that cannot be used."""

import functools
import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers.modeling_layers import MtpModel

from support.harness.draft_head import HeadOnRank, configure, draft_logits_on_ranks
from support.models import quantized_models
from support.models.draft_heads import (
    MTP_FAMILIES,
    Eagle3Reference,
    reference_draft_logits,
    target_outputs,
    with_mtp_head,
)
from support.models.quantized_models import tensors_of, write_checkpoint, write_quantized
from support.models.tiny_models import random_prompts, reference_model, write_model
from twostroke.common.errors import SetupError

TOKENS = random_prompts(40)[0]
CHUNK_ENDS = 18, 35, 36  # Three draft passes follow the last chunk.


def assert_drafts_like(reference, **settings):
    expected = reference_draft_logits(reference, TOKENS, CHUNK_ENDS[-1])[CHUNK_ENDS[0] :]
    logits = draft_logits_on_ranks(TOKENS, CHUNK_ENDS, **reference.settings | settings)
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-4)


def edit_config(folder, **fields):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def refusal(**settings):
    """Returns the error of a worker that loads with these settings, which must be one line."""
    with pytest.raises(SetupError) as error:
        config = configure(**settings | {"tp_size": 1})
        HeadOnRank(config.resized(type(config.settings)(**settings), 0))
    assert "\n" not in str(error.value)
    return str(error.value)


@pytest.fixture(scope="module")
def mtp(tiny_model, tmp_path_factory):
    """Returns a function that takes a family and returns the reference of a tiny model with an MTP head."""
    return functools.cache(lambda name: with_mtp_head(tiny_model(name), name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """A target whose default layers for EAGLE-3 are 2, 4 and 5."""
    return write_model(tmp_path_factory.mktemp("target"), "qwen3", num_hidden_layers=8)


@pytest.mark.parametrize("family", MTP_FAMILIES)
def test_an_mtp_head_matches_the_reference_under_tp(mtp, family):
    assert_drafts_like(mtp(family), tp_size=2, ep_size=2 if family == "glm4_moe" else 1)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_an_mtp_head_matches_that_of_transformers(mtp, family):
    head, tokens = mtp(family), torch.tensor([TOKENS])
    model = reference_model.__wrapped__(head.path)
    model._keys_to_ignore_on_load_unexpected = [
        r"model\.layers\.2.*"
    ]  # It lists the published models' layers.
    theirs, positions = MtpModel.from_pretrained(model).eval(), torch.arange(1, len(TOKENS))[None]
    with torch.no_grad():
        hidden = target_outputs(head.target, tokens[:, :-1])[2]
        expected = model.lm_head(theirs.forward_layer(0, hidden, positions, None, tokens[:, 1:]))[0]
    logits = draft_logits_on_ranks(TOKENS, (1, len(TOKENS) - 1), **head.settings)
    torch.testing.assert_close(logits, expected[1:], atol=1e-3, rtol=1e-4)


def test_an_mtp_head_that_is_published_by_itself(mtp, tmp_path):
    head = mtp("deepseek_v3")
    own = {name: tensor for name, tensor in tensors_of(head.path).items() if ".layers.2." in name}
    write_checkpoint(head.target, tmp_path, {name.replace("s.2.", "s.0.", 1): t for name, t in own.items()})
    flags = {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": str(tmp_path)}
    assert_drafts_like(head, model_path=head.target, **flags)


@pytest.mark.parametrize("quantizes_head", [True, False])
def test_an_mtp_head_in_a_quantised_checkpoint(mtp, tmp_path, quantizes_head):
    head, awq = mtp("qwen3_5_text"), quantized_models.awq(32)

    def quantize(module, weight):
        is_chosen = module.endswith(("_proj", ".fc")) and (quantizes_head or not module.startswith("mtp."))
        return is_chosen and awq.quantize(module, weight)

    paths = write_quantized(head.path, tmp_path, awq._replace(quantize=quantize))
    assert ("mtp.fc.qweight" in tensors_of(paths[0])) == quantizes_head
    ours, expected = (
        draft_logits_on_ranks(TOKENS, CHUNK_ENDS, tp_size, **head.settings | {"model_path": path})
        for tp_size, path in zip((2, 1), paths, strict=True)
    )
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("head", "fields", "tp_size"),
    [
        ({}, {}, 4),
        # SGLang reads this list as the layers whose outputs are wanted.
        ({"layers": (1, 3, 7)}, {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 6]}}, 1),
        ({"layers": (1, 8)}, {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 8]}}, 1),
        ({"layers": ()}, {"eagle_config": {"use_aux_hidden_state": False}}, 1),
        ({"fc_norm": True, "norm_output": True, "has_biases": True, "kv_heads": 1}, {}, 2),
        ({"draft_vocab_size": None}, {}, 2),
        ({}, {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}, 1),
        ({"hidden_size": 48, "has_embedding": True}, {"target_hidden_size": 64}, 1),
    ],
)
def test_an_eagle3_head_from_specforge(target, tmp_path, head, fields, tp_size):
    reference = Eagle3Reference(target, **{"layers": (2, 4, 5)} | head)
    assert_drafts_like(reference.write_specforge(tmp_path, **fields), tp_size=tp_size)


@pytest.mark.parametrize(
    ("head", "fields"),
    [
        ({"norm_before_residual": True}, {}),  # the default of this layout
        ({"norm_before_fc": True, "has_qk_norm": True}, {"norm_before_residual": False}),
    ],
)
def test_an_eagle3_head_from_speculators(target, tmp_path, head, fields):
    reference = Eagle3Reference(target, (1, 3, 6), has_embedding=True, **head)
    assert_drafts_like(reference.write_speculators(tmp_path, **fields), tp_size=2)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_text", "qwen3_5_text", "deepseek_v3"])
def test_an_eagle3_head_beside_other_kinds_of_kv(tiny_model, tmp_path, family):
    reference = Eagle3Reference(tiny_model(family), (0, 1, 2), has_embedding=True, norm_before_residual=True)
    assert_drafts_like(reference.write_speculators(tmp_path), tp_size=2)


def test_an_eagle3_head_in_the_format_of_torch_save(target, tmp_path):
    path = tmp_path / "pytorch_model.bin"
    head = Eagle3Reference(target, (2, 4, 5)).write_specforge(tmp_path, lambda each: torch.save(each, path))
    assert_drafts_like(head)
    first = configure(**head.settings).head.describe()
    head.tensors["fc.weight"][0, 0] += 1
    assert (
        configure(
            **head.write_specforge(tmp_path, lambda each: torch.save(each, path)).settings
        ).head.describe()
        != first
    )
    path.write_bytes(path.read_bytes()[:-100])
    assert "the file is truncated" in refusal(**head.settings)
    torch.save({"fc.weight": Path("not a tensor")}, path)
    assert "holds more than tensors" in refusal(**head.settings)


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip format", "legacy format"])
def test_a_head_whose_pickle_would_run_code_is_refused(target, tmp_path, monkeypatch, is_zip):
    path, marker = tmp_path / "pytorch_model.bin", tmp_path / "made by the pickle"

    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    def save(tensors):
        torch.save(tensors | {"extra": MakesFolder()}, path, _use_new_zipfile_serialization=is_zip)

    head = Eagle3Reference(target, (2, 4, 5)).write_specforge(tmp_path, save)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # It must not lift the restriction.
    assert "holds more than tensors" in refusal(**head.settings)
    assert not marker.exists()
    torch.load(path, weights_only=False)  # An unrestricted load does run the file's code.
    assert marker.exists()


@pytest.mark.parametrize("quantized", ["model_path", "speculative_draft_model_path"])
def test_only_one_of_a_target_and_its_eagle3_head_may_be_quantised(target, tmp_path, quantized):
    settings = Eagle3Reference(target, (2, 4, 5)).write_specforge(tmp_path / "head").settings
    paths = write_quantized(settings[quantized], tmp_path, quantized_models.awq(32))
    ours, expected = (
        draft_logits_on_ranks(TOKENS, CHUNK_ENDS, tp_size, **settings | {quantized: path})
        for tp_size, path in zip((2, 1), paths, strict=True)
    )
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("family", ["deepseek_v32", "qwen3_5_text", "EAGLE-3"])
def test_dummy_weights_with_fp8_weights_and_cache(tiny_model, target, tmp_path, family):
    if family == "EAGLE-3":
        settings = Eagle3Reference(target).write_specforge(tmp_path, save=lambda _: None).settings
    else:
        settings = {"model_path": tiny_model(family), "speculative_algorithm": "NEXTN"}
    plain = draft_logits_on_ranks(TOKENS, CHUNK_ENDS, load_format="dummy", **settings)
    split = draft_logits_on_ranks(TOKENS, CHUNK_ENDS, 2, load_format="dummy", **settings)
    torch.testing.assert_close(split, plain, atol=1e-4, rtol=1e-4)
    fp8 = {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}
    rounded = draft_logits_on_ranks(TOKENS, CHUNK_ENDS, 2, load_format="dummy", **settings, **fp8)
    known = plain.isfinite()
    assert torch.equal(known, rounded.isfinite()) and known.sum(1).min() >= 101
    assert 1e-3 < (rounded - plain)[known].norm() / plain[known].norm() < 0.4


def test_a_head_adds_its_weights_and_one_layer_of_kv_to_the_plan(mtp):
    head = mtp("qwen3_5_text")
    plain, with_head = configure(model_path=head.path), configure(**head.settings)
    matrices = [t for name, t in tensors_of(head.path).items() if name.startswith("mtp.") and t.dim() == 2]
    assert with_head.weight_bytes - plain.weight_bytes == sum(matrix.nbytes for matrix in matrices)
    assert (
        with_head.layout.page_bytes == plain.layout.page_bytes // 2 * 3
    )  # The model has 2 attention layers.
    assert len(with_head.kv_specs) == len(plain.kv_specs)


def test_a_head_in_place_of_the_model_is_refused(target, tmp_path):
    for write in (Eagle3Reference.write_specforge, Eagle3Reference.write_speculators):
        assert "holds a draft head" in refusal(model_path=write(Eagle3Reference(target), tmp_path).path)


@pytest.mark.parametrize("write", [Eagle3Reference.write_specforge, Eagle3Reference.write_speculators])
def test_an_eagle3_head_in_place_of_an_mtp_head_is_refused(mtp, target, tmp_path, write):
    settings = write(Eagle3Reference(target), tmp_path).settings | {"speculative_algorithm": "EAGLE"}
    (tmp_path / "model.safetensors").unlink()  # The refusal needs no download of the weights.
    for model in (target, mtp("qwen3_5_text").path):
        assert "is an EAGLE-3 head" in refusal(**settings | {"model_path": model})


def test_a_model_without_mtp_is_refused_before_a_head_is_read(mtp, target, tmp_path):
    (tmp_path / "config.json").write_text((Path(mtp("qwen3_5_text").path) / "config.json").read_text())
    flags = {"speculative_algorithm": "NEXTN", "speculative_draft_model_path": str(tmp_path)}
    assert "served model's model_type='qwen3' has no" in refusal(model_path=target, **flags)


@pytest.mark.parametrize(
    ("part", "omission", "tensor"),
    [
        ("norm_before_fc", {"norm_before_fc": None}, "input_norm.weight"),
        ("fc_norm", {"fc_norm": None}, "fc_norm.0.weight"),
        ("has_qk_norm", {"model_type": "llama"}, "midlayer.self_attn.q_norm.weight"),
        ("has_biases", {"attention_bias": False}, "midlayer.self_attn.q_proj.bias"),
    ],
)
def test_a_stored_part_that_the_config_omits_gets_a_warning(target, tmp_path, caplog, part, omission, tensor):
    settings = Eagle3Reference(target, **{part: True}).write_specforge(tmp_path).settings
    configure(**settings)
    assert "is not used" not in caplog.text
    edit_config(tmp_path, **omission)
    configure(**settings)
    assert f"{tensor!r} is not used" in caplog.text


def test_a_missing_or_truncated_mtp_head_is_refused(mtp, tiny_model, tmp_path):
    head, flags = mtp("glm4_moe"), {"speculative_algorithm": "NEXTN"}
    assert "has no tensor 'model.layers.2.eh_proj.weight'" in refusal(model_path=head.target, **flags)
    assert "model_type='llama' has no supported MTP head" in refusal(model_path=tiny_model("llama"), **flags)
    assert "transformers back end" in refusal(
        model_path=tiny_model("llama"), model_impl="transformers", **flags
    )
    tensors = tensors_of(head.path)
    del tensors[name := "model.layers.2.mlp.experts.3.up_proj.weight"]
    message = refusal(model_path=write_checkpoint(head.path, tmp_path, tensors), **flags)
    assert message == f"cannot use the model's MTP head: the checkpoint has no tensor {name!r}"
    edit_config(tmp_path, num_nextn_predict_layers=0)
    assert "num_nextn_predict_layers=0" in refusal(model_path=str(tmp_path), load_format="dummy", **flags)
    assert configure(model_path=str(tmp_path), speculative_draft_model_path=head.path, **flags).head


@pytest.mark.parametrize(
    ("fields", "tensors", "expected"),
    [
        ({"hidden_size": 128}, {}, "hidden_size=128, and this model has 64"),
        ({"vocab_size": 1000}, {}, "vocab_size=1000, and this model has 320"),
        ({"draft_vocab_size": 321}, {}, "draft_vocab_size=321 is more than"),
        ({"draft_vocab_size": "all"}, {}, "at `$.draft_vocab_size`"),
        ({"num_hidden_layers": 2}, {}, "only heads with one layer"),
        ({"model_type": "deepseek_v2"}, {}, "must be llama or qwen3"),
        ({"speculators_model_type": "dflash"}, {}, "must be 'eagle3'"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 18, 33]}, {}, "the model has 8 layers"),
        (
            {"eagle_aux_hidden_state_layer_ids": [2, 4]},
            {},
            "'fc.weight' is [64, 192], and config.json implies",
        ),
        ({"num_attention_heads": 1, "num_key_value_heads": 1}, {}, "--tp-size 2 cannot divide"),
        ({}, {"midlayer.hidden_norm.weight": None}, "it is not an EAGLE-3 head"),
        ({}, {"d2t": None}, "no tensor 'd2t'"),
        ({}, {"lm_head.weight": None}, "no tensor 'lm_head.weight'"),
        ({}, {"d2t": torch.full((101,), 220)}, "'d2t' must map its 101 tokens to distinct ones"),
    ],
)
def test_an_eagle3_head_that_does_not_fit_is_refused(target, tmp_path, fields, tensors, expected):
    def save(own):
        kept = {name: tensor for name, tensor in (own | tensors).items() if tensor is not None}
        save_file(kept, tmp_path / "model.safetensors")

    message = refusal(tp_size=2, **Eagle3Reference(target).write_specforge(tmp_path, save, **fields).settings)
    assert message.startswith(f"cannot use the EAGLE-3 head {str(tmp_path)!r}: ") and expected in message
