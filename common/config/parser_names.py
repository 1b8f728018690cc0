"""The names that `--tool-call-parser` and `--reasoning-parser` take, which are those of SGLang and vLLM.

The registries in `common/api/tool_formats/` and `common/api/reasoning_formats/` list each format under one
name. The tables here map every other name of a format to that one.
"""

from typing import Literal

ToolCallParser = Literal[
    "auto", "none",
    "hermes", "qwen", "qwen25", "qwen3_json",
    "llama3", "llama3_json", "llama4_json",
    "mistral",
    "deepseekv3", "deepseek_v3",
    "deepseekv31", "deepseek_v31",
    "deepseekv32", "deepseek_v32",
    "qwen3_coder", "qwen3_xml", "step3p5", "step5", "nanbeige",
    "glm", "glm45", "glm47", "flint",
    "gemma4",
    "kimi_k2",
    "gpt-oss", "openai",
]  # fmt: skip
TOOL_CALL_PARSER_ALIASES = {
    **dict.fromkeys(("qwen", "qwen25", "qwen3_json"), "hermes"),
    **dict.fromkeys(("llama3_json", "llama4_json"), "llama3"),
    "deepseek_v3": "deepseekv3",
    "deepseek_v31": "deepseekv31",
    "deepseek_v32": "deepseekv32",
    **dict.fromkeys(("qwen3_xml", "step3p5", "step5", "nanbeige"), "qwen3_coder"),
    "glm45": "glm",
    "flint": "glm47",
    "openai": "gpt-oss",
}

ReasoningParser = Literal[
    "auto", "none",
    "qwen3", "deepseek-v3", "deepseek_v3", "kimi_k2",
    "deepseek-r1", "deepseek_r1", "qwen3-thinking",
    "glm45", "glm47",
    "mistral",
    "gemma4",
    "gpt-oss", "openai_gptoss",
]  # fmt: skip
REASONING_PARSER_ALIASES = {
    **dict.fromkeys(("deepseek-v3", "deepseek_v3", "kimi_k2"), "qwen3"),
    **dict.fromkeys(("deepseek_r1", "qwen3-thinking"), "deepseek-r1"),
    "glm47": "glm45",
    "openai_gptoss": "gpt-oss",
}

# A worker publishes these aliases as they are. Routers of release 0.1.0 compare names as text, and would
# otherwise count an upgraded worker with the same flags as another model version.
_ALIASES_OF_FIRST_RELEASE = ("qwen", "qwen25", "qwen3-thinking")


def published_name(given: str, aliases: dict[str, str]) -> str:
    """Returns the name under which a worker tells its routers of a parser, so that older ones may know it."""
    return given if given in _ALIASES_OF_FIRST_RELEASE else aliases.get(given, given)
