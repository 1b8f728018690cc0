"""Builds transformers' configuration of a checkpoint for `read_model`, without running the model's own code.

A few published checkpoints name their configuration class only through remote code, although transformers has
a class that reads the same fields. This module picks that class for them.
"""

from pathlib import Path
from typing import Any

from transformers import AutoConfig


def load_hf_config(folder: Path, config_json: dict[str, Any]) -> Any:
    """Returns the configuration of the model in `folder`, whose config.json holds `config_json`."""
    fields = dict(config_json)
    model_type = fields.pop("model_type", None)
    if model_type == "kimi_k2":  # its remote code is a copy of DeepSeek V3's
        return AutoConfig.for_model("deepseek_v3", **fields)
    is_untyped_longcat = model_type is None and fields.get("architectures") == ["LongcatFlashForCausalLM"]
    if is_untyped_longcat or model_type == "longcat_flash":
        # Meituan's code reads only `num_layers`. A `num_hidden_layers` that disagrees would override it in
        # transformers, which would then skip some of the checkpoint's layers.
        if "num_layers" in fields:
            fields["num_hidden_layers"] = 2 * fields["num_layers"]
        return AutoConfig.for_model("longcat_flash", **fields)
    return AutoConfig.from_pretrained(folder, trust_remote_code=False)
