"""Tests which models start-up refuses, how it sizes the KV pool, and what the fingerprint depends on."""

import json
import shutil
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from support.harness.real_engine import LocalEngine
from support.models.tiny_models import random_prompts, reference_tokens, write_model
from twostroke.common.errors import SetupError
from twostroke.engine.loader.weight_digest import digest_files


@pytest.fixture
def edited(tiny_model, tmp_path):
    def copy(family, **changes):
        folder = Path(shutil.copytree(tiny_model(family), tmp_path / "model"))
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        return folder

    return copy


@pytest.mark.parametrize(
    ("family", "changes", "settings", "message"),
    [
        ("llama", {"architectures": ["GPT2LMHeadModel"]}, {}, "'GPT2LMHeadModel' is not supported"),
        ("llama", {"architectures": ["Novel"], "model_type": "novel"}, {}, "'Novel' is not supported"),
        ("llama", {"architectures": None, "model_type": "t5"}, {}, "no causal LM for model_type='t5'"),
        (
            "llama",
            {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}},
            {},
            "cannot use .*custom code",
        ),
        ("llama", {"intermediate_size": 2**36}, {}, "does not fit on cpu: its float32 weights take 98304"),
        ("llama", {"quantization_config": {"quant_method": "bitsandbytes"}}, {}, "quantised"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
            {},
            "'dynamic' is not supported",
        ),
        ("llama", {"hidden_act": "gelu"}, {}, "'gelu' is not supported"),
        ("llama", {"hidden_size": "wide"}, {}, "cannot use .*config.json"),
        ("llama", {"intermediate_size": 128}, {}, r"gate_proj.weight' is \[96, 64\].* implies \[128, 64\]"),
        ("llama", {"num_hidden_layers": 3}, {}, "no tensor 'model.layers.2"),
        ("llama", {}, {"context_length": 1025}, "beyond this model's limit of 1024"),
        ("llama", {}, {"context_length": 1000, "max_total_tokens": 512}, "more than the KV pool's 512"),
        ("llama", {}, {"max_total_tokens": 10**13}, "there is room for"),
        ("llama", {}, {"max_total_tokens": 8}, "less than one page"),
        ("llama", {}, {"device": "cuda", "base_gpu_id": 99}, "there is no GPU 99"),
        ("llama", {}, {"ep_size": 2}, "--tp-size 1 must be a multiple of --ep-size 2"),
        ("llama", {}, {"ep_size": 2, "tp_size": 2}, "--ep-size 2 cannot divide this model's 0 experts"),
        ("llama", {}, {"pp_size": 3}, "--pp-size 3 is more than this model's 2 layers"),
        ("mixtral", {"num_experts_per_tok": 5}, {}, "num_experts_per_tok is 5, of 4 to choose from"),
        ("mixtral", {}, {"quantization": "awq"}, "needs a checkpoint that is already in that format"),
        ("deepseek_v2", {"norm_topk_prob": True}, {}, "norm_topk_prob=True is not supported"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, {}, "topk_method='noaux_tc' is not supported"),
        ("deepseek_v3", {"n_group": 5}, {}, "cannot keep 2 of 5 groups of 12 experts"),
        ("deepseek_v3", {"moe_layer_freq": 2}, {}, "moe_layer_freq=2 is not supported"),
        ("mistral", {"sliding_window": 0}, {}, "need a positive sliding_window, not 0"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, {}, "need a positive sliding_window, not None"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, {}, "type 'linear_attention' is not supported"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, {}, "final_logit_softcapping=30.0 is not supp"),
        ("gemma3_text", {"use_bidirectional_attention": True}, {}, "bidirectional_attention=True is not"),
        ("gemma3_text", {"hidden_activation": "gelu"}, {}, "'gelu' is not supported"),
    ],
)
def test_what_cannot_run_is_refused_by_name(edited, family, changes, settings, message):
    with pytest.raises(SetupError, match=message) as refusal:
        LocalEngine(edited(family, **changes), **settings)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", None),
        ("config.json", b"{"),
        ("config.json", b"[]"),
        ("generation_config.json", b'{"eos_token_id": "257"}'),
        ("model-00002-of-00003.safetensors", None),
        ("model-00002-of-00003.safetensors", b"version https://git-lfs.github.com/spec/v1"),
        ("model.safetensors.index.json", b'{"weight_map": 3}'),
    ],
)
def test_a_missing_or_damaged_file_is_named(edited, name, content):
    path = edited("llama") / name
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(SetupError, match=name):
        LocalEngine(path.parent)


