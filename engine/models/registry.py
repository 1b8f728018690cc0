"""The supported model families. To add one, write its file in `families/` and add one line here."""

import re
from importlib import import_module

from ...common.errors import SetupError
from .decoder import Decoder

# Each architecture, as config.json names it, and the module that defines a class of that name.
ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "Qwen2VLForConditionalGeneration": "qwen_vl",
    "Qwen2_5_VLForConditionalGeneration": "qwen_vl",
    "Qwen3VLForConditionalGeneration": "qwen_vl",
    "Qwen3VLMoeForConditionalGeneration": "qwen_vl",
    "Qwen3NextForCausalLM": "qwen3_5",
    "Qwen3_5ForCausalLM": "qwen3_5",
    "Qwen3_5ForConditionalGeneration": "qwen3_5",
    "Qwen3_5MoeForCausalLM": "qwen3_5",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5",
    "KimiLinearForCausalLM": "kimi_linear",
    "MixtralForCausalLM": "mixtral",
    "DeepseekV2ForCausalLM": "deepseek",
    "DeepseekV3ForCausalLM": "deepseek",
    "KimiK25ForConditionalGeneration": "deepseek",
    "Kimi_K25ForConditionalGeneration": "deepseek",
    "Glm4MoeForCausalLM": "glm",
    "Glm4MoeLiteForCausalLM": "glm",
    "LongcatFlashForCausalLM": "longcat_flash",
    "DeepseekV32ForCausalLM": "deepseek_v32",
    "GlmMoeDsaForCausalLM": "deepseek_v32",
    "Gemma3ForCausalLM": "gemma3",
    "Gemma3ForConditionalGeneration": "gemma3",
    "Gemma4ForCausalLM": "gemma4",
    "Gemma4ForConditionalGeneration": "gemma4",
    "GptOssForCausalLM": "gpt_oss",
}
# The model types that put a vision tower in front of any language model, whose own type selects the family.
VISION_WRAPPERS = ("idefics3", "internvl", "llava", "llava_next", "smolvlm")


def causal_lm_name(architecture: str) -> str:
    """Returns `Qwen3ForCausalLM` for the base model `Qwen3Model`, and so on. Other names stay as they are.

    Embedding checkpoints are often published as base models, which have no LM head.
    """
    name = re.sub(r"(?:Text)?Model$", "ForCausalLM", architecture)
    return name if name in ARCHITECTURES else architecture


def check_architecture(name: str) -> None:
    if name not in ARCHITECTURES:
        raise SetupError(f"the architecture {name!r} is not supported; these are: {', '.join(ARCHITECTURES)}")


def is_native(architecture: str | None, model_type: str, is_multimodal: bool) -> bool:
    """Whether a config.json with these fields asks for one of the families above.

    transformers gives some model types, such as `exaone`, Llama's class with a configuration of their own.
    No family here reads that configuration, so those types are not native.
    """
    if architecture and (is_multimodal or architecture not in ARCHITECTURES):
        return architecture in ARCHITECTURES
    if has_native_family(model_type):
        return True
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # slow to import

    return bool(architecture) and model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def has_native_family(model_type: str) -> bool:
    try:
        find_family(model_type)
    except SetupError:
        return False
    return True


def find_family(model_type: str) -> type[Decoder]:
    """Returns the family that serves a `model_type`. As in transformers, that field decides the family."""
    for name, module in ARCHITECTURES.items():
        family: type[Decoder] = getattr(import_module(f".families.{module}", __package__), name)
        if model_type in family.model_types:
            return family
    raise SetupError(f"model_type={model_type!r} is not supported; these are: {', '.join(ARCHITECTURES)}")
