"""Lists the tool call formats under the names that `--tool-call-parser` takes."""

from .base import ToolFormat
from .hermes import HermesFormat
from .llama3 import Llama3Format
from .mistral import MistralFormat

# A call that a grammar forces can have any format, so this one serves a model whose own format is unknown.
DEFAULT_TOOL_FORMAT = HermesFormat()

# Detection tries the formats in this order.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "mistral": MistralFormat(),
    **dict.fromkeys(("hermes", "qwen", "qwen25"), DEFAULT_TOOL_FORMAT),
    "llama3": Llama3Format(),
}


def detect_tool_format(template: str) -> str | None:
    """Returns the name of the format that a chat template uses, for `--tool-call-parser auto`."""
    return next((name for name, each in TOOL_FORMATS.items() if each.matches_template(template)), None)