def test_a_file_in_place_of_a_folder_is_named_as_such(tiny_model):
    with pytest.raises(SetupError, match="is a file; give the folder"):
        LocalEngine(f"{tiny_model('llama')}/config.json")


def test_rope_scaling_in_the_older_spelling_extends_the_context(edited):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    folder = edited("qwen3", rope_parameters=None, rope_theta=5000.0, rope_scaling=scaling)
    engine, (prompt,) = LocalEngine(folder), random_prompts(1100)
    assert engine.scheduler.config.context_length == 4096
    assert engine.generate([prompt], 8) == [reference_tokens(folder, prompt, 8)]


def test_the_family_may_be_named_by_its_type_alone(edited, tiny_model):
    (prompt,) = random_prompts(20)
    expected = reference_tokens(tiny_model("qwen2"), prompt, 8)
    assert LocalEngine(edited("qwen2", architectures=None)).generate([prompt], 8) == [expected]


@pytest.mark.parametrize("stored", ["a head of its own", "a copy as the head", "only the head"])
def test_a_tied_checkpoint_loads_from_its_single_file_and_not_from_stale_shards(edited, stored):
    folder, (prompt,) = edited("qwen3"), random_prompts(20)
    tensors = {name: t * 1.1 for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}
    embedding = tensors["model.embed_tokens.weight"]
    tensors["lm_head.weight"] = embedding.flip(0) if stored == "a head of its own" else embedding.clone()
    if stored == "only the head":
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert LocalEngine(folder).generate([prompt], 12) == [reference_tokens(folder, prompt, 12)]


def test_the_kv_pool_follows_mem_fraction_static(tiny_model):
    engine = LocalEngine(tiny_model("llama"), max_total_tokens=None, mem_fraction_static=0.001)
    assert 0 < engine.loaded.kv.nbytes <= 0.001 * psutil.virtual_memory().total
    larger = LocalEngine(tiny_model("llama"), max_total_tokens=None, mem_fraction_static=0.002)
    assert larger.loaded.kv.nbytes > engine.loaded.kv.nbytes


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_cpu_runs_in_16_bits_too(tiny_model, dtype):
    path, prompts = tiny_model("llama"), random_prompts(*range(20, 40))
    firsts = LocalEngine(path, dtype=dtype).generate(prompts, 2)
    agreeing = sum(ours[:1] == reference_tokens(path, p, 1) for ours, p in zip(firsts, prompts, strict=True))
    assert agreeing >= 16


def test_the_fingerprint_follows_the_weights_and_not_their_files(tiny_model, tmp_path):
    AutoModelForCausalLM.from_pretrained(tiny_model("llama")).save_pretrained(tmp_path / "one-file")
    folders = tiny_model("llama"), tmp_path / "one-file", write_model(tmp_path / "other", "llama", seed=1)
    sharded, whole, other = (LocalEngine(folder).loaded.fingerprint for folder in folders)
    assert sharded == whole
    assert other.config == sharded.config and other.weights != sharded.weights


def test_a_cached_digest_is_dropped_when_its_file_changes_or_it_is_damaged(edited, tmp_path):
    files, cache = sorted(edited("llama").glob("*.safetensors")), tmp_path / "cache"
    first = digest_files(files, cache)
    assert digest_files(files, cache) == first
    for entry in cache.iterdir():
        entry.write_text("{")
    assert digest_files(files, cache) == first
    content = bytearray(files[0].read_bytes())
    content[-1] ^= 1
    files[0].write_bytes(content)
    assert digest_files(files, cache) != first
