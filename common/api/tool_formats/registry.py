"""Lists the tool call formats under their own names. `common/config/parser_names.py` has the aliases."""

from .base import ToolFormat
from .deepseek_v3 import DeepSeekV3Format
from .deepseek_v31 import DeepSeekV31Format
from .deepseek_v32 import DeepSeekV32Format
from .gemma4 import Gemma4Format
from .glm import GlmFormat
from .harmony import HarmonyFormat
from .hermes import HermesFormat
from .kimi_k2 import KimiK2Format
from .llama3 import Llama3Format
from .mistral import MistralFormat
from .qwen3_coder import Qwen3CoderFormat

# The format of a model that has none of its own. The prompt then describes it, or a grammar forces it.
DEFAULT_TOOL_FORMAT = HermesFormat()

# Detection tries the formats in this order.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "mistral": MistralFormat(),
    "gpt-oss": HarmonyFormat(),
    "kimi_k2": KimiK2Format(),
    "deepseekv32": DeepSeekV32Format(),
    "deepseekv3": DeepSeekV3Format(),
    "deepseekv31": DeepSeekV31Format(),
    "gemma4": Gemma4Format(),
    "qwen3_coder": Qwen3CoderFormat(),
    "glm": GlmFormat(newline="\n"),
    "glm47": GlmFormat(newline=""),
    "hermes": DEFAULT_TOOL_FORMAT,
    "llama3": Llama3Format(),
}


def detect_tool_format(template: str) -> str | None:
    """Returns the name of the format that a chat template uses, for `--tool-call-parser auto`."""
    return next((name for name, each in TOOL_FORMATS.items() if each.matches_template(template)), None)
