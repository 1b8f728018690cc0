"""The publishers' own chat templates, which the tests read from the installed `trl` package.

`make install` installs `trl` without its dependencies, so this module reads its files and never imports it.
"""

from importlib.metadata import distribution

# Each family, and the name of its file in `trl/chat_templates`.
_FILES = {
    "qwen2.5": "qwen2_5",
    "qwen3": "qwen3",
    "qwen3-instruct-2507": "qwen3_instruct_2507",
    "qwen3-thinking-2507": "qwen3_thinking_2507",
    "qwen3-coder": "qwen3_coder",
    "qwen3-coder-next": "qwen3_coder_next",
    "qwen3.5": "qwen3_5_think",
    "qwen3.5-small": "qwen3_5_nothink",
    "qwen3.6": "qwen3_6",
    "qwen3.8": "qwen3_8",
    "llama3.1": "llama3_1",
    "llama3.2": "llama3_2",
    "mistral-v0.3": "mistral_7b_v0_3",
    "mistral-nemo": "mistral_nemo",
    "mistral-medium-3.5": "mistral_medium_3_5_v2",
    "deepseek-v3": "deepseekv3_v3",
    "deepseek-v3-0324": "deepseekv3_v4",
    "deepseek-r1": "deepseekv3",
    "deepseek-r1-0528": "deepseekv3_v2",
    "deepseek-r1-distill": "deepseek_r1_distill",
    "deepseek-v3.1": "deepseekv3_v5",
    "deepseek-v3.2-exp": "deepseekv3_v6",
    "glm4.5": "glm4moe",
    "glm4.7": "glm4_7",
    "glm5": "glm5",
    "glm5.1": "glm5_1",
    "glm5.2": "glm5_2",
    "glm5.3": "glm5_3",
    "gemma2": "gemma",
    "gemma3": "gemma3",
    "gemma4-small": "gemma4_v5",
    "gemma4": "gemma4_v10",
    "gpt-oss": "gptoss",
    "smollm2": "smollm2",
}
FAMILIES = tuple(_FILES)


def real_template(family: str) -> str:
    """Return the Jinja source of the chat template of one of the `FAMILIES`."""
    return template_file(_FILES[family])


def template_file(name: str) -> str:
    path = distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    return path.read_text(encoding="utf-8")
