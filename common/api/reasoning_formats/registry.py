"""Lists the reasoning formats under their own names. `common/config/parser_names.py` has the aliases."""

from .base import ReasoningFormat
from .gemma4 import Gemma4Reasoning
from .harmony import HarmonyReasoning
from .mistral import MistralReasoning
from .think_tags import DeepSeekR1Reasoning, Glm45Reasoning, Qwen3Reasoning

# Detection tries the formats in this order.
REASONING_FORMATS: dict[str, ReasoningFormat] = {
    "gpt-oss": HarmonyReasoning(),
    "gemma4": Gemma4Reasoning(),
    "mistral": MistralReasoning(),
    "glm45": Glm45Reasoning(),
    "qwen3": Qwen3Reasoning(),
    "deepseek-r1": DeepSeekR1Reasoning(),
}


def detect_reasoning_format(template: str) -> str | None:
    """Returns the name of the format that a chat template uses, for `--reasoning-parser auto`."""
    return next((name for name, each in REASONING_FORMATS.items() if each.matches_template(template)), None)
