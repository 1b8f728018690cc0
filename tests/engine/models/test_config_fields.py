"""Every field of a model's files that changes transformers' result is honoured or refused by name.

The audits fail when a release of transformers reads a field that is new to us. Then either read the field in
engine/models/, or list it here with the reason why it cannot change the result.
"""

import contextlib
import inspect
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    CompressedTensorsConfig,
    FineGrainedFP8Config,
    GenerationMixin,
    PreTrainedConfig,
    masking_utils,
    modeling_rope_utils,
)

from support.harness.real_engine import LocalEngine
from support.models.tiny_models import FAMILIES, random_prompts, reference_tokens
from twostroke.common.config.api import UNSUPPORTED_GENERATION_OPTIONS, SamplingDefaults
from twostroke.common.errors import SetupError
from twostroke.engine.models.source import read_model
from twostroke.engine.quantization.configs import compressed_tensors, reader

HARMLESS_FIELDS = {
    # Only training uses these.
    *(
        "attention_dropout",
        "initializer_range",
        "pad_token_id",
        "router_aux_loss_coef",
        "router_jitter_noise",
    ),
    # These choose what a call returns, or how the same result is computed.
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict", "use_cache"),
    *("base_model_ep_plan", "base_model_fsdp_plan", "base_model_pp_plan", "base_model_tp_plan"),
    *("fusion_config", "gradient_checkpointing", "number_of_conv_states"),
    # These say where the model came from. Neither we nor transformers' default runs a model's own code.
    *("auto_map", "name_or_path"),
    # Only images use these.
    *("image_token_id", "mm_tokens_per_image", "vision_aspect_ratio", "vision_config"),
    *("video_token_id", "vision_end_token_id", "vision_start_token_id"),
    *("vision_feature_layer", "vision_feature_select_strategy"),
    # Only the vision and audio towers of Gemma 4 use these.
    *(
        "audio_config",
        "audio_token_id",
        "video_token_id",
        "output_proj_dims",
        "standardize",
        "use_clipped_linears",
    ),
    # These apply only with `num_kv_shared_layers` or `hidden_size_per_layer_input`, which we refuse.
    *("use_double_wide_mlp", "vocab_size_per_layer_input"),
}
# We read these from the JSON itself, or through `get_text_config` and `is_heterogeneous`.
READ_INDIRECTLY = {"quantization_config", "text_config", "sub_configs", "per_layer_config"}


def fields_named_in(source):
    pattern = r"""config\.([a-z]\w*+)(?!\()|(?:get|has)attr\([\w.]*config, "([a-z]\w*)\""""
    source = re.sub(
        r"(?ms)^class \w+(Audio|Vision)\w*\(.*?(?=^class |^def )", "", source
    )  # towers are not served
    return {direct or by_name for direct, by_name in re.findall(pattern, source)}


@contextlib.contextmanager
def recording_reads(monkeypatch, is_reader):
    """Collects the public configuration fields that are read by the files which `is_reader` accepts."""
    fields, read = set(), PreTrainedConfig.__getattribute__

    def record(config, name):
        is_field = not name.startswith("_") and not callable(getattr(type(config), name, None))
        if is_field and is_reader(Path(sys._getframe(1).f_code.co_filename)):
            fields.add(type(config).attribute_map.get(name, name))
        return read(config, name)

    with monkeypatch.context() as patch:
        patch.setattr(PreTrainedConfig, "__getattribute__", record)
        yield fields


