"""A truncated or inconsistent checkpoint is refused with one line that names the tensor."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.harness.real_engine import LocalEngine
from support.harness.thread_ranks import logits_on_ranks, runners_on_ranks
from support.models import quantized_models as formats
from support.models.tiny_models import write_model
from twostroke.common.errors import SetupError
from twostroke.engine.loader.checkpoint import Checkpoint
from twostroke.engine.loader.hub import read_json

MODULE = "model.layers.0.mlp.experts.1.down_proj"
GPTQ = {"bits": 4, "group_size": 16, "sym": False}
SCHEMES = {
    "gptq": lambda: formats.gptq(**GPTQ, desc_act=True),
    "awq": lambda: formats.awq(16),
    "modelopt": formats.modelopt_nvfp4,
} | {
    name: lambda name=name: formats.compressed(name) for name in ("asymmetric int4", "nvfp4", "mxfp4", "fp8")
}


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("damaged"), {"num_experts": 3, "moe_intermediate_size": 32}
    source = write_model(folder / "source", "qwen3_moe", num_hidden_layers=1, mlp_only_layers=[], **sizes)
    return {
        name: formats.write_quantized(source, folder / name, make()).quantized
        for name, make in SCHEMES.items()
    }


def refusal_of(folder):
    with pytest.raises(SetupError) as refusal:
        runners_on_ranks(folder, 1)
    assert "\n" not in str(refusal.value)
    return str(refusal.value)


def filled(value):
    return lambda tensor: torch.full(tensor.shape, value).to(tensor.dtype)


@pytest.mark.parametrize(
    ("scheme", "name", "change", "reason"),
    [
        ("gptq", "qweight", None, "has no tensor"),
        ("gptq", "scales", None, "has no tensor"),
        ("gptq", "qzeros", None, "has no tensor"),
        ("gptq", "g_idx", None, "has no tensor"),
        ("gptq", "g_idx", filled(2), "names group 2, and the matrix has 2 groups"),
        ("gptq", "g_idx", filled(-1), "names group -1"),
        ("gptq", "scales", filled(torch.nan), "must hold finite"),
        ("gptq", "qweight", lambda t: t[:-1], "is [3, 64], and config.json implies [4, 64]"),
        ("awq", "qweight", torch.Tensor.float, "is stored as float32"),
        ("awq", "scales", filled(torch.inf), "must hold finite"),
        ("asymmetric int4", "weight_zero_point", None, "has no tensor"),
        ("asymmetric int4", "weight_scale", lambda t: t.T, "config.json implies [64, 4]"),
        ("nvfp4", "weight_scale", filled(torch.nan), "must hold finite"),
        ("nvfp4", "weight_global_scale", filled(0), "must be positive"),
        ("modelopt", "weight_scale_2", None, "has no tensor"),
        ("modelopt", "weight_scale_2", lambda t: t.repeat(2), "holds 2 scales"),
        ("mxfp4", "weight_scale", filled(255), "stands for NaN"),
        ("fp8", "weight_scale", None, "has no tensor"),
        ("fp8", "weight", torch.Tensor.bfloat16, "is stored as bfloat16"),
    ],
)
def test_a_damaged_tensor_is_named(quantized, tmp_path, scheme, name, change, reason):
    tensors, name = formats.tensors_of(quantized[scheme]), f"{MODULE}.{name}"
    intact = tensors.pop(name)
    changed = {name: change(intact)} if change else {}
    message = refusal_of(formats.write_checkpoint(quantized[scheme], tmp_path, tensors | changed))
    assert repr(name) in message and reason in message


@pytest.mark.parametrize(
    ("stated", "name", "reason"),
    [
        ({"bits": 8}, "qweight", "config.json implies"),
        ({"group_size": 32}, "scales", "config.json implies"),
        ({"sym": True}, "qzeros", "says that its weights are symmetric"),
        ({"desc_act": False}, "g_idx", "states no activation order"),
        ({"quant_method": "awq"}, "qweight", "config.json implies"),
        ({"quant_method": "fp8"}, "qweight", "does not match the quantisation in config.json"),
    ],
)
def test_a_configuration_that_disagrees_with_the_tensors_is_refused(
    quantized, tmp_path, stated, name, reason
):
    stated, tensors = SCHEMES["gptq"]().config | stated, formats.tensors_of(quantized["gptq"])
    message = refusal_of(formats.write_checkpoint(quantized["gptq"], tmp_path, tensors, stated))
    assert f"_proj.{name}'" in message and reason in message


def test_a_quantised_configuration_over_unquantised_tensors_is_refused(model, tmp_path):
    formats.write_checkpoint(model, tmp_path, formats.tensors_of(model), formats.awq(16).config)
    with pytest.raises(SetupError, match=r"states awq quantisation, but 'model\.layers\.0\..*\.weight'"):
        LocalEngine(tmp_path)


@pytest.mark.parametrize("name", ["gate_up_proj_scales", "down_proj_blocks", "down_proj_bias"])
def test_gpt_oss_tensors_are_named_as_they_are_stored(tmp_path, name):
    source = write_model(tmp_path / "source", "gpt_oss", intermediate_size=32, num_hidden_layers=2)
    tensors = formats.tensors_of(published := formats.write_published_gpt_oss(source, tmp_path).quantized)
    intact = tensors.pop(name := f"model.layers.0.mlp.experts.{name}")
    for changed in ({}, {name: intact[1:]}):
        assert repr(name) in refusal_of(
            formats.write_checkpoint(published, tmp_path / "bad", tensors | changed)
        )


@pytest.fixture
def sharded(model, tmp_path):
    """Returns a copy of an unquantised model, its index, and the path of its second shard."""
    folder = shutil.copytree(model, tmp_path / "model")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    return folder, index, sorted(folder.glob("*.safetensors"))[1]


@pytest.mark.parametrize("damage", ["ends early", "ends in its header", "is missing", "is not in the index"])
def test_a_damaged_shard_is_refused_with_one_of_its_tensors(sharded, damage):
    folder, index, shard = sharded
    lost = [name for name, file in index["weight_map"].items() if file == shard.name]
    if damage == "is missing":
        shard.unlink()
    elif damage == "is not in the index":
        kept = {name: file for name, file in index["weight_map"].items() if name not in lost}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": kept}))
    else:
        shard.write_bytes(shard.read_bytes()[: -100 if damage == "ends early" else 50])
    message = refusal_of(folder)
    assert any(repr(name) in message for name in lost)
    assert ("100 bytes too short" in message) == (damage == "ends early")


def test_the_index_decides_between_two_copies_of_a_tensor(model, sharded):
    folder, index, shard = sharded
    others = [name for name, file in index["weight_map"].items() if file != shard.name]
    stale = {name: torch.zeros_like(formats.tensors_of(model)[name]) for name in (others[0], others[-1])}
    save_file(load_file(Path(model, shard.name)) | stale, shard)
    assert torch.equal(logits_on_ranks(folder, 1), logits_on_ranks(model, 1))


@pytest.mark.parametrize("name", ["the shard", "model.safetensors.index.json"])
def test_a_git_lfs_pointer_is_named_as_one(sharded, name):
    folder, _, shard = sharded
    (shard if name == "the shard" else folder / name).write_text("version https://git-lfs.github.com/spec/v1")
    assert "run `git lfs pull`" in refusal_of(folder)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("pytorch_model.bin", "save_pretrained"),
        ("gptq_model-4bit-128g.safetensors", "gptq_model-4bit-128g.safetensors holds .* rename it"),
        ("model-00001-of-00002.safetensors", "need that index"),
    ],
)
def test_weights_under_another_name_are_refused_with_advice(tmp_path, name, advice):
    (tmp_path / name).touch()
    with pytest.raises(SetupError, match=advice):
        Checkpoint(tmp_path, tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_was_saved_on_windows_is_read_unless_transformers_must_read_it_too(tmp_path, encoding):
    for name in ("quantize_config.json", "config.json"):
        (tmp_path / name).write_text('{\r\n"bits": 4\r\n}', encoding)
    assert read_json(tmp_path / "quantize_config.json") == {"bits": 4}
    with pytest.raises(SetupError, match=r"byte order mark.*save it as plain UTF-8"):
        read_json(tmp_path / "config.json")