@pytest.mark.parametrize("family", FAMILIES)
def test_we_read_every_config_field_that_transformers_reads(tiny_model, monkeypatch, family):
    folder = tiny_model(family)
    with recording_reads(monkeypatch, lambda file: "configuration" not in file.name) as theirs:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        model.generate(torch.tensor([[1, 2, 3]]), do_sample=False, max_new_tokens=2)
    for module in (inspect.getmodule(model), masking_utils):  # for the branches that this run did not take
        source = re.sub(r"(?ms)^class \w*Vision.*?(?=^class )", "", inspect.getsource(module))
        theirs |= {model.config.attribute_map.get(name, name) for name in fields_named_in(source)}

    def is_ours(file):  # we call transformers' own functions for scaled RoPE
        return file.is_relative_to(Path(inspect.getfile(read_model)).parent) or file == Path(
            modeling_rope_utils.__file__
        )

    with recording_reads(monkeypatch, is_ours) as ours:
        read_model(Path(folder))
    assert {"is_causal", "rms_norm_eps"} <= theirs
    assert theirs - ours - READ_INDIRECTLY - HARMLESS_FIELDS == set()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_models_read_no_rope_parameter_that_we_do_not(family):
    """Scaled RoPE is computed by transformers' own functions, so only the readers outside them matter."""
    modeling = sys.modules[AutoModelForCausalLM._model_mapping[type(AutoConfig.for_model(family))].__module__]
    source = inspect.getsource(modeling) + inspect.getsource(getattr(modeling, "yarn_apply_mscale", modeling))
    keys = set(re.findall(r"""rope_param\w*(?:\[\w+\])?(?:\[|\.get\()"(\w+)\"""", source))
    keys.discard("mrope_section")  # it divides the features among three axes, on which text has one position
    assert "rope_theta" in keys or family == "kimi_linear"  # it has no RoPE
    assert keys <= {"rope_type", "rope_theta", "factor", "mscale_all_dim", "partial_rotary_factor"}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [(FineGrainedFP8Config, reader._Fp8), (CompressedTensorsConfig, compressed_tensors._CompressedTensors)],
)
def test_we_read_every_quantization_field_that_transformers_reads(theirs, ours):
    harmless = {
        # The stored tensors' own types say the same.
        *("modules_to_convert", "quantization_status", "scale_fmt"),
        # These describe the file, or choose the kernels that transformers runs the same weights with.
        *("global_compression_ratio", "dequantize", "run_compressed", "use_optimized_inference"),
    }
    fields = set(inspect.signature(theirs.__init__).parameters) - {"self", "kwargs", "quant_method"}
    assert fields - set(ours.__struct_fields__) - harmless == set()


def test_we_read_every_generation_option_that_changes_the_logits():
    theirs = fields_named_in(inspect.getsource(GenerationMixin._get_logits_processor))
    ours = {*SamplingDefaults.__struct_fields__, *UNSUPPORTED_GENERATION_OPTIONS}
    set_by_the_request = {"do_sample", "num_beams", "num_return_sequences", "min_length", "max_length"}
    harmless = {"is_encoder_decoder", "use_cache", "remove_invalid_values", "renormalize_logits"}
    assert "top_k" in theirs
    assert theirs - ours - set_by_the_request - harmless == set()


def with_changes(folder, copy, changes):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | changes))
    return copy


FP8 = {"type": "float", "num_bits": 8}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        *((family, {"is_causal": False}, "is_causal=False is not supported") for family in FAMILIES),
        ("qwen2", {"is_causal": None}, "is_causal=None"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("llama", {"sliding_window": 8}, "sliding_window=8"),
        ("llama", {"attention_chunk_size": 8}, "attention_chunk_size=8"),
        ("llama", {"num_kv_shared_layers": 1}, "num_kv_shared_layers=1"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("llama", {"model_type": "granite", "logits_scaling": 8.0}, "model_type='granite'"),
        (
            "mixtral",
            {"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]},
            "layer_types",
        ),
        ("gemma3_text", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("mixtral", {"quantization_config": {"quant_method": "fp8", "expert_dtype": "fp4"}}, "expert_dtype"),
        (
            "llama",
            {
                "quantization_config": {
                    "quant_method": "compressed-tensors",
                    "config_groups": {"all": {"weights": FP8, "output_activations": FP8}},
                }
            },
            "output_activations",
        ),
    ],
)
def test_a_field_that_we_cannot_honour_is_refused_by_name(tiny_model, tmp_path, family, changes, message):
    with pytest.raises(SetupError, match=message):
        read_model(with_changes(tiny_model(family), tmp_path, changes))


def test_fields_at_their_neutral_values_leave_the_fingerprint_alone(tiny_model, tmp_path):
    neutral = {"is_causal": True, "sliding_window": 1024, "attention_chunk_size": None, "pretraining_tp": 2}
    changed = with_changes(tiny_model("llama"), tmp_path, neutral)
    assert read_model(changed).config.digest() == read_model(Path(tiny_model("llama"))).config.digest()


def test_the_model_type_decides_the_family_as_in_transformers(tiny_model, tmp_path):
    changes = {"architectures": ["LlamaForCausalLM"]}
    folder, (prompt,) = with_changes(tiny_model("qwen3"), tmp_path, changes), random_prompts(20)
    assert LocalEngine(folder).generate([prompt], 8) == [reference_tokens(folder, prompt, 8)]
